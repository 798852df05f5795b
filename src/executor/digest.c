// Content keys. A peer picks what is hashed, and the caches are shared, so the hash is a strong
// one.
#include "executor/program.h"

#include <openssl/evp.h>

static bool add(EVP_MD_CTX *context, const ferry_value *value) {
    bool has_shape = value->kind == FERRY_KIND_TENSOR || value->kind == FERRY_KIND_SPEC;
    uint64_t head[4] = {value->kind, value->size};
    if (has_shape) {
        head[2] = value->dtype;
        head[3] = value->rank;
    } else if (value->kind == FERRY_KIND_HANDLE) {
        memcpy(&head[2], &value->handle, sizeof value->handle);
    } else if (value->kind <= FERRY_KIND_FLOAT) {
        head[2] = (uint64_t)value->integer;
    }
    bool is_added = EVP_DigestUpdate(context, head, sizeof head) &&
                    EVP_DigestUpdate(context, value->shape, head[3] * has_shape * sizeof(int64_t));
    if (ferry_has_data(value)) {
        return is_added && EVP_DigestUpdate(context, value->data, value->size);
    }
    size_t count = ferry_is_container(value) ? value->size * ferry_item_stride(value) : 0;
    for (size_t index = 0; is_added && index < count; index++) {
        is_added = add(context, value->items[index]);
    }
    return is_added;
}

ferry_status ferry_value_digest(const uint8_t *prefix, const ferry_value *value,
                                uint8_t *out_digest, ferry_error *error) {
    EVP_MD_CTX *context = value ? EVP_MD_CTX_new() : NULL;
    bool is_done = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
                   EVP_DigestUpdate(context, prefix, prefix ? FERRY_DIGEST_BYTES : 0) &&
                   add(context, value) && EVP_DigestFinal_ex(context, out_digest, NULL);
    EVP_MD_CTX_free(context);
    return is_done ? FERRY_OK : ferry_fail_memory(error, "a SHA-256");
}

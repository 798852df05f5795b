// Content keys. A peer picks what is hashed, and the caches are shared, so the hash is a strong
// one.
#include "base/sha256.h"
#include "compute/executor/program/program.h"

static void add(SHA256_CTX *context, const ferry_value *value) {
    bool has_shape = ferry_has_shape(value);
    uint64_t head[4] = {value->kind | (uint64_t)value->is_scalar << 8, value->size};
    if (has_shape) {
        head[2] = value->dtype;
        head[3] = value->rank;
    } else if (value->kind == FERRY_KIND_HANDLE) {
        memcpy(&head[2], &value->handle, sizeof value->handle);
    } else if (value->kind <= FERRY_KIND_FLOAT) {
        head[2] = (uint64_t)value->integer;
    } else {
        head[2] = ferry_map_metadata(value) != NULL;
    }
    SHA256_Update(context, head, sizeof head);
    SHA256_Update(context, value->shape, head[3] * has_shape * sizeof(int64_t));
    if (ferry_has_data(value)) {
        SHA256_Update(context, value->data, value->size);
    }
    size_t count = ferry_is_container(value) ? value->size * ferry_item_stride(value) : 0;
    for (size_t index = 0; index < count; index++) {
        add(context, value->items[index]);
    }
    if (ferry_map_metadata(value)) {
        add(context, value->metadata);
    }
}

ferry_status ferry_value_digest(const uint8_t *prefix, const ferry_value *value,
                                uint8_t *out_digest, ferry_error *error) {
    if (!value) {
        return ferry_fail_memory(error, "a value to hash");
    }
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, prefix, prefix ? FERRY_DIGEST_BYTES : 0);
    add(&context, value);
    SHA256_Final(out_digest, &context);
    return FERRY_OK;
}

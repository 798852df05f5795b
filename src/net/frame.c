#include "net/frame.h"

#include "base/table.h"

ferry_status ferry_check_name(const char *name, size_t *out_name_bytes, ferry_error *error) {
    *out_name_bytes = name ? strlen(name) : 0;
    if (*out_name_bytes == 0 || *out_name_bytes > FERRY_MAX_NAME_BYTES) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a method's name takes 1 to %d bytes, not %zu", FERRY_MAX_NAME_BYTES,
                          *out_name_bytes);
    }
    return FERRY_OK;
}

uint64_t ferry_order_key(const char *name, size_t name_bytes) {
    const char *dot = memchr(name, '.', name_bytes);
    return ferry_hash_bytes(0, name, dot ? (size_t)(dot - name) : name_bytes) | 1;
}

ferry_status ferry_fail_oversized(ferry_error *error, uint64_t size_bytes, uint64_t limit_bytes,
                                  const char *whose) {
    // A program that serves has a flag for its own limit, and none for a client's.
    const char *keyword = "max_message_bytes";
    return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                      "a message of %" PRIu64 " bytes is over the %s's limit of %" PRIu64
                      "; raise %s there",
                      size_bytes, whose, limit_bytes,
                      strcmp(whose, "server") == 0 ? ferry_option(keyword) : keyword);
}

#include "net/address_list.h"

#include <strings.h>

#define SPACES " \t\r\n"
#define SEPARATORS "," SPACES

bool ferry_address_list_has(const ferry_address_list *list, const ferry_address *address) {
    for (size_t index = 0; index < list->count; index++) {
        if (ferry_address_equal(&list->items[index], address)) {
            return true;
        }
    }
    return false;
}

ferry_status ferry_address_list_add(ferry_address_list *list, const ferry_address *address,
                                    ferry_error *error) {
    if (ferry_address_list_has(list, address)) {
        return FERRY_OK;
    }
    if (list->count == FERRY_MAX_LISTED_ADDRESSES) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a client takes at most %d addresses",
                          FERRY_MAX_LISTED_ADDRESSES);
    }
    if ((list->count & (list->count - 1)) == 0) {
        ferry_address *items = realloc(list->items, FERRY_MAX(2 * list->count, 1) * sizeof *items);
        if (!items) {
            return ferry_fail_memory(error, "a list of addresses");
        }
        list->items = items;
    }
    list->items[list->count++] = *address;
    return FERRY_OK;
}

static ferry_status parse_part(const char *text, size_t size_bytes, ferry_address *out_address,
                               ferry_error *error) {
    // `ferry_address_parse` refuses whatever is too long for this.
    char copy[4 * FERRY_MAX_ADDRESS_BYTES] = "";
    memcpy(copy, text, FERRY_MIN(size_bytes, sizeof copy - 1));
    return ferry_address_parse(copy, out_address, error);
}

static bool is_address(const char *text, size_t size_bytes) {
    ferry_address unused;
    return parse_part(text, size_bytes, &unused, NULL) == FERRY_OK;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_path(const char *text) {
    return starts_with(text, "unix:") || starts_with(text, "file:");
}

// After a space only a scheme starts another address, since "run 10:30" is a likely file's name.
static size_t measure_path(const char *text) {
    for (size_t size = strcspn(text, SEPARATORS);;) {
        size_t gap = strspn(text + size, SEPARATORS);
        const char *next = text + size + gap;
        size_t next_size = strcspn(next, SEPARATORS);
        bool may_start = memchr(text + size, ',', gap) || memmem(next, next_size, "://", 3);
        if (next_size == 0 || is_path(next) || (may_start && is_address(next, next_size))) {
            return size;
        }
        size += gap + next_size;
    }
}

// One address may have spaces around its colon.
static size_t measure_host_and_port(const char *text) {
    size_t word_size = strcspn(text, SEPARATORS);
    return is_address(text, word_size) ? word_size : strcspn(text, ",");
}

ferry_status ferry_address_list_parse(ferry_address_list *list, const char *text,
                                      ferry_error *error) {
    text = text ?: "";
    text += strspn(text, SEPARATORS);
    do {
        size_t size = is_path(text) ? measure_path(text) : measure_host_and_port(text);
        ferry_address address;
        FERRY_TRY(parse_part(text, size, &address, error));
        FERRY_TRY(ferry_address_list_add(list, &address, error));
        text += size + strspn(text + size, SEPARATORS);
    } while (*text != '\0');
    return FERRY_OK;
}

#include "value/collate/sizes.h"

#include "value/path.h"

static int compare_sizes(const void *left, const void *right) {
    int64_t first = (*(ferry_value *const *)left)->integer;
    int64_t second = (*(ferry_value *const *)right)->integer;
    return (first > second) - (first < second);
}

// A number stands for a list of one. `*out_sizes` is the caller's on failure too.
static ferry_status sort_sizes(const ferry_value *sizes, const ferry_path *path,
                               ferry_value **out_sizes, ferry_error *error) {
    bool is_list = ferry_is_sequence(sizes);
    if (is_list ? sizes->size == 0 : !ferry_is_number(sizes)) {
        return ferry_fail_at(error, path, "must be a list of one or more ints, not %s",
                             ferry_phrase_of(sizes).text);
    }
    size_t count = is_list ? sizes->size : 1;
    *out_sizes = ferry_container_create(FERRY_KIND_TUPLE, count);
    for (size_t index = 0; *out_sizes && index < count; index++) {
        const ferry_value *size = is_list ? sizes->items[index] : sizes;
        double real = ferry_is_number(size) ? ferry_real_of(size) : 0;
        if (!(real >= 1 && real <= INT32_MAX && real == (double)(int64_t)real)) {
            return ferry_fail_at(error, path, "must hold ints from 1 to %d, not %s", INT32_MAX,
                                 ferry_phrase_of(size).text);
        }
        (*out_sizes)->items[index] = ferry_int_create((int64_t)real);
    }
    *out_sizes = ferry_container_finish(*out_sizes);
    if (!*out_sizes) {
        return ferry_fail_memory(error, "a method's options");
    }
    qsort((void *)(*out_sizes)->items, count, sizeof(ferry_value *), compare_sizes);
    return FERRY_OK;
}

ferry_status ferry_sizes_read(const ferry_value *sizes, const char *option, bool may_be_map,
                              ferry_value **out_sizes, ferry_error *error) {
    ferry_path root = {.root = ferry_option(option)};
    if (!sizes) {
        *out_sizes = ferry_none_create();
        return FERRY_OK;
    }
    if (!may_be_map || sizes->kind != FERRY_KIND_MAP) {
        return sort_sizes(sizes, &root, out_sizes, error);
    }
    *out_sizes = ferry_container_create_like(sizes);
    for (size_t index = 0; *out_sizes && index < sizes->size; index++) {
        ferry_path step = {.parent = &root, .container = sizes, .index = index};
        FERRY_TRY(sort_sizes(*ferry_item_place(sizes, index), &step,
                             ferry_item_place(*out_sizes, index), error));
    }
    return FERRY_OK;
}

int64_t ferry_sizes_round_up(const ferry_value *sizes, int64_t size) {
    size_t low = 0;
    size_t high = ferry_value_count(sizes);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (sizes->items[middle]->integer < size) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < ferry_value_count(sizes) ? sizes->items[low]->integer : size;
}

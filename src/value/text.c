#include "value/text.h"

static bool is_utf8(const uint8_t *text, size_t size_bytes, bool takes_surrogates) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (size_t offset = 0; offset < size_bytes;) {
        uint8_t lead = text[offset++];
        if (lead < 0x80) {
            continue;
        }
        size_t trailing = (size_t)(lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
        if (trailing == 0 || lead > 0xf4 || trailing > size_bytes - offset) {
            return false;
        }
        uint32_t point = lead & (0x7fU >> (trailing + 1));
        for (size_t index = 0; index < trailing; index++) {
            if ((text[offset] & 0xc0) != 0x80) {
                return false;
            }
            point = point << 6 | (text[offset++] & 0x3f);
        }
        bool is_surrogate = point >= 0xd800 && point <= 0xdfff;
        if (point < least[trailing] || point > 0x10ffff || (is_surrogate && !takes_surrogates)) {
            return false;
        }
    }
    return true;
}

bool ferry_is_text(const uint8_t *text, size_t size_bytes) {
    return is_utf8(text, size_bytes, true);
}

bool ferry_is_strict_text(const uint8_t *text, size_t size_bytes) {
    return is_utf8(text, size_bytes, false);
}

// Where entry `index` starts in the text, which is where the one before it ends.
static uint64_t start_of(const ferry_value *tensor, size_t index) {
    return index == 0 ? 0 : ((const uint64_t *)tensor->data)[index - 1];
}

bool ferry_text_tensor_is_sound(const ferry_value *tensor) {
    size_t count = ferry_element_count(tensor);
    if (tensor->size / sizeof(uint64_t) < count) {
        return false;
    }
    const uint8_t *text = tensor->data + count * sizeof(uint64_t);
    size_t text_bytes = tensor->size - count * sizeof(uint64_t);
    for (size_t index = 0; index < count; index++) {
        uint64_t start = start_of(tensor, index);
        uint64_t end = start_of(tensor, index + 1);
        if (end < start || end > text_bytes ||
            (tensor->dtype == FERRY_DTYPE_STRING &&
             !ferry_is_strict_text(text + start, end - start))) {
            return false;
        }
    }
    return start_of(tensor, count) == text_bytes;
}

ferry_text ferry_tensor_text(const ferry_value *tensor, size_t index) {
    bool is_text =
        ferry_value_kind(tensor) == FERRY_KIND_TENSOR && ferry_is_text_dtype(tensor->dtype);
    size_t count = is_text ? ferry_element_count(tensor) : 0;
    if (index >= count) {
        return (ferry_text){0};
    }
    uint64_t start = start_of(tensor, index);
    return (ferry_text){(const char *)tensor->data + count * sizeof(uint64_t) + start,
                        start_of(tensor, index + 1) - start};
}

static size_t count_of(size_t rank, const int64_t *shape) {
    size_t count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        count *= (size_t)shape[axis];
    }
    return count;
}

static ferry_value *create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                           size_t size_bytes) {
    ferry_value model = {
        .kind = FERRY_KIND_TENSOR, .dtype = dtype, .rank = rank, .size = size_bytes, .data = NULL};
    return ferry_leaf_create(model, shape, NULL);
}

ferry_value *ferry_text_tensor_pack(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                    const ferry_text *entries) {
    size_t count = count_of(rank, shape);
    size_t size_bytes = count * sizeof(uint64_t);
    for (size_t index = 0; index < count; index++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is NULL only with no entries.
        if (__builtin_add_overflow(size_bytes, entries[index].size_bytes, &size_bytes)) {
            return NULL;
        }
    }
    ferry_value *tensor = create(dtype, rank, shape, size_bytes);
    uint64_t end = 0;
    for (size_t index = 0; tensor && index < count; index++) {
        if (entries[index].size_bytes > 0) {
            memcpy(tensor->data + count * sizeof end + end, entries[index].data,
                   entries[index].size_bytes);
        }
        end += entries[index].size_bytes;
        ((uint64_t *)tensor->data)[index] = end;
    }
    return tensor;
}

ferry_value *ferry_text_tensor_create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                      const ferry_text *entries) {
    size_t ends_bytes;
    if (!ferry_is_text_dtype(dtype) || !ferry_tensor_measure(dtype, rank, shape, &ends_bytes) ||
        (!entries && ends_bytes > 0)) {
        return NULL;
    }
    // The copy is checked, since the entries may lie where a peer can rewrite them.
    ferry_value *tensor = ferry_text_tensor_pack(dtype, rank, shape, entries);
    if (tensor && !ferry_text_tensor_is_sound(tensor)) {
        ferry_value_release(tensor);
        return NULL;
    }
    return tensor;
}

ferry_value *ferry_text_tensor_part(const ferry_value *tensor, size_t first, size_t rank,
                                    const int64_t *shape) {
    size_t count = count_of(rank, shape);
    uint64_t start = start_of(tensor, first);
    size_t text_bytes = start_of(tensor, first + count) - start;
    ferry_value *part = create(tensor->dtype, rank, shape, count * sizeof start + text_bytes);
    if (!part) {
        return NULL;
    }
    for (size_t index = 0; index < count; index++) {
        ((uint64_t *)part->data)[index] = start_of(tensor, first + index + 1) - start;
    }
    memcpy(part->data + count * sizeof start,
           tensor->data + ferry_element_count(tensor) * sizeof start + start, text_bytes);
    return part;
}

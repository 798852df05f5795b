// Until it is finished, a text tensor's data is a `ferry_text` for each entry.
#include "value/assembly.h"

ferry_value *ferry_tensor_begin(ferry_dtype dtype, size_t rank, const int64_t *shape) {
    if (!ferry_is_text_dtype(dtype)) {
        return ferry_tensor_create(dtype, rank, shape, NULL);
    }
    ferry_value model = {.kind = FERRY_KIND_TENSOR, .dtype = dtype, .rank = rank, .data = NULL};
    if (!ferry_tensor_measure(dtype, rank, shape, &model.size)) {
        return NULL;
    }
    model.size = model.size / sizeof(uint64_t) * sizeof(ferry_text);
    return ferry_leaf_create(model, shape, NULL);
}

void ferry_tensor_put(ferry_value *unfinished, size_t to, const ferry_value *source, size_t from,
                      size_t count) {
    size_t width = ferry_dtype_size(unfinished->dtype);
    if (width > 0) {
        memcpy(unfinished->data + to * width, source->data + from * width, count * width);
        return;
    }
    for (size_t index = 0; index < count; index++) {
        ((ferry_text *)unfinished->data)[to + index] = ferry_tensor_text(source, from + index);
    }
}

void ferry_tensor_fill(ferry_value *unfinished, size_t to, const ferry_value *source,
                       size_t count) {
    if (count == 0) {
        return;
    }
    ferry_tensor_put(unfinished, to, source, 0, 1);
    size_t width = ferry_dtype_size(unfinished->dtype) ?: sizeof(ferry_text);
    uint8_t *run = unfinished->data + to * width;
    for (size_t done = 1; done < count; done *= 2) {
        memcpy(run + done * width, run, FERRY_MIN(done, count - done) * width);
    }
}

ferry_value *ferry_tensor_finish(ferry_value *unfinished) {
    if (!unfinished || !ferry_is_text_dtype(unfinished->dtype)) {
        return unfinished;
    }
    ferry_value *tensor =
        ferry_text_tensor_pack(unfinished->dtype, unfinished->rank, unfinished->shape,
                               (const ferry_text *)unfinished->data);
    ferry_value_release(unfinished);
    return tensor;
}

ferry_value *ferry_tensor_part(const ferry_value *tensor, size_t first, size_t rank,
                               const int64_t *shape) {
    size_t width = ferry_dtype_size(tensor->dtype);
    return width > 0 ? ferry_tensor_borrow(tensor->dtype, rank, shape, tensor->data + first * width)
                     : ferry_text_tensor_part(tensor, first, rank, shape);
}

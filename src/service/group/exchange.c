// The calls of an engine. Libraries count elements and offsets in an int, so a large collective is
// cut into several. The cuts depend only on sizes that all ranks share.
#include "service/group/engine.h"

#define DEFAULT_CALL_BYTES FERRY_GIB

// A byte for each rank. A larger tensor is also never stored behind its node, so it has views.
#define MIN_CALL_BYTES ((size_t)FERRY_MAX_WORLD_SIZE)

static size_t max_call_bytes(const ferry_exchange *exchange) {
    size_t size_bytes = exchange->engine->max_call_bytes ?: DEFAULT_CALL_BYTES;
    return FERRY_MAX(size_bytes, MIN_CALL_BYTES);
}

// As much of a vector from `offset_bytes` on as one call takes. NULL when memory runs out.
static ferry_value *piece_of(const ferry_exchange *exchange, const ferry_value *vector,
                             size_t offset_bytes) {
    if (vector->size <= max_call_bytes(exchange)) {
        return ferry_value_retain(vector);
    }
    size_t size_bytes = FERRY_MIN(vector->size - offset_bytes, max_call_bytes(exchange));
    int64_t length = (int64_t)(size_bytes / ferry_dtype_size(vector->dtype));
    return ferry_tensor_view(vector->dtype, 1, &length, vector->data + offset_bytes,
                             vector->buffer);
}

ferry_status ferry_exchange_broadcast(const ferry_exchange *exchange, ferry_value *buffer,
                                      size_t root) {
    ferry_status status = FERRY_OK;
    for (size_t done = 0; status == FERRY_OK && done < buffer->size;) {
        ferry_value *piece = piece_of(exchange, buffer, done);
        if (!piece) {
            return ferry_fail_memory(exchange->error, "a broadcast");
        }
        status = exchange->engine->broadcast(exchange->context, piece, root, exchange->deadline_ns,
                                             exchange->error);
        done += piece->size;
        ferry_value_release(piece);
    }
    return status;
}

ferry_status ferry_exchange_all_reduce(const ferry_exchange *exchange, const ferry_value *input,
                                       ferry_value *output, ferry_reduction op) {
    ferry_status status = FERRY_OK;
    for (size_t done = 0; status == FERRY_OK && done < input->size;) {
        ferry_value *to = piece_of(exchange, output, done);
        ferry_value *from =
            input == output ? ferry_value_retain(to) : piece_of(exchange, input, done);
        if (from && to) {
            status = exchange->engine->all_reduce(exchange->context, from, to, op,
                                                  exchange->deadline_ns, exchange->error);
            done += to->size;
        } else {
            status = ferry_fail_memory(exchange->error, "a reduction");
        }
        ferry_value_release(from);
        ferry_value_release(to);
    }
    return status;
}

// Gathers `size_bytes` from `offset_bytes` on of each rank's input, and copies them to their
// places.
static ferry_status gather_piece(const ferry_exchange *exchange, const ferry_value *input,
                                 size_t offset_bytes, size_t size_bytes, ferry_value *output) {
    ferry_value *from = ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &(int64_t){(int64_t)size_bytes},
                                            input->data + offset_bytes);
    ferry_value *to = ferry_vector_create(FERRY_DTYPE_UINT8, size_bytes * exchange->world_size);
    ferry_status status = from && to
                              ? exchange->engine->all_gather(exchange->context, from, to,
                                                             exchange->deadline_ns, exchange->error)
                              : ferry_fail_memory(exchange->error, "a gather");
    for (size_t rank = 0; status == FERRY_OK && rank < exchange->world_size; rank++) {
        memcpy(output->data + rank * input->size + offset_bytes, to->data + rank * size_bytes,
               size_bytes);
    }
    ferry_value_release(from);
    ferry_value_release(to);
    return status;
}

ferry_status ferry_exchange_all_gather(const ferry_exchange *exchange, const ferry_value *input,
                                       ferry_value *output) {
    if (output->size <= max_call_bytes(exchange)) {
        return exchange->engine->all_gather(exchange->context, input, output, exchange->deadline_ns,
                                            exchange->error);
    }
    size_t step = max_call_bytes(exchange) / exchange->world_size;
    ferry_status status = FERRY_OK;
    for (size_t done = 0; status == FERRY_OK && done < input->size; done += step) {
        status = gather_piece(exchange, input, done, FERRY_MIN(step, input->size - done), output);
    }
    return status;
}

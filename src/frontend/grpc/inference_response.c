// From the results of a request's calls to a ModelInferResponse.
#include "frontend/grpc/inference.h"

// clang-format off
enum { RESPONSE_ID = 3, RESPONSE_PARAMETERS = 4, RESPONSE_OUTPUTS = 5, RESPONSE_RAW = 6 };
enum { STREAMED_ERROR = 1, STREAMED_RESPONSE = 2 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2, VALUE_BOOL = 1 };
// clang-format on

typedef struct response {
    ferry_grpc_reply *reply;
    ferry_error *error;
    bool has_axis;
    ferry_ports *rows; // Of each call's result.
    size_t row_count;
    bool *is_written; // For each port of the first row.
} response;

static void append_text(ferry_proto_writer *out, const void *data, size_t size_bytes) {
    ferry_proto_append(out, &(uint32_t){(uint32_t)size_bytes}, sizeof(uint32_t));
    ferry_proto_append(out, data, size_bytes);
}

static void append_elements(ferry_proto_writer *out, const ferry_value *leaf) {
    if (leaf->kind == FERRY_KIND_LIST) {
        for (size_t index = 0; index < leaf->size; index++) {
            append_elements(out, leaf->items[index]);
        }
    } else if (leaf->kind == FERRY_KIND_STRING || leaf->kind == FERRY_KIND_BYTES) {
        append_text(out, leaf->data, leaf->size);
    } else if (ferry_is_text_dtype(ferry_tensor_dtype(leaf))) {
        for (size_t index = 0; index < ferry_element_count(leaf); index++) {
            ferry_text text = ferry_tensor_text(leaf, index);
            append_text(out, text.data, text.size_bytes);
        }
    } else {
        ferry_proto_span elements = ferry_grpc_elements_of(leaf);
        ferry_proto_append(out, elements.data, elements.size_bytes);
    }
}

// Joins an output's rows, which calls in different batches may have got in different shapes.
static ferry_status put_rows(const response *self, ferry_proto_span name, size_t port,
                             const ferry_grpc_layout *first) {
    size_t mark = ferry_grpc_begin(self->reply, RESPONSE_RAW);
    for (size_t row = 0; row < self->row_count; row++) {
        const ferry_ports *ports = &self->rows[row];
        FERRY_TRY(ferry_ports_find(ports, name, "output", &port, self->error));
        ferry_grpc_layout layout = ferry_ports_layout(ports, port);
        if (layout.dtype != first->dtype || layout.rank != first->rank ||
            memcmp(layout.shape, first->shape, layout.rank * sizeof *layout.shape) != 0) {
            return ferry_fail(self->error, FERRY_INVALID_ARGUMENT,
                              "the output \"%.*s\" is %s%s for row 0, but %s%s for row %zu; send "
                              "such rows in separate requests",
                              FERRY_GRPC_QUOTE(name), ferry_inference_types[first->dtype].name,
                              ferry_grpc_format_shape(first).text,
                              ferry_inference_types[layout.dtype].name,
                              ferry_grpc_format_shape(&layout).text, row);
        }
        append_elements(&self->reply->fields, ports->list[port].leaf);
    }
    ferry_grpc_end(self->reply, mark);
    return FERRY_OK;
}

// `port` is where to look first. An output that is wanted twice is sent once.
static ferry_status put_output(const response *self, ferry_proto_span name, size_t port) {
    ferry_status status = ferry_ports_find(self->rows, name, "output", &port, self->error);
    if (status != FERRY_OK || self->is_written[port]) {
        return status;
    }
    self->is_written[port] = true;
    ferry_grpc_layout part = ferry_ports_layout(self->rows, port);
    ferry_grpc_layout whole = part;
    if (self->has_axis) {
        ferry_inference_add_axis(&whole, (int64_t)self->row_count);
    }
    ferry_inference_put_tensor(&self->reply->fields, RESPONSE_OUTPUTS, name, &whole);
    if (self->row_count > 1 || part.dtype == FERRY_DTYPE_BYTES) {
        return put_rows(self, name, port, &part);
    }
    ferry_proto_span elements = ferry_grpc_elements_of(self->rows->list[port].leaf);
    ferry_grpc_put_data(self->reply, RESPONSE_RAW, elements.data, elements.size_bytes);
    return FERRY_OK;
}

// Unless some are wanted, they come in the order of the metadata, whatever that of the result.
static ferry_status put_outputs(const response *self, const ferry_method *method,
                                const ferry_value *wanted) {
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < wanted->size; index++) {
        const ferry_value *name = wanted->items[index];
        status = put_output(self, (ferry_proto_span){name->data, name->size}, index);
    }
    if (wanted->size > 0) {
        return status;
    }
    ferry_ports declared = {0};
    if (method->returns) {
        status = ferry_ports_of_outputs(&declared, method, method->returns, self->error);
    }
    const ferry_ports *all = method->returns ? &declared : self->rows;
    for (size_t index = 0; status == FERRY_OK && index < all->count; index++) {
        status = put_output(self, ferry_ports_name(all, index), index);
    }
    ferry_ports_clear(&declared);
    return status;
}

static void put_heading(const ferry_grpc_exchange *exchange, ferry_proto_writer *out) {
    const ferry_value *id = exchange->memo->items[INFERENCE_MEMO_ID];
    if (exchange->method) {
        ferry_proto_put_string(out, INFERENCE_MODEL_NAME, exchange->method->name);
        ferry_proto_put_string(out, INFERENCE_MODEL_VERSION, FERRY_INFERENCE_VERSION);
    }
    ferry_proto_put_bytes(out, RESPONSE_ID, id->data, id->size);
}

ferry_status ferry_inference_encode(const ferry_grpc_exchange *exchange, const ferry_value *result,
                                    ferry_grpc_reply *reply, ferry_error *error) {
    ferry_value *const *memo = exchange->memo->items;
    size_t rows = (size_t)ferry_int_get(memo[INFERENCE_MEMO_ROWS]);
    response self = {
        .reply = reply, .error = error, .has_axis = rows > 0, .row_count = FERRY_MAX(rows, 1)};
    self.rows = calloc(self.row_count, sizeof *self.rows);
    if (!self.rows) {
        return ferry_fail_memory(error, "a reply");
    }
    ferry_status status = FERRY_OK;
    for (size_t row = 0; status == FERRY_OK && row < self.row_count; row++) {
        status = ferry_ports_of_outputs(&self.rows[row], exchange->method,
                                        rows > 1 ? result->items[row] : result, error);
    }
    if (status == FERRY_OK) {
        put_heading(exchange, &reply->fields);
        self.is_written = calloc(self.rows->count + 1, sizeof *self.is_written);
        status = self.is_written ? put_outputs(&self, exchange->method, memo[INFERENCE_MEMO_WANTED])
                                 : ferry_fail_memory(error, "a reply");
    }
    for (size_t row = 0; row < self.row_count; row++) {
        ferry_ports_clear(&self.rows[row]);
    }
    free(self.rows);
    free(self.is_written);
    return status;
}

// Every response on a stream says whether it is its request's last.
static void put_finality(ferry_proto_writer *out, bool is_final) {
    size_t mark = ferry_proto_begin(out, RESPONSE_PARAMETERS);
    ferry_proto_put_string(out, ENTRY_KEY, "triton_final_response");
    size_t value_mark = ferry_proto_begin(out, ENTRY_VALUE);
    ferry_proto_put_varint(out, VALUE_BOOL, is_final);
    ferry_proto_end(out, value_mark);
    ferry_proto_end(out, mark);
}

ferry_status ferry_inference_encode_streamed(const ferry_grpc_exchange *exchange,
                                             const ferry_value *result, ferry_grpc_reply *reply,
                                             ferry_error *error) {
    size_t mark = ferry_grpc_begin(reply, STREAMED_RESPONSE);
    ferry_status status = ferry_inference_encode(exchange, result, reply, error);
    put_finality(&reply->fields, !exchange->method->streams);
    ferry_grpc_end(reply, mark);
    return status;
}

void ferry_inference_encode_end(const ferry_grpc_exchange *exchange, ferry_grpc_reply *reply) {
    size_t mark = ferry_proto_begin(&reply->fields, STREAMED_RESPONSE);
    put_heading(exchange, &reply->fields);
    put_finality(&reply->fields, true);
    ferry_proto_end(&reply->fields, mark);
}

bool ferry_inference_encode_failure(const ferry_grpc_exchange *exchange, ferry_error *cause,
                                    const ferry_value *details, ferry_grpc_reply *reply) {
    if (!exchange->memo) {
        return false;
    }
    // The client takes an empty message for success.
    ferry_proto_put_string(&reply->fields, STREAMED_ERROR,
                           cause->message[0] ? cause->message : ferry_status_name(cause->code));
    ferry_inference_encode_end(exchange, reply);
    return true;
}

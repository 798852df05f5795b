// From a ModelInferRequest to the arguments of a call, or of one call for each row.
#include "frontend/grpc/inference.h"

// clang-format off
enum { REQUEST_ID = 3, REQUEST_INPUTS = 5, REQUEST_OUTPUTS = 6, REQUEST_RAW = 7, REQUEST_FIELDS };
enum { INPUT_PARAMETERS = 4, INPUT_CONTENTS = 5, INPUT_FIELDS };
enum { OUTPUT_PARAMETERS = 2, OUTPUT_FIELDS };
enum { ENTRY_KEY = 1, ENTRY_FIELDS };
// clang-format on

// What a request has for one port. Calls take their parts from the front.
typedef struct input {
    bool is_given;
    ferry_grpc_layout part; // Of one call.
    const uint8_t *elements;
    ferry_buffer *buffer;
    ferry_value *unpacked; // Holds the elements of typed contents.
    ferry_grpc_texts texts;
} input;

typedef struct request {
    ferry_grpc_decoder decoder;
    ferry_grpc_field fields[REQUEST_FIELDS];
    ferry_inference_model model;
    input *inputs;
    bool is_streamed;
    bool has_axis;
    bool is_axis_known;
    int64_t rows; // On that axis.
} request;

// Triton's extensions that change what a tensor means, and so cannot be ignored as others are.
static bool check_parameters(ferry_grpc_decoder *decoder, ferry_proto_span message,
                             uint32_t number) {
    ferry_proto_reader reader = {.rest = message};
    for (ferry_proto_span span; ferry_grpc_next(&reader, number, &span);) {
        ferry_grpc_field entry[ENTRY_FIELDS] = {0};
        if (!ferry_grpc_parse(decoder, span, "InferParameter", entry, ENTRY_FIELDS)) {
            return false;
        }
        ferry_proto_span key = entry[ENTRY_KEY].bytes;
        if (ferry_proto_span_equal(key, ferry_proto_span_of("shared_memory_region")) ||
            ferry_proto_span_equal(key, ferry_proto_span_of("classification"))) {
            return ferry_grpc_stop(decoder, FERRY_UNIMPLEMENTED,
                                   "Triton's parameter \"%.*s\" is not supported",
                                   FERRY_GRPC_QUOTE(key));
        }
    }
    return true;
}

// Whether `given` fits `expected`, where a scalar may also have one last axis of length 1. Triton
// has no scalars, so its clients send that.
static bool fits(const ferry_grpc_layout *given, const ferry_grpc_layout *expected,
                 bool is_scalar) {
    bool does = given->rank == expected->rank || (is_scalar && given->rank == expected->rank + 1 &&
                                                  given->shape[expected->rank] == 1);
    for (size_t axis = 0; does && axis < expected->rank; axis++) {
        does = expected->shape[axis] == given->shape[axis] ||
               expected->shape[axis] == FERRY_ANY_LENGTH;
    }
    return does;
}

// Completes `given`, and sets the part of each call. The first input tells whether there are rows,
// unless it is a scalar of the shape [1], which may have been meant either way.
static bool check_layout(request *self, size_t port, bool is_first, ferry_proto_span type,
                         ferry_grpc_layout *given) {
    ferry_grpc_layout *part = &self->inputs[port].part;
    *part = ferry_ports_layout(&self->model.inputs, port);
    ferry_grpc_layout expected = *part;
    if (!self->is_axis_known && ferry_inference_adds_axis(self->model.method)) {
        self->has_axis = given->rank > part->rank || !fits(given, part, false);
        self->is_axis_known = part->rank > 0 || given->rank != 1 || given->shape[0] != 1;
    }
    if (self->has_axis) {
        ferry_inference_add_axis(&expected, is_first ? FERRY_ANY_LENGTH : self->rows);
    }
    const char *expected_type = ferry_inference_types[part->dtype].name;
    if (!ferry_proto_span_equal(type, ferry_proto_span_of(expected_type)) ||
        !fits(given, &expected, part->rank == 0)) {
        return ferry_grpc_refuse(&self->decoder, "the input \"%.*s\" must be %s%s, not %.*s%s",
                                 FERRY_GRPC_QUOTE(ferry_ports_name(&self->model.inputs, port)),
                                 expected_type, ferry_grpc_format_shape(&expected).text,
                                 FERRY_GRPC_QUOTE(type), ferry_grpc_format_shape(given).text);
    }
    given->dtype = part->dtype;
    self->rows = self->has_axis ? given->shape[0] : 1;
    memcpy(part->shape, given->shape + self->has_axis, part->rank * sizeof *part->shape);
    return true;
}

static bool read_texts(ferry_grpc_decoder *decoder, input *self, const ferry_grpc_layout *layout,
                       ferry_grpc_texts texts) {
    self->texts = texts;
    size_t count = 0;
    while (ferry_grpc_texts_next(&texts)) {
        count++;
    }
    return texts.reader.rest.size_bytes == 0
               ? ferry_grpc_check_size(decoder, layout, count)
               : ferry_grpc_refuse(decoder, "the last element of a BYTES tensor is cut off");
}

static bool read_raw(ferry_grpc_decoder *decoder, input *self, const ferry_grpc_layout *layout,
                     ferry_proto_span raw) {
    if (layout->dtype == FERRY_DTYPE_BYTES) {
        return read_texts(decoder, self, layout, (ferry_grpc_texts){.reader.rest = raw});
    }
    self->elements = raw.data;
    self->buffer = decoder->exchange->buffer;
    return ferry_grpc_check_size(decoder, layout, raw.size_bytes);
}

static bool read_typed(ferry_grpc_decoder *decoder, input *self, const ferry_grpc_layout *layout,
                       ferry_proto_span contents) {
    const ferry_inference_type *type = &ferry_inference_types[layout->dtype];
    if (!ferry_grpc_parse(decoder, contents, "InferTensorContents", NULL, 0)) {
        return false;
    }
    if (type->contents_field == 0) {
        return ferry_grpc_refuse(decoder, "%s must be sent in raw_input_contents", type->name);
    }
    if (layout->dtype == FERRY_DTYPE_BYTES) {
        return read_texts(
            decoder, self, layout,
            (ferry_grpc_texts){.reader.rest = contents, .number = type->contents_field});
    }
    ferry_grpc_numbers numbers = {contents, type->contents_field, layout->dtype};
    size_t size_bytes;
    if (!ferry_grpc_read_numbers(decoder, numbers, NULL, &size_bytes) ||
        !ferry_grpc_check_size(decoder, layout, size_bytes) ||
        !(self->unpacked = ferry_grpc_tensor(decoder, layout, NULL, NULL))) {
        return false;
    }
    self->elements = self->unpacked->data;
    self->buffer = self->unpacked->buffer;
    return ferry_grpc_read_numbers(decoder, numbers, self->unpacked->data, &size_bytes);
}

// `raw` is NULL if the request has no raw contents.
static bool read_input(request *self, size_t position, ferry_proto_span message,
                       const ferry_proto_span *raw) {
    ferry_grpc_decoder *decoder = &self->decoder;
    ferry_grpc_field fields[INPUT_FIELDS] = {0};
    ferry_grpc_layout layout;
    if (!ferry_grpc_parse(decoder, message, "InferInputTensor", fields, INPUT_FIELDS) ||
        !check_parameters(decoder, message, INPUT_PARAMETERS) ||
        !ferry_grpc_read_shape(decoder, message, INFERENCE_TENSOR_SHAPE, &layout)) {
        return false;
    }
    ferry_proto_span name = fields[INFERENCE_TENSOR_NAME].bytes;
    size_t port = position;
    decoder->status = ferry_ports_find(&self->model.inputs, name, "input", &port, decoder->error);
    if (decoder->status != FERRY_OK) {
        return false;
    }
    input *given = &self->inputs[port];
    ferry_proto_span contents = fields[INPUT_CONTENTS].bytes;
    if (given->is_given || (raw && contents.size_bytes > 0)) {
        return ferry_grpc_refuse(decoder, "the input \"%.*s\" %s", FERRY_GRPC_QUOTE(name),
                                 given->is_given ? "is given twice"
                                                 : "has contents beside raw_input_contents");
    }
    given->is_given = true;
    return check_layout(self, port, position == 0, fields[INFERENCE_TENSOR_TYPE].bytes, &layout) &&
           (raw ? read_raw(decoder, given, &layout, *raw)
                : read_typed(decoder, given, &layout, contents));
}

static bool read_inputs(request *self) {
    ferry_grpc_decoder *decoder = &self->decoder;
    const ferry_ports *ports = &self->model.inputs;
    self->inputs = calloc(ports->count + 1, sizeof *self->inputs);
    if (!self->inputs) {
        return ferry_grpc_made(decoder, NULL);
    }
    ferry_proto_reader messages = {.rest = decoder->exchange->message};
    ferry_proto_reader raws = messages;
    size_t raw_count = self->fields[REQUEST_RAW].count;
    ferry_proto_span message;
    for (size_t position = 0; ferry_grpc_next(&messages, REQUEST_INPUTS, &message); position++) {
        ferry_proto_span raw;
        ferry_grpc_next(&raws, REQUEST_RAW, &raw);
        if (!read_input(self, position, message, raw_count > 0 ? &raw : NULL)) {
            return false;
        }
    }
    for (size_t port = 0; port < ports->count; port++) {
        if (!self->inputs[port].is_given) {
            return ferry_grpc_refuse(decoder, "the input \"%.*s\" is missing",
                                     FERRY_GRPC_QUOTE(ferry_ports_name(ports, port)));
        }
    }
    return raw_count == 0 || raw_count == ports->count ||
           ferry_grpc_refuse(decoder, "%zu inputs cannot have %zu raw_input_contents", ports->count,
                             raw_count);
}

static ferry_value *take_part(ferry_grpc_decoder *decoder, input *self, const ferry_value *specs) {
    if (self->part.dtype == FERRY_DTYPE_BYTES) {
        return ferry_grpc_texts_take(decoder, &self->texts, specs, self->part.rank,
                                     self->part.shape);
    }
    ferry_value *tensor = ferry_grpc_tensor(decoder, &self->part, self->elements, self->buffer);
    if (tensor && tensor->size > 0) {
        self->elements += tensor->size;
    }
    return ferry_grpc_argument(decoder, tensor);
}

// The next call's values in the form of `specs`, whose first port is `*port`.
static ferry_value *take_nest(request *self, const ferry_value *specs, size_t *port) {
    if (*port < self->model.inputs.count && self->model.inputs.list[*port].leaf == specs) {
        return take_part(&self->decoder, &self->inputs[(*port)++], specs);
    }
    if (specs->kind == FERRY_KIND_NONE) {
        return ferry_none_create();
    }
    ferry_value *nest = ferry_grpc_container_like(&self->decoder, specs);
    for (size_t index = 0; nest && index < specs->size; index++) {
        nest = ferry_grpc_fill(nest, index, take_nest(self, *ferry_item_place(specs, index), port));
    }
    return nest;
}

static ferry_value *take_calls(request *self) {
    const ferry_method *method = self->model.method;
    if (self->rows == 1) {
        return take_nest(self, method->signature, &(size_t){0});
    }
    if (self->rows == 0) {
        (void)ferry_grpc_refuse(&self->decoder, "the request has 0 rows");
        return NULL;
    }
    if (method->streams) {
        (void)ferry_grpc_refuse(&self->decoder,
                                "\"%s\" streams, so a request has one row, not %" PRId64,
                                method->name, self->rows);
        return NULL;
    }
    if ((size_t)self->rows > method->max_pending) {
        (void)ferry_grpc_stop(&self->decoder, FERRY_RESOURCE_EXHAUSTED,
                              "the request's %" PRId64 " rows are a call each, and \"%s\" has a "
                              "limit of %zu calls waiting; raise %s",
                              self->rows, method->name, method->max_pending,
                              ferry_option("max_pending"));
        return NULL;
    }
    ferry_value *calls =
        ferry_grpc_container(&self->decoder, FERRY_KIND_LIST, (size_t)self->rows, 0);
    for (size_t row = 0; calls && row < calls->size; row++) {
        calls = ferry_grpc_fill(calls, row, take_nest(self, method->signature, &(size_t){0}));
    }
    return calls;
}

// Where the outputs are declared, a wrong name is refused before the model runs.
static ferry_value *read_wanted_name(request *self, ferry_proto_span message, size_t port) {
    ferry_grpc_decoder *decoder = &self->decoder;
    ferry_grpc_field fields[OUTPUT_FIELDS] = {0};
    if (!ferry_grpc_parse(decoder, message, "InferRequestedOutputTensor", fields, OUTPUT_FIELDS) ||
        !check_parameters(decoder, message, OUTPUT_PARAMETERS)) {
        return NULL;
    }
    ferry_proto_span name = fields[INFERENCE_TENSOR_NAME].bytes;
    if (self->model.method->returns) {
        decoder->status =
            ferry_ports_find(&self->model.outputs, name, "output", &port, decoder->error);
    }
    return decoder->status == FERRY_OK ? ferry_grpc_text(decoder, FERRY_KIND_BYTES, name) : NULL;
}

static ferry_value *read_wanted(request *self) {
    ferry_value *names = ferry_grpc_container(&self->decoder, FERRY_KIND_LIST,
                                              self->fields[REQUEST_OUTPUTS].count, 0);
    ferry_proto_reader reader = {.rest = self->decoder.exchange->message};
    ferry_proto_span message;
    for (size_t index = 0; names && ferry_grpc_next(&reader, REQUEST_OUTPUTS, &message); index++) {
        names = ferry_grpc_fill(names, index, read_wanted_name(self, message, index));
    }
    return names;
}

// A step with a wrong version fails as a step, so the parameters are read in any case.
static bool find_model(request *self) {
    ferry_grpc_decoder *decoder = &self->decoder;
    bool is_found = ferry_inference_model_find(&self->model, decoder, self->fields);
    const ferry_method *method = decoder->exchange->method;
    if (!method || !ferry_inference_read_parameters(decoder) || !is_found) {
        return false;
    }
    return self->is_streamed || !method->streams ||
           ferry_grpc_stop(decoder, FERRY_UNIMPLEMENTED,
                           "\"%s\" streams its responses, as a decoupled model does, so call it "
                           "with ModelStreamInfer: async_stream_infer or stream_infer",
                           method->name);
}

static void read_request(request *self) {
    ferry_grpc_decoder *decoder = &self->decoder;
    ferry_grpc_exchange *exchange = decoder->exchange;
    if (!ferry_grpc_parse(decoder, exchange->message, "ModelInferRequest", self->fields,
                          REQUEST_FIELDS)) {
        return;
    }
    ferry_value *memo = ferry_grpc_container(decoder, FERRY_KIND_TUPLE, INFERENCE_MEMO_ITEMS, 0);
    exchange->memo = memo ? ferry_grpc_fill(memo, INFERENCE_MEMO_ID,
                                            ferry_grpc_text(decoder, FERRY_KIND_BYTES,
                                                            self->fields[REQUEST_ID].bytes))
                          : NULL;
    if (!exchange->memo || !find_model(self) || !read_inputs(self)) {
        return;
    }
    ferry_value **items = exchange->memo->items;
    items[INFERENCE_MEMO_WANTED] = read_wanted(self);
    items[INFERENCE_MEMO_ROWS] =
        ferry_grpc_made(decoder, ferry_int_create(self->has_axis ? self->rows : 0));
    exchange->args = decoder->status == FERRY_OK ? take_calls(self) : NULL;
}

static ferry_status decode(ferry_grpc_exchange *exchange, bool is_streamed, ferry_error *error) {
    request self = {
        .decoder = {.exchange = exchange, .error = error}, .is_streamed = is_streamed, .rows = 1};
    read_request(&self);
    for (size_t port = 0; self.inputs && port < self.model.inputs.count; port++) {
        ferry_value_release(self.inputs[port].unpacked);
    }
    free(self.inputs);
    ferry_inference_model_clear(&self.model);
    return self.decoder.status;
}

ferry_status ferry_inference_decode(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                    ferry_error *error) {
    return decode(exchange, false, error);
}

ferry_status ferry_inference_decode_streamed(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                             ferry_error *error) {
    return decode(exchange, true, error);
}

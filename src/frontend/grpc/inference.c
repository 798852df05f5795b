// The protocol's routes, and those of them that only describe the server and its models.
#include "frontend/grpc/inference.h"

#define SERVICE "/inference.GRPCInferenceService/"
#define PLATFORM "tensorferry"

// clang-format off
enum { REQUEST_FIELDS = INFERENCE_MODEL_VERSION + 1 };
enum { ANSWER = 1 };
enum { SERVER_NAME = 1, SERVER_VERSION = 2, SERVER_EXTENSIONS = 3 };
enum { METADATA_PLATFORM = 3, METADATA_INPUTS = 4, METADATA_OUTPUTS = 5 };
enum { CONFIG_PLATFORM = 2, CONFIG_BATCH_SIZE = 4, CONFIG_INPUTS = 5, CONFIG_OUTPUTS = 6,
       CONFIG_BATCHING = 11, CONFIG_SEQUENCES = 13, CONFIG_TRANSACTIONS = 19 };
enum { SEQUENCES_OLDEST = 4, OLDEST_CANDIDATES = 1, TRANSACTIONS_DECOUPLED = 1 };
enum { CONFIG_INPUT_SHAPE = 4, CONFIG_OUTPUT_SHAPE = 3 };
enum { INDEX_STATE = 3 };
// clang-format on

static ferry_status check_request(ferry_grpc_exchange *exchange, ferry_error *error) {
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    ferry_grpc_parse(&decoder, exchange->message, "request", NULL, 0);
    return decoder.status;
}

static ferry_status server_live(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                ferry_error *error) {
    ferry_proto_put_varint(&reply->fields, ANSWER, true);
    return check_request(exchange, error);
}

static ferry_status server_ready(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                 ferry_error *error) {
    ferry_proto_put_varint(&reply->fields, ANSWER, ferry_grpc_is_ready(exchange, NULL));
    return check_request(exchange, error);
}

static ferry_status server_metadata(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                    ferry_error *error) {
    ferry_proto_put_string(&reply->fields, SERVER_NAME, PLATFORM);
    ferry_proto_put_string(&reply->fields, SERVER_VERSION, ferry_version());
    ferry_proto_put_string(&reply->fields, SERVER_EXTENSIONS, "model_configuration");
    ferry_proto_put_string(&reply->fields, SERVER_EXTENSIONS, "sequence");
    ferry_proto_put_string(&reply->fields, SERVER_EXTENSIONS, "sequence(string_id)");
    return check_request(exchange, error);
}

// Has `put` describe the model that the request names, or without it says whether that is ready.
static ferry_status describe(ferry_grpc_exchange *exchange,
                             void (*put)(ferry_proto_writer *, const ferry_inference_model *),
                             ferry_grpc_reply *reply, ferry_error *error) {
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    ferry_grpc_field request[REQUEST_FIELDS] = {0};
    ferry_inference_model model = {0};
    if (ferry_grpc_parse(&decoder, exchange->message, "request", request, REQUEST_FIELDS) &&
        ferry_inference_model_find(&model, &decoder, request) && put) {
        put(&reply->fields, &model);
    }
    if (decoder.status == FERRY_OK && !put) {
        ferry_proto_put_varint(&reply->fields, ANSWER, ferry_grpc_is_ready(exchange, model.method));
    }
    ferry_inference_model_clear(&model);
    return decoder.status;
}

static ferry_status model_ready(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                ferry_error *error) {
    ferry_status status = describe(exchange, NULL, reply, error);
    if (status != FERRY_OK) {
        ferry_proto_put_varint(&reply->fields, ANSWER, false);
    }
    return status == FERRY_NOT_FOUND || status == FERRY_FAILED_PRECONDITION ? FERRY_OK : status;
}

static void put_ports(ferry_proto_writer *out, uint32_t number, const ferry_method *method,
                      const ferry_ports *ports) {
    for (size_t index = 0; index < ports->count; index++) {
        ferry_grpc_layout layout = ferry_ports_layout(ports, index);
        if (ferry_inference_adds_axis(method)) {
            ferry_inference_add_axis(&layout, FERRY_ANY_LENGTH);
        }
        ferry_inference_put_tensor(out, number, ferry_ports_name(ports, index), &layout);
    }
}

static void put_metadata(ferry_proto_writer *out, const ferry_inference_model *model) {
    ferry_proto_put_string(out, INFERENCE_MODEL_NAME, model->method->name);
    ferry_proto_put_string(out, INFERENCE_MODEL_VERSION, FERRY_INFERENCE_VERSION);
    ferry_proto_put_string(out, METADATA_PLATFORM, PLATFORM);
    put_ports(out, METADATA_INPUTS, model->method, &model->inputs);
    put_ports(out, METADATA_OUTPUTS, model->method, &model->outputs);
}

static ferry_status model_metadata(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                   ferry_error *error) {
    return describe(exchange, put_metadata, reply, error);
}

static bool all_have_rows(const ferry_ports *ports) {
    for (size_t index = 0; index < ports->count; index++) {
        ferry_grpc_layout layout = ferry_ports_layout(ports, index);
        if (layout.rank == 0 || layout.shape[0] != FERRY_ANY_LENGTH) {
            return false;
        }
    }
    return true;
}

static void put_config_ports(ferry_proto_writer *out, uint32_t number, uint32_t shape_number,
                             const ferry_ports *ports, size_t first_axis) {
    for (size_t index = 0; index < ports->count; index++) {
        ferry_grpc_layout layout = ferry_ports_layout(ports, index);
        ferry_proto_span name = ferry_ports_name(ports, index);
        size_t mark = ferry_proto_begin(out, number);
        ferry_proto_put_bytes(out, INFERENCE_TENSOR_NAME, name.data, name.size_bytes);
        ferry_proto_put_varint(out, INFERENCE_TENSOR_TYPE,
                               ferry_inference_types[layout.dtype].config_code);
        ferry_grpc_put_shape(out, shape_number, layout.rank - first_axis,
                             layout.shape + first_axis);
        ferry_proto_end(out, mark);
    }
}

// Triton's strategy "oldest" is ours: a batch takes the next step of any sequences.
static void put_sequence_batching(ferry_proto_writer *out, const ferry_state_plan *plan) {
    size_t mark = ferry_proto_begin(out, CONFIG_SEQUENCES);
    size_t strategy_mark = ferry_proto_begin(out, SEQUENCES_OLDEST);
    ferry_proto_put_varint(out, OLDEST_CANDIDATES, FERRY_MIN(plan->max_sequences, INT32_MAX));
    ferry_proto_end(out, strategy_mark);
    ferry_proto_end(out, mark);
}

// With a batch size, Triton's configuration leaves the batch axis out of every shape. So it has one
// only if that is the first axis of all.
static void put_config(ferry_proto_writer *out, const ferry_inference_model *model) {
    const ferry_method *method = model->method;
    bool joins_rows = method->queue && method->collate == FERRY_COLLATE_CONCAT &&
                      all_have_rows(&model->inputs) && all_have_rows(&model->outputs) &&
                      ferry_method_has_rows_first(method);
    size_t mark = ferry_proto_begin(out, ANSWER);
    ferry_proto_put_string(out, INFERENCE_MODEL_NAME, method->name);
    ferry_proto_put_string(out, CONFIG_PLATFORM, PLATFORM);
    bool has_batches = joins_rows || ferry_inference_adds_axis(method);
    if (has_batches) {
        size_t batch_size = ferry_queue_batch_size(method->queue);
        ferry_proto_put_varint(out, CONFIG_BATCH_SIZE, FERRY_MIN(batch_size, INT32_MAX));
    }
    if (method->sequences.plan) {
        put_sequence_batching(out, method->sequences.plan);
    } else if (has_batches) {
        ferry_proto_put_bytes(out, CONFIG_BATCHING, NULL, 0);
    }
    if (method->streams) {
        size_t policy_mark = ferry_proto_begin(out, CONFIG_TRANSACTIONS);
        ferry_proto_put_varint(out, TRANSACTIONS_DECOUPLED, true);
        ferry_proto_end(out, policy_mark);
    }
    put_config_ports(out, CONFIG_INPUTS, CONFIG_INPUT_SHAPE, &model->inputs, joins_rows);
    put_config_ports(out, CONFIG_OUTPUTS, CONFIG_OUTPUT_SHAPE, &model->outputs, joins_rows);
    ferry_proto_end(out, mark);
}

static ferry_status model_config(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                 ferry_error *error) {
    return describe(exchange, put_config, reply, error);
}

static ferry_status repository_index(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                     ferry_error *error) {
    ferry_proto_writer *out = &reply->fields;
    ferry_lock();
    FERRY_LIST_EACH (node, &exchange->methods->list) {
        ferry_inference_model model = {0};
        ferry_status status = ferry_inference_model_open(&model, ferry_method_at(node), NULL);
        out->has_failed |= status == FERRY_RESOURCE_EXHAUSTED;
        if (status == FERRY_OK && ferry_method_is_listed(model.method)) {
            size_t mark = ferry_proto_begin(out, ANSWER);
            ferry_proto_put_string(out, INFERENCE_MODEL_NAME, model.method->name);
            ferry_proto_put_string(out, INFERENCE_MODEL_VERSION, FERRY_INFERENCE_VERSION);
            ferry_proto_put_string(out, INDEX_STATE,
                                   ferry_grpc_is_ready(exchange, model.method) ? "READY"
                                   : exchange->is_serving                      ? "UNAVAILABLE"
                                                                               : "UNLOADING");
            ferry_proto_end(out, mark);
        }
        ferry_inference_model_clear(&model);
    }
    ferry_unlock();
    return check_request(exchange, error);
}

const ferry_grpc_route ferry_grpc_inference_routes[] = {
    {.path = SERVICE "ModelInfer",
     .decode = ferry_inference_decode,
     .encode = ferry_inference_encode},
    {.path = SERVICE "ModelStreamInfer",
     .form = FERRY_GRPC_STREAM,
     .decode = ferry_inference_decode_streamed,
     .encode = ferry_inference_encode_streamed,
     .encode_failure = ferry_inference_encode_failure,
     .encode_end = ferry_inference_encode_end},
    {.path = SERVICE "ServerLive", .is_public = true, .decode = server_live},
    {.path = SERVICE "ServerReady", .is_public = true, .decode = server_ready},
    {.path = SERVICE "ServerMetadata", .decode = server_metadata},
    {.path = SERVICE "ModelReady", .decode = model_ready},
    {.path = SERVICE "ModelMetadata", .decode = model_metadata},
    {.path = SERVICE "ModelConfig", .decode = model_config},
    {.path = SERVICE "RepositoryIndex", .decode = repository_index},
    {0},
};

// The schema of each dialect.
#include "frontend/grpc/schema.h"

// clang-format off
#define END {.kind = FERRY_SCHEMA_END}
#define SERVICE(text, ...) {FERRY_SCHEMA_SERVICE, .name = (text)}, __VA_ARGS__, END
#define MESSAGE(text, ...) {FERRY_SCHEMA_MESSAGE, .name = (text)}, __VA_ARGS__, END
#define EMPTY(text) {FERRY_SCHEMA_MESSAGE, .name = (text)}, END
#define ENUM(text, ...) {FERRY_SCHEMA_ENUM, .name = (text)}, __VA_ARGS__, END
#define ONEOF(text, ...) {FERRY_SCHEMA_ONEOF, .name = (text)}, __VA_ARGS__, END
#define METHOD_OF(name, request, response) {FERRY_SCHEMA_METHOD, 0, name, request, response}
#define METHOD(name) METHOD_OF(name, name "Request", name "Response")
#define CONSTANT(text, number) {FERRY_SCHEMA_CONSTANT, number, .name = (text)}
#define ONE(of, name, number) {FERRY_SCHEMA_FIELD, number, name, .type = (of)}
#define MANY(of, name, number) {FERRY_SCHEMA_REPEATED, number, name, .type = (of)}
#define MAP(of, name, number) {FERRY_SCHEMA_MAP, number, name, .type = (of)}

static const ferry_schema_row health[] = {
    SERVICE("Health",
        METHOD_OF("Check", "HealthCheckRequest", "HealthCheckResponse"),
        METHOD_OF("Watch", "HealthCheckRequest", "HealthCheckResponse")),
    MESSAGE("HealthCheckRequest", ONE("string", "service", 1)),
    MESSAGE("HealthCheckResponse",
        ENUM("ServingStatus", CONSTANT("UNKNOWN", 0), CONSTANT("SERVING", 1),
             CONSTANT("NOT_SERVING", 2), CONSTANT("SERVICE_UNKNOWN", 3)),
        ONE("HealthCheckResponse.ServingStatus", "status", 1)),
    END,
};

static const ferry_schema_row reflection[] = {
    SERVICE("ServerReflection",
        METHOD_OF("ServerReflectionInfo", "ServerReflectionRequest", "ServerReflectionResponse")),
    MESSAGE("ServerReflectionRequest",
        ONE("string", "host", 1),
        ONEOF("message_request",
            ONE("string", "file_by_filename", 3),
            ONE("string", "file_containing_symbol", 4),
            ONE("ExtensionRequest", "file_containing_extension", 5),
            ONE("string", "all_extension_numbers_of_type", 6),
            ONE("string", "list_services", 7))),
    MESSAGE("ExtensionRequest",
        ONE("string", "containing_type", 1), ONE("int32", "extension_number", 2)),
    MESSAGE("ServerReflectionResponse",
        ONE("ServerReflectionRequest", "original_request", 2),
        ONEOF("message_response",
            ONE("FileDescriptorResponse", "file_descriptor_response", 4),
            ONE("ExtensionNumberResponse", "all_extension_numbers_response", 5),
            ONE("ListServiceResponse", "list_services_response", 6),
            ONE("ErrorResponse", "error_response", 7))),
    MESSAGE("FileDescriptorResponse", MANY("bytes", "file_descriptor_proto", 1)),
    MESSAGE("ExtensionNumberResponse", ONE("string", "base_type_name", 1)),
    MESSAGE("ListServiceResponse", MANY("ServiceResponse", "service", 1)),
    MESSAGE("ServiceResponse", ONE("string", "name", 1)),
    MESSAGE("ErrorResponse", ONE("int32", "error_code", 1), ONE("string", "error_message", 2)),
    END,
};

#define MODEL ONE("string", "name", 1), ONE("string", "version", 2)
#define TENSOR ONE("string", "name", 1), ONE("string", "datatype", 2), MANY("int64", "shape", 3)
#define INFERENCE ONE("string", "model_name", 1), ONE("string", "model_version", 2), \
                  ONE("string", "id", 3), MAP("InferParameter", "parameters", 4)

static const ferry_schema_row inference[] = {
    SERVICE("GRPCInferenceService",
        METHOD("ServerLive"), METHOD("ServerReady"), METHOD("ServerMetadata"), METHOD("ModelReady"),
        METHOD("ModelMetadata"), METHOD("ModelConfig"), METHOD("RepositoryIndex"),
        METHOD("ModelInfer"),
        METHOD_OF("ModelStreamInfer", "ModelInferRequest", "ModelStreamInferResponse")),
    EMPTY("ServerLiveRequest"),
    MESSAGE("ServerLiveResponse", ONE("bool", "live", 1)),
    EMPTY("ServerReadyRequest"),
    MESSAGE("ServerReadyResponse", ONE("bool", "ready", 1)),
    EMPTY("ServerMetadataRequest"),
    MESSAGE("ServerMetadataResponse", MODEL, MANY("string", "extensions", 3)),
    MESSAGE("ModelReadyRequest", MODEL),
    MESSAGE("ModelReadyResponse", ONE("bool", "ready", 1)),
    MESSAGE("ModelMetadataRequest", MODEL),
    MESSAGE("ModelMetadataResponse",
        MESSAGE("TensorMetadata", TENSOR),
        ONE("string", "name", 1), MANY("string", "versions", 2), ONE("string", "platform", 3),
        MANY("ModelMetadataResponse.TensorMetadata", "inputs", 4),
        MANY("ModelMetadataResponse.TensorMetadata", "outputs", 5)),
    MESSAGE("RepositoryIndexRequest", ONE("bool", "ready", 2)),
    MESSAGE("RepositoryIndexResponse",
        MESSAGE("ModelIndex", MODEL, ONE("string", "state", 3)),
        MANY("RepositoryIndexResponse.ModelIndex", "models", 1)),

    MESSAGE("InferParameter",
        ONEOF("parameter_choice",
            ONE("bool", "bool_param", 1), ONE("int64", "int64_param", 2),
            ONE("string", "string_param", 3), ONE("double", "double_param", 4),
            ONE("uint64", "uint64_param", 5))),
    MESSAGE("InferTensorContents",
        MANY("bool", "bool_contents", 1), MANY("int32", "int_contents", 2),
        MANY("int64", "int64_contents", 3), MANY("uint32", "uint_contents", 4),
        MANY("uint64", "uint64_contents", 5), MANY("float", "fp32_contents", 6),
        MANY("double", "fp64_contents", 7), MANY("bytes", "bytes_contents", 8)),
    MESSAGE("ModelInferRequest",
        MESSAGE("InferInputTensor", TENSOR, MAP("InferParameter", "parameters", 4),
                ONE("InferTensorContents", "contents", 5)),
        MESSAGE("InferRequestedOutputTensor", ONE("string", "name", 1),
                MAP("InferParameter", "parameters", 2)),
        INFERENCE,
        MANY("ModelInferRequest.InferInputTensor", "inputs", 5),
        MANY("ModelInferRequest.InferRequestedOutputTensor", "outputs", 6),
        MANY("bytes", "raw_input_contents", 7)),
    MESSAGE("ModelInferResponse",
        MESSAGE("InferOutputTensor", TENSOR),
        INFERENCE,
        MANY("ModelInferResponse.InferOutputTensor", "outputs", 5),
        MANY("bytes", "raw_output_contents", 6)),
    MESSAGE("ModelStreamInferResponse",
        ONE("string", "error_message", 1), ONE("ModelInferResponse", "infer_response", 2)),

    MESSAGE("ModelConfigRequest", MODEL),
    MESSAGE("ModelConfigResponse", ONE("ModelConfig", "config", 1)),
    MESSAGE("ModelConfig",
        ONE("string", "name", 1), ONE("string", "platform", 2), ONE("int32", "max_batch_size", 4),
        MANY("ModelInput", "input", 5), MANY("ModelOutput", "output", 6),
        ONEOF("scheduling_choice",
            ONE("ModelDynamicBatching", "dynamic_batching", 11),
            ONE("ModelSequenceBatching", "sequence_batching", 13)),
        ONE("ModelTransactionPolicy", "model_transaction_policy", 19)),
    MESSAGE("ModelInput",
        ONE("string", "name", 1), ONE("DataType", "data_type", 2), MANY("int64", "dims", 4)),
    MESSAGE("ModelOutput",
        ONE("string", "name", 1), ONE("DataType", "data_type", 2), MANY("int64", "dims", 3)),
    EMPTY("ModelDynamicBatching"),
    MESSAGE("ModelSequenceBatching",
        MESSAGE("StrategyOldest", ONE("int32", "max_candidate_sequences", 1)),
        ONE("ModelSequenceBatching.StrategyOldest", "oldest", 4)),
    MESSAGE("ModelTransactionPolicy", ONE("bool", "decoupled", 1)),
    ENUM("DataType",
        CONSTANT("TYPE_INVALID", 0), CONSTANT("TYPE_BOOL", 1), CONSTANT("TYPE_UINT8", 2),
        CONSTANT("TYPE_UINT16", 3), CONSTANT("TYPE_UINT32", 4), CONSTANT("TYPE_UINT64", 5),
        CONSTANT("TYPE_INT8", 6), CONSTANT("TYPE_INT16", 7), CONSTANT("TYPE_INT32", 8),
        CONSTANT("TYPE_INT64", 9), CONSTANT("TYPE_FP16", 10), CONSTANT("TYPE_FP32", 11),
        CONSTANT("TYPE_FP64", 12), CONSTANT("TYPE_STRING", 13), CONSTANT("TYPE_BF16", 14)),
    END,
};

// TensorFlow has the types from `TensorProto` on in files of their own, and one package further up.
static const ferry_schema_row tensorflow[] = {
    SERVICE("RpcService", METHOD("Call"), METHOD("List")),
    MESSAGE("CallRequest", ONE("string", "method", 1), MANY("TensorProto", "input_tensors", 2)),
    MESSAGE("CallResponse", MANY("TensorProto", "output_tensors", 1)),
    EMPTY("ListRequest"),
    MESSAGE("ListResponse", MANY("RegisteredMethod", "registered_methods", 1)),
    MESSAGE("RegisteredMethod",
        ONE("string", "method", 1), ONE("StructuredValue", "input_specs", 2),
        ONE("StructuredValue", "output_specs", 3)),
    MESSAGE("TensorProto",
        ONE("DataType", "dtype", 1), ONE("TensorShapeProto", "tensor_shape", 2),
        ONE("bytes", "tensor_content", 4), MANY("float", "float_val", 5),
        MANY("double", "double_val", 6), MANY("int32", "int_val", 7),
        MANY("bytes", "string_val", 8), MANY("float", "scomplex_val", 9),
        MANY("int64", "int64_val", 10), MANY("bool", "bool_val", 11),
        MANY("double", "dcomplex_val", 12), MANY("int32", "half_val", 13),
        MANY("uint32", "uint32_val", 16), MANY("uint64", "uint64_val", 17),
        ONE("bytes", "float8_val", 18)),
    MESSAGE("TensorShapeProto",
        MESSAGE("Dim", ONE("int64", "size", 1)),
        MANY("TensorShapeProto.Dim", "dim", 2), ONE("bool", "unknown_rank", 3)),
    MESSAGE("StructuredValue",
        ONEOF("kind",
            ONE("NoneValue", "none_value", 1), ONE("TensorSpecProto", "tensor_spec_value", 33),
            ONE("ListValue", "list_value", 51), ONE("TupleValue", "tuple_value", 52),
            ONE("DictValue", "dict_value", 53))),
    EMPTY("NoneValue"),
    MESSAGE("TensorSpecProto", ONE("TensorShapeProto", "shape", 2), ONE("DataType", "dtype", 3)),
    MESSAGE("ListValue", MANY("StructuredValue", "values", 1)),
    MESSAGE("TupleValue", MANY("StructuredValue", "values", 1)),
    MESSAGE("DictValue", MAP("StructuredValue", "fields", 1)),
    ENUM("DataType",
        CONSTANT("DT_INVALID", 0), CONSTANT("DT_FLOAT", 1), CONSTANT("DT_DOUBLE", 2),
        CONSTANT("DT_INT32", 3), CONSTANT("DT_UINT8", 4), CONSTANT("DT_INT16", 5),
        CONSTANT("DT_INT8", 6), CONSTANT("DT_STRING", 7), CONSTANT("DT_COMPLEX64", 8),
        CONSTANT("DT_INT64", 9), CONSTANT("DT_BOOL", 10), CONSTANT("DT_BFLOAT16", 14),
        CONSTANT("DT_UINT16", 17), CONSTANT("DT_COMPLEX128", 18), CONSTANT("DT_HALF", 19),
        CONSTANT("DT_UINT32", 22), CONSTANT("DT_UINT64", 23), CONSTANT("DT_FLOAT8_E5M2", 24),
        CONSTANT("DT_FLOAT8_E4M3FN", 25)),
    END,
};

static const ferry_schema_row postman[] = {
    SERVICE("RPC", METHOD("Call")),
    MESSAGE("CallRequest", ONE("string", "function", 1), ONE("ArrayNest", "inputs", 2)),
    MESSAGE("CallResponse", ONE("ArrayNest", "outputs", 1), ONE("Error", "error", 2)),
    MESSAGE("Error", ONE("string", "message", 1)),
    MESSAGE("ArrayNest",
        ONE("NDArray", "array", 1), MANY("ArrayNest", "vector", 2), MAP("ArrayNest", "map", 3)),
    MESSAGE("NDArray",
        ONE("int32", "scalar_type", 1), MANY("int64", "shape", 2), ONE("bytes", "data", 3)),
    END,
};
// clang-format on

const ferry_schema ferry_grpc_schemas[] = {
    {"grpc/health/v1/health.proto", "grpc.health.v1", "proto3", health},
    {"grpc/reflection/v1/reflection.proto", "grpc.reflection.v1", "proto3", reflection},
    {"grpc/reflection/v1alpha/reflection.proto", "grpc.reflection.v1alpha", "proto3", reflection},
    {"inference.proto", "inference", "proto3", inference},
    {"postman.proto", "postman", "proto2", postman},
    {"tensorflow.proto", "tensorflow.rpc", "proto3", tensorflow},
    {0},
};

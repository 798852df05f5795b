// The parameters of a ModelInferRequest that belong to Triton's sequences and decoupled models.
#include "frontend/grpc/inference.h"

// clang-format off
enum { REQUEST_PARAMETERS = 4 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2, ENTRY_FIELDS };
enum { VALUE_NONE, VALUE_BOOL = 1, VALUE_INT64 = 2, VALUE_STRING = 3, VALUE_UINT64 = 5 };
// clang-format on

// An open sequence keeps its id.
#define MAX_ID_BYTES 1024

// The last entry under `key` wins, and so does the last member of its value. One that is not there
// has the number VALUE_NONE.
static bool find(ferry_grpc_decoder *decoder, const char *key, ferry_proto_field *out_value) {
    *out_value = (ferry_proto_field){0};
    ferry_proto_reader entries = {.rest = decoder->exchange->message};
    for (ferry_proto_span span; ferry_grpc_next(&entries, REQUEST_PARAMETERS, &span);) {
        ferry_grpc_field entry[ENTRY_FIELDS] = {0};
        if (!ferry_grpc_parse(decoder, span, "InferParameter", entry, ENTRY_FIELDS) ||
            !ferry_grpc_parse(decoder, entry[ENTRY_VALUE].bytes, "InferParameter", NULL, 0)) {
            return false;
        }
        if (ferry_proto_span_equal(entry[ENTRY_KEY].bytes, ferry_proto_span_of(key))) {
            ferry_proto_reader members = {.rest = entry[ENTRY_VALUE].bytes};
            for (ferry_proto_field member; ferry_proto_next(&members, &member);) {
                *out_value = member;
            }
        }
    }
    return true;
}

static bool read_flag(ferry_grpc_decoder *decoder, const char *key, bool *out_flag) {
    ferry_proto_field value;
    if (!find(decoder, key, &value)) {
        return false;
    }
    bool is_bool = value.number == VALUE_BOOL && value.type == FERRY_PROTO_VARINT;
    *out_flag = is_bool && value.integer != 0;
    return is_bool || value.number == VALUE_NONE ||
           ferry_grpc_refuse(decoder, "the parameter \"%s\" must be a bool_param", key);
}

static bool read_sequence_id(ferry_grpc_decoder *decoder) {
    ferry_grpc_exchange *exchange = decoder->exchange;
    ferry_proto_field id;
    if (!find(decoder, "sequence_id", &id)) {
        return false;
    }
    bool is_text = id.number == VALUE_STRING && id.type == FERRY_PROTO_BYTES;
    bool is_int =
        (id.number == VALUE_INT64 || id.number == VALUE_UINT64) && id.type == FERRY_PROTO_VARINT;
    if (id.number == VALUE_NONE || (is_int && id.integer == 0) ||
        (is_text && id.bytes.size_bytes == 0)) {
        return ferry_grpc_stop(
            decoder, FERRY_FAILED_PRECONDITION,
            "\"%s\" keeps a state for each sequence, so give a sequence_id other "
            "than 0 or \"\", and sequence_start with its first request",
            exchange->method->name);
    }
    if (!is_int && !(is_text && id.bytes.size_bytes <= MAX_ID_BYTES)) {
        return ferry_grpc_refuse(decoder,
                                 "a sequence_id must be an integer, or a string of up to %d bytes",
                                 MAX_ID_BYTES);
    }
    exchange->sequence_id =
        ferry_grpc_made(decoder, is_int ? ferry_int_create((int64_t)id.integer)
                                        : ferry_bytes_create(id.bytes.data, id.bytes.size_bytes));
    if (!exchange->sequence_id) {
        // The steps behind it would run as if it had, so this failure has to end their stream.
        ferry_value_release(exchange->memo);
        exchange->memo = NULL;
    }
    return exchange->sequence_id != NULL;
}

bool ferry_inference_read_parameters(ferry_grpc_decoder *decoder) {
    ferry_grpc_exchange *exchange = decoder->exchange;
    if (exchange->method->sequences.plan) {
        return read_sequence_id(decoder) &&
               read_flag(decoder, "sequence_start", &exchange->starts_sequence) &&
               read_flag(decoder, "sequence_end", &exchange->ends_sequence);
    }
    return !exchange->method->streams ||
           read_flag(decoder, "triton_enable_empty_final_response", &exchange->wants_end);
}

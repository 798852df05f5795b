#include "frontend/grpc/decoder.h"

// About what a node takes, with its place in a container.
#define NODE_BYTES 64

// Two bytes of an honest message can be a node. Only elements that are implied and not sent take
// more than that, and they get a fixed allowance, so that a request's cost follows its size.
#define MAX_GROWTH 64
#define ALLOWANCE_BYTES (32 * FERRY_MIB)

bool ferry_grpc_parse(ferry_grpc_decoder *decoder, ferry_proto_span message, const char *name,
                      ferry_grpc_field *fields, size_t field_count) {
    ferry_proto_reader reader = {.rest = message};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        if (field.number < field_count && field.type == FERRY_PROTO_VARINT) {
            fields[field.number].integer = field.integer;
        } else if (field.number < field_count && field.type == FERRY_PROTO_BYTES) {
            fields[field.number].bytes = field.bytes;
            fields[field.number].count++;
        }
    }
    return !reader.damage || ferry_grpc_refuse(decoder, "malformed %s: %s", name, reader.damage);
}

bool ferry_grpc_next(ferry_proto_reader *reader, uint32_t number, ferry_proto_span *out_bytes) {
    for (ferry_proto_field field; ferry_proto_next(reader, &field);) {
        if (field.number == number && field.type == FERRY_PROTO_BYTES) {
            *out_bytes = field.bytes;
            return true;
        }
    }
    *out_bytes = (ferry_proto_span){0};
    return false;
}

bool ferry_grpc_find_method(ferry_grpc_decoder *decoder, ferry_proto_span name) {
    ferry_grpc_exchange *exchange = decoder->exchange;
    ferry_lock();
    decoder->status = ferry_methods_find(
        exchange->methods, name.data ? (const char *)name.data : "",
        FERRY_MIN(name.size_bytes, FERRY_MIB), &exchange->method, decoder->error);
    if (decoder->status == FERRY_OK) {
        exchange->method->stats.holders++;
    }
    ferry_unlock();
    return decoder->status == FERRY_OK;
}

void ferry_grpc_exchange_clear(ferry_grpc_exchange *exchange) {
    ferry_value_release(exchange->args);
    ferry_value_release(exchange->memo);
    ferry_value_release(exchange->sequence_id);
    if (exchange->method) {
        exchange->method->stats.holders--;
    }
}

bool ferry_grpc_charge(ferry_grpc_decoder *decoder, size_t size_bytes) {
    ferry_grpc_exchange *exchange = decoder->exchange;
    size_t limit_bytes = ALLOWANCE_BYTES + MAX_GROWTH * exchange->message.size_bytes;
    if (size_bytes > limit_bytes - exchange->reserved_bytes) {
        return ferry_grpc_stop(decoder, FERRY_RESOURCE_EXHAUSTED,
                               "a request of %zu bytes describes more than its limit of %zu; "
                               "send the elements of its tensors",
                               exchange->message.size_bytes, limit_bytes);
    }
    decoder->status = ferry_grpc_reserve(exchange, size_bytes, decoder->error);
    return decoder->status == FERRY_OK;
}

ferry_value *ferry_grpc_made(ferry_grpc_decoder *decoder, ferry_value *value) {
    if (!value) {
        decoder->status = ferry_fail_memory(decoder->error, "a request's values");
    }
    return value;
}

// A container pays for its items, before it takes the memory for their places.
static bool admit_container(ferry_grpc_decoder *decoder, ferry_kind kind, size_t count,
                            size_t depth) {
    decoder->status = ferry_census_add(&decoder->census, kind, depth, decoder->error);
    if (decoder->status != FERRY_OK) {
        return false;
    }
    decoder->item_count += count;
    if (count > FERRY_MAX_LEAVES || decoder->item_count > FERRY_MAX_LEAVES + FERRY_MAX_CONTAINERS) {
        return ferry_grpc_refuse(decoder,
                                 "a request has more than the limit of %d leaves; pack small items "
                                 "into tensors",
                                 FERRY_MAX_LEAVES);
    }
    return ferry_grpc_charge(decoder, count * NODE_BYTES);
}

ferry_value *ferry_grpc_container(ferry_grpc_decoder *decoder, ferry_kind kind, size_t count,
                                  size_t depth) {
    return admit_container(decoder, kind, count, depth)
               ? ferry_grpc_made(decoder, ferry_container_create(kind, count))
               : NULL;
}

ferry_value *ferry_grpc_container_like(ferry_grpc_decoder *decoder, const ferry_value *model) {
    return admit_container(decoder, model->kind, model->size, 0)
               ? ferry_grpc_made(decoder, ferry_container_create_like(model))
               : NULL;
}

ferry_value *ferry_grpc_fill(ferry_value *container, size_t index, ferry_value *item) {
    if (!item) {
        ferry_value_release(container);
        return NULL;
    }
    *ferry_item_place(container, index) = item;
    return container;
}

ferry_value *ferry_grpc_text(ferry_grpc_decoder *decoder, ferry_kind kind, ferry_proto_span text) {
    if (!ferry_grpc_charge(decoder, text.size_bytes)) {
        return NULL;
    }
    if (kind != FERRY_KIND_STRING) {
        return ferry_grpc_made(decoder, ferry_bytes_create(text.data, text.size_bytes));
    }
    ferry_value *string = ferry_string_create_sized((const char *)text.data, text.size_bytes);
    if (string && !ferry_is_text(string->data, string->size)) {
        ferry_value_release(string);
        (void)ferry_grpc_refuse(decoder, "a string of %zu bytes is not UTF-8", text.size_bytes);
        return NULL;
    }
    return ferry_grpc_made(decoder, string);
}

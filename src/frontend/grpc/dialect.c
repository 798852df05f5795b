// What dialects write their replies with, and their limit on tensors.
#include "frontend/grpc/dialect.h"

// Smaller data costs less to copy twice than to keep track of.
#define MIN_LOAN_BYTES (4 * FERRY_KIB)

// Data that belongs at `offset` in a reply's fields.
typedef struct ferry_grpc_loan {
    size_t offset;
    const void *data;
    size_t size_bytes;
} loan;

void ferry_grpc_put_data(ferry_grpc_reply *reply, uint32_t number, const void *data,
                         size_t size_bytes) {
    ferry_grpc_begin(reply, number);
    ferry_proto_append_varint(&reply->fields, size_bytes);
    if (size_bytes < MIN_LOAN_BYTES) {
        ferry_proto_append(&reply->fields, data, size_bytes);
        return;
    }
    size_t count = reply->loan_count;
    bool is_full = (count & (count - 1)) == 0;
    loan *loans =
        is_full ? realloc(reply->loans, FERRY_MAX(2 * count, 1) * sizeof *loans) : reply->loans;
    if (!loans) {
        reply->fields.has_failed = true;
        return;
    }
    loans[reply->loan_count++] = (loan){reply->fields.size_bytes, data, size_bytes};
    reply->loans = loans;
    reply->lent_bytes += size_bytes;
}

size_t ferry_grpc_begin(ferry_grpc_reply *reply, uint32_t number) {
    ferry_proto_append_varint(&reply->fields, (uint64_t)number << 3 | FERRY_PROTO_BYTES);
    return reply->fields.size_bytes;
}

// The length is appended, and then moved in front of the content.
void ferry_grpc_end(ferry_grpc_reply *reply, size_t mark) {
    ferry_proto_writer *fields = &reply->fields;
    size_t written_bytes = fields->size_bytes - mark;
    size_t content_bytes = written_bytes;
    size_t first = reply->loan_count;
    while (first > 0 && reply->loans[first - 1].offset > mark) {
        content_bytes += reply->loans[--first].size_bytes;
    }
    ferry_proto_append_varint(fields, content_bytes);
    if (fields->has_failed) {
        return;
    }
    uint8_t length[10];
    size_t length_bytes = fields->size_bytes - mark - written_bytes;
    memcpy(length, fields->data + mark + written_bytes, length_bytes);
    memmove(fields->data + mark + length_bytes, fields->data + mark, written_bytes);
    memcpy(fields->data + mark, length, length_bytes);
    for (; first < reply->loan_count; first++) {
        reply->loans[first].offset += length_bytes;
    }
}

void ferry_grpc_reply_gather(const ferry_grpc_reply *reply, uint8_t *out_bytes) {
    size_t offset = 0;
    for (size_t index = 0; index < reply->loan_count; index++) {
        const loan *next = &reply->loans[index];
        out_bytes = mempcpy(out_bytes, reply->fields.data + offset, next->offset - offset);
        out_bytes = mempcpy(out_bytes, next->data, next->size_bytes);
        offset = next->offset;
    }
    if (offset < reply->fields.size_bytes) {
        memcpy(out_bytes, reply->fields.data + offset, reply->fields.size_bytes - offset);
    }
}

void ferry_grpc_reply_clear(ferry_grpc_reply *reply) {
    free(reply->fields.data);
    free(reply->loans);
    *reply = (ferry_grpc_reply){0};
}

ferry_status ferry_grpc_reserve(ferry_grpc_exchange *exchange, uint64_t size_bytes,
                                ferry_error *error) {
    if (size_bytes > exchange->max_message_bytes - exchange->reserved_bytes) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "with a tensor of %" PRIu64 " bytes the request is over the server's "
                          "limit of %" PRIu64 "; raise %s",
                          size_bytes, exchange->max_message_bytes,
                          ferry_option("max_message_bytes"));
    }
    exchange->reserved_bytes += size_bytes;
    if (exchange->max_inline_bytes > 0 && exchange->reserved_bytes > exchange->max_inline_bytes) {
        return ferry_fail(error, FERRY_ABORTED, "the request is too large to decode here");
    }
    return FERRY_OK;
}

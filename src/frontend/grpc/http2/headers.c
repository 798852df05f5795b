#include "frontend/grpc/http2/headers.h"

#include <openssl/crypto.h>

enum {
    HEADER_OVERHEAD_BYTES = 32,
    MAX_TIMEOUT_DIGITS = 8,
    MAX_QUOTED_BYTES = 200
};

#define SPAN(literal) ((ferry_proto_span){(const uint8_t *)(literal), sizeof(literal) - 1})
#define QUOTED(span) (int)FERRY_MIN((span).size_bytes, MAX_QUOTED_BYTES), (const char *)(span).data

static bool is_blank(uint8_t byte) {
    return byte == ' ' || byte == '\t';
}

static ferry_proto_span trim(ferry_proto_span text) {
    for (; text.size_bytes > 0 && is_blank(text.data[0]); text.size_bytes--) {
        text.data++;
    }
    while (text.size_bytes > 0 && is_blank(text.data[text.size_bytes - 1])) {
        text.size_bytes--;
    }
    return text;
}

// Drops `word`, in any letter case, from the start of `*text`. Returns whether it was there.
static bool skip(ferry_proto_span *text, ferry_proto_span word) {
    if (text->size_bytes < word.size_bytes ||
        strncasecmp((const char *)text->data, (const char *)word.data, word.size_bytes) != 0) {
        return false;
    }
    *text = (ferry_proto_span){text->data + word.size_bytes, text->size_bytes - word.size_bytes};
    return true;
}

static bool is_grpc(ferry_proto_span type) {
    if (!skip(&type, SPAN("application/grpc"))) {
        return false;
    }
    skip(&type, SPAN("+proto"));
    type = trim(type);
    return type.size_bytes == 0 || type.data[0] == ';';
}

// The comparison takes a time that depends on the length of what was given alone.
static bool bears(ferry_proto_span value, const char *token) {
    if (!skip(&value, SPAN("bearer "))) {
        return false;
    }
    value = trim(value);
    bool has_length = value.size_bytes == strlen(token);
    const void *expected = has_length ? (const void *)token : value.data;
    return (CRYPTO_memcmp(value.data, expected, value.size_bytes) == 0) & has_length;
}

static bool parse_timeout(ferry_proto_span text, int64_t *out_timeout_ns) {
    static const char units[] = {'H', 'M', 'S', 'm', 'u', 'n'};
    static const int64_t unit_ns[] = {3600 * FERRY_SECOND, 60 * FERRY_SECOND, FERRY_SECOND,
                                      FERRY_MILLISECOND,   FERRY_MICROSECOND, 1};
    if (text.size_bytes < 2 || text.size_bytes > MAX_TIMEOUT_DIGITS + 1) {
        return false;
    }
    int64_t count = 0;
    for (size_t index = 0; index < text.size_bytes - 1; index++) {
        if (text.data[index] < '0' || text.data[index] > '9') {
            return false;
        }
        count = 10 * count + (text.data[index] - '0');
    }
    const char *unit = memchr(units, text.data[text.size_bytes - 1], sizeof units);
    if (unit && __builtin_mul_overflow(count, unit_ns[unit - units], out_timeout_ns)) {
        *out_timeout_ns = FERRY_FOREVER;
    }
    return unit != NULL;
}

void ferry_grpc_head_begin(ferry_grpc_head *head) {
    memset(head, 0, offsetof(ferry_grpc_head, flaw.message));
    head->timeout_ns = FERRY_FOREVER;
}

void ferry_grpc_head_add(ferry_grpc_head *head, ferry_proto_span name, ferry_proto_span value,
                         const char *token) {
    head->size_bytes += name.size_bytes + value.size_bytes + HEADER_OVERHEAD_BYTES;
    if (head->size_bytes > FERRY_GRPC_MAX_HEADER_BYTES) {
        return;
    }
    value = trim(value);
    if (ferry_proto_span_equal(name, SPAN(":method"))) {
        head->is_post = ferry_proto_span_equal(value, SPAN("POST"));
    } else if (ferry_proto_span_equal(name, SPAN(":path"))) {
        head->route = ferry_grpc_route_find(value);
        if (!head->route) {
            ferry_fail(&head->flaw, FERRY_UNIMPLEMENTED, "the server has no gRPC method \"%.*s\"",
                       QUOTED(value));
        }
    } else if (ferry_proto_span_equal(name, SPAN("content-type"))) {
        head->is_grpc = is_grpc(value);
    } else if (token && ferry_proto_span_equal(name, SPAN("authorization"))) {
        *(bears(value, token) ? &head->has_right_token : &head->has_wrong_token) = true;
    } else if (ferry_proto_span_equal(name, SPAN("grpc-timeout"))) {
        if (!parse_timeout(value, &head->timeout_ns)) {
            ferry_fail(&head->flaw, FERRY_INTERNAL,
                       "malformed grpc-timeout \"%.*s\": it takes up to 8 digits and one of "
                       "H, M, S, m, u and n",
                       QUOTED(value));
        }
    } else if (ferry_proto_span_equal(name, SPAN("grpc-encoding"))) {
        ferry_proto_span rest = value;
        if (!skip(&rest, SPAN("identity")) || rest.size_bytes > 0) {
            ferry_fail(&head->flaw, FERRY_UNIMPLEMENTED,
                       "the server does not read \"%.*s\"; turn the client's compression off",
                       QUOTED(value));
        }
    }
}

ferry_status ferry_grpc_head_check(const ferry_grpc_head *head, const char *token,
                                   const char **out_http_status, ferry_error *error) {
    *out_http_status = "200";
    if (head->size_bytes > FERRY_GRPC_MAX_HEADER_BYTES) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "%zu bytes of headers are over the server's limit of %zu",
                          head->size_bytes, FERRY_GRPC_MAX_HEADER_BYTES);
    }
    if (!head->is_grpc) {
        *out_http_status = "415";
        return ferry_fail(error, FERRY_INTERNAL, "the content-type must be application/grpc");
    }
    if (!head->is_post) {
        *out_http_status = "405";
        return ferry_fail(error, FERRY_INTERNAL, "a gRPC request must be a POST");
    }
    bool is_public = head->route && head->route->is_public;
    if (token && (head->has_wrong_token || !(head->has_right_token || is_public))) {
        return ferry_fail(error, FERRY_UNAUTHENTICATED, "%s; " FERRY_GRPC_TOKEN_ADVICE,
                          head->has_wrong_token ? "the token is wrong"
                                                : "the server needs a token");
    }
    if (head->flaw.code != FERRY_OK) {
        return ferry_fail_with(error, &head->flaw);
    }
    return head->route ? FERRY_OK : ferry_fail(error, FERRY_UNIMPLEMENTED, "a request has no path");
}

size_t ferry_grpc_escape(const ferry_error *cause, char out_text[FERRY_GRPC_MESSAGE_CAPACITY]) {
    static const char digits[] = "0123456789ABCDEF";
    size_t count = strnlen(cause->message, sizeof cause->message);
    size_t size = 0;
    for (size_t index = 0; index < count; index++) {
        uint8_t byte = (uint8_t)cause->message[index];
        // A header's value must not begin or end with a space.
        bool is_inner_space = byte == ' ' && index > 0 && index < count - 1;
        if (is_inner_space || (byte > ' ' && byte <= '~' && byte != '%')) {
            out_text[size++] = (char)byte;
        } else {
            out_text[size++] = '%';
            out_text[size++] = digits[byte >> 4];
            out_text[size++] = digits[byte & 15];
        }
    }
    return size;
}

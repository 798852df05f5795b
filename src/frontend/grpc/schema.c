// From a schema's table to protobuf's descriptors.
#include "frontend/grpc/schema.h"

#include "frontend/grpc/dialect.h"

#include <ctype.h>
#include <stdio.h>

#define MAX_NAME_BYTES 256

// The fields of descriptor.proto. Every descriptor begins with its name.
// clang-format off
enum { NAME = 1 };
enum { FILE_PACKAGE = 2, FILE_MESSAGES = 4, FILE_ENUMS = 5, FILE_SERVICES = 6, FILE_SYNTAX = 12 };
enum { MESSAGE_FIELDS = 2, MESSAGE_MESSAGES = 3, MESSAGE_ENUMS = 4, MESSAGE_OPTIONS = 7,
       MESSAGE_ONEOFS = 8, OPTIONS_IS_MAP_ENTRY = 7 };
enum { FIELD_NUMBER = 3, FIELD_LABEL = 4, FIELD_TYPE = 5, FIELD_TYPE_NAME = 6, FIELD_ONEOF = 9,
       FIELD_JSON_NAME = 10 };
enum { LABEL_OPTIONAL = 1, LABEL_REPEATED = 3, TYPE_MESSAGE = 11, TYPE_ENUM = 14 };
enum { ENUM_CONSTANTS = 2, CONSTANT_NUMBER = 2 };
enum { SERVICE_METHODS = 2, METHOD_REQUEST = 2, METHOD_RESPONSE = 3, METHOD_TAKES_STREAM = 5,
       METHOD_GIVES_STREAM = 6 };

// By their codes.
static const char *const scalars[] = {
    [1] = "double", [2] = "float", [3] = "int64", [4] = "uint64", [5] = "int32", [8] = "bool",
    [9] = "string", [12] = "bytes", [13] = "uint32"};
// clang-format on

typedef const ferry_schema_row row;

static bool has_members(row *self) {
    return self->kind != FERRY_SCHEMA_END && self->kind <= FERRY_SCHEMA_ONEOF;
}

static row *next_sibling(row *self) {
    size_t depth = 0;
    do {
        depth += (size_t)has_members(self) - (self->kind == FERRY_SCHEMA_END);
        self++;
    } while (depth > 0);
    return self;
}

#define EACH(member, first)                                                                        \
    for (row * (member) = (first); (member)->kind != FERRY_SCHEMA_END;                             \
         (member) = next_sibling(member))

// Drops `name` from the start of `*path`, if that is all of it or a dot follows.
static bool enter(ferry_proto_span *path, const char *name) {
    size_t size_bytes = strlen(name);
    bool has_more = path->size_bytes > size_bytes + 1 && path->data[size_bytes] == '.';
    if ((path->size_bytes != size_bytes && !has_more) ||
        memcmp(path->data, name, size_bytes) != 0) {
        return false;
    }
    size_bytes += has_more;
    *path = (ferry_proto_span){path->data + size_bytes, path->size_bytes - size_bytes};
    return true;
}

// A oneof's fields are named as its message's.
static row *find_among(row *first, ferry_proto_span path) {
    EACH(member, first) {
        if (enter(&path, member->name)) {
            return path.size_bytes == 0  ? member
                   : has_members(member) ? find_among(member + 1, path)
                                         : NULL;
        }
        row *field = member->kind == FERRY_SCHEMA_ONEOF ? find_among(member + 1, path) : NULL;
        if (field) {
            return field;
        }
    }
    return NULL;
}

const ferry_schema_row *ferry_schema_find(const ferry_schema *schema, ferry_proto_span symbol) {
    return enter(&symbol, schema->package) ? find_among(schema->rows, symbol) : NULL;
}

typedef struct name {
    char text[MAX_NAME_BYTES];
} name;

static name join(const char *first, const char *separator, const char *second) {
    name joined;
    snprintf(joined.text, sizeof joined.text, "%.150s%s%.100s", first, separator, second);
    return joined;
}

static name camel_case(const char *words, bool starts_upper) {
    name joined = {0};
    bool is_upper = starts_upper;
    for (char *end = joined.text; *words; is_upper = *words++ == '_') {
        if (*words != '_') {
            *end++ = (char)(is_upper ? toupper((unsigned char)*words) : *words);
        }
    }
    return joined;
}

typedef struct writing {
    const ferry_schema *schema;
    ferry_proto_writer *out;
} writing;

static size_t begin(writing to, uint32_t number, const char *text) {
    size_t mark = ferry_proto_begin(to.out, number);
    ferry_proto_put_string(to.out, NAME, text);
    return mark;
}

static void put_path(writing to, uint32_t number, const char *path) {
    ferry_proto_put_string(to.out, number,
                           join(join("", ".", to.schema->package).text, ".", path).text);
}

static void put_type(writing to, const char *type) {
    for (size_t code = 0; code < FERRY_LENGTH(scalars); code++) {
        if (scalars[code] && strcmp(scalars[code], type) == 0) {
            ferry_proto_put_varint(to.out, FIELD_TYPE, code);
            return;
        }
    }
    row *definition = find_among(to.schema->rows, ferry_proto_span_of(type));
    bool is_enum = definition && definition->kind == FERRY_SCHEMA_ENUM;
    ferry_proto_put_varint(to.out, FIELD_TYPE, is_enum ? TYPE_ENUM : TYPE_MESSAGE);
    put_path(to, FIELD_TYPE_NAME, type);
}

static void put_field(writing to, row *field, bool is_in_oneof) {
    size_t mark = begin(to, MESSAGE_FIELDS, field->name);
    ferry_proto_put_varint(to.out, FIELD_NUMBER, field->number);
    ferry_proto_put_varint(to.out, FIELD_LABEL,
                           field->kind == FERRY_SCHEMA_FIELD ? LABEL_OPTIONAL : LABEL_REPEATED);
    put_type(to, field->type);
    if (is_in_oneof) {
        ferry_proto_put_varint(to.out, FIELD_ONEOF, 0);
    }
    ferry_proto_put_string(to.out, FIELD_JSON_NAME, camel_case(field->name, false).text);
    ferry_proto_end(to.out, mark);
}

// A map is a repeated message with a key and a value, which is named after it.
static void put_map(writing to, row *map, const char *scope) {
    name entry = join(camel_case(map->name, true).text, "", "Entry");
    size_t mark = begin(to, MESSAGE_MESSAGES, entry.text);
    put_field(to, &(row){FERRY_SCHEMA_FIELD, 1, "key", .type = "string"}, false);
    put_field(to, &(row){FERRY_SCHEMA_FIELD, 2, "value", .type = map->type}, false);
    size_t options_mark = ferry_proto_begin(to.out, MESSAGE_OPTIONS);
    ferry_proto_put_varint(to.out, OPTIONS_IS_MAP_ENTRY, true);
    ferry_proto_end(to.out, options_mark);
    ferry_proto_end(to.out, mark);
    name path = join(scope, ".", entry.text);
    put_field(to, &(row){FERRY_SCHEMA_REPEATED, map->number, map->name, .type = path.text}, false);
}

static void put_enum(writing to, uint32_t number, row *self) {
    size_t mark = begin(to, number, self->name);
    EACH(constant, self + 1) {
        size_t constant_mark = begin(to, ENUM_CONSTANTS, constant->name);
        ferry_proto_put_varint(to.out, CONSTANT_NUMBER, constant->number);
        ferry_proto_end(to.out, constant_mark);
    }
    ferry_proto_end(to.out, mark);
}

static void put_message(writing to, uint32_t number, row *self, const char *path) {
    size_t mark = begin(to, number, self->name);
    EACH(member, self + 1) {
        if (member->kind == FERRY_SCHEMA_MESSAGE) {
            put_message(to, MESSAGE_MESSAGES, member, join(path, ".", member->name).text);
        } else if (member->kind == FERRY_SCHEMA_ENUM) {
            put_enum(to, MESSAGE_ENUMS, member);
        } else if (member->kind == FERRY_SCHEMA_MAP) {
            put_map(to, member, path);
        } else if (member->kind == FERRY_SCHEMA_ONEOF) {
            ferry_proto_end(to.out, begin(to, MESSAGE_ONEOFS, member->name));
            EACH(field, member + 1) {
                put_field(to, field, true);
            }
        } else {
            put_field(to, member, false);
        }
    }
    ferry_proto_end(to.out, mark);
}

static void put_service(writing to, row *self) {
    name service = join(join("", "/", to.schema->package).text, ".", self->name);
    size_t mark = begin(to, FILE_SERVICES, self->name);
    EACH(method, self + 1) {
        name path = join(service.text, "/", method->name);
        const ferry_grpc_route *route = ferry_grpc_route_find(ferry_proto_span_of(path.text));
        ferry_grpc_form form = route ? route->form : FERRY_GRPC_UNARY;
        size_t method_mark = begin(to, SERVICE_METHODS, method->name);
        put_path(to, METHOD_REQUEST, method->type);
        put_path(to, METHOD_RESPONSE, method->response);
        ferry_proto_put_varint(to.out, METHOD_TAKES_STREAM, form == FERRY_GRPC_STREAM);
        ferry_proto_put_varint(to.out, METHOD_GIVES_STREAM, form != FERRY_GRPC_UNARY);
        ferry_proto_end(to.out, method_mark);
    }
    ferry_proto_end(to.out, mark);
}

void ferry_schema_describe(const ferry_schema *schema, ferry_proto_writer *out) {
    writing to = {schema, out};
    ferry_proto_put_string(out, NAME, schema->file);
    ferry_proto_put_string(out, FILE_PACKAGE, schema->package);
    EACH(definition, schema->rows) {
        if (definition->kind == FERRY_SCHEMA_SERVICE) {
            put_service(to, definition);
        } else if (definition->kind == FERRY_SCHEMA_ENUM) {
            put_enum(to, FILE_ENUMS, definition);
        } else {
            put_message(to, FILE_MESSAGES, definition, definition->name);
        }
    }
    ferry_proto_put_string(out, FILE_SYNTAX, schema->syntax);
}

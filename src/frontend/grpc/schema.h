// The messages of the services that the frontend speaks, for clients that ask by reflection. Only
// the fields that the server reads or writes are there.
#ifndef FERRY_FRONTEND_GRPC_SCHEMA_H
#define FERRY_FRONTEND_GRPC_SCHEMA_H

#include "proto/wire.h"

// A table has its definitions in a row. The first four kinds have members, and then an end.
typedef enum ferry_schema_kind {
    FERRY_SCHEMA_END,
    FERRY_SCHEMA_SERVICE,
    FERRY_SCHEMA_MESSAGE,
    FERRY_SCHEMA_ENUM,
    FERRY_SCHEMA_ONEOF, // At most one for a message.
    FERRY_SCHEMA_METHOD,
    FERRY_SCHEMA_CONSTANT,
    FERRY_SCHEMA_FIELD,
    FERRY_SCHEMA_REPEATED,
    FERRY_SCHEMA_MAP, // From strings.
} ferry_schema_kind;

typedef struct ferry_schema_row {
    ferry_schema_kind kind;
    uint32_t number;
    const char *name;
    // A field's type or a method's request: a scalar such as "int64", or a path in the package.
    const char *type;
    const char *response;
} ferry_schema_row;

// One .proto file, which imports none.
typedef struct ferry_schema {
    const char *file; // NULL ends the list.
    const char *package;
    const char *syntax;
    const ferry_schema_row *rows; // The service comes first.
} ferry_schema;

extern const ferry_schema ferry_grpc_schemas[];

// The definition with this full name, such as "grpc.health.v1.Health.Check", or NULL.
const ferry_schema_row *ferry_schema_find(const ferry_schema *schema, ferry_proto_span symbol);

// Writes the fields of its FileDescriptorProto.
void ferry_schema_describe(const ferry_schema *schema, ferry_proto_writer *out);

#endif

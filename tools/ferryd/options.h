// ferryd's command line.
#ifndef FERRYD_OPTIONS_H
#define FERRYD_OPTIONS_H

#include "parse.h"

#include <limits.h>

typedef struct model_target {
    char *name;
    const char *path;
} model_target;

// Its strings point into the arguments or into itself.
typedef struct options {
    const char *address;
    int64_t grace_ns;
    bool hosts_executor;
    bool refuses_grpc;
    uint64_t cache_bytes;
    ferry_server_options server;
    ferry_tls_options tls;
    ferry_method_options method;
    ferry_onnxruntime_options engine;
    model_target *models;
    size_t model_count;
    char token[MAX_TOKEN_BYTES + 1];
    char advertise[PATH_MAX];
} options;

// Exits after --help, --version or a mistake.
void options_parse(options *self, int argc, char **argv);
void options_clear(options *self);

#endif

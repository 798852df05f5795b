// ferryd's command line.
#ifndef FERRYD_OPTIONS_H
#define FERRYD_OPTIONS_H

#include "model.h"
#include "parse.h"

#include <limits.h>

// Its strings point into the arguments or into itself.
typedef struct options {
    const char *address;
    int64_t grace_ns;
    bool hosts_executor;
    bool refuses_grpc;
    uint64_t cache_bytes;
    ferry_server_options server;
    ferry_tls_options tls;
    ferry_onnxruntime_options engine;
    model defaults;
    model *models;
    char token[MAX_TOKEN_BYTES + 1];
    char advertise[PATH_MAX];
} options;

// Exits after --help, --version or a mistake.
void options_parse(options *self, int argc, char **argv);

#endif

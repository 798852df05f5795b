#include "options.h"

#include "say.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

// A format, for the defaults.
static const char help[] =
    "usage: ferryd [options] [[NAME=]MODEL.onnx ...]\n"
    "\n"
    "Serve ONNX models and host an executor, with no Python in the process.\n"
    "A model is a method, named after its file unless NAME is given.\n"
    "\n"
    "options:\n"
    "  -a, --address ADDRESS  host:port or unix:/path (default: a free port on 127.0.0.1)\n"
    "  --advertise FILE       write the address there, for clients of file:///FILE\n"
    "  --no-grpc              refuse gRPC clients\n"
    "  --grace SECONDS        how long accepted calls get at the end (default: %g)\n"
    "  --max-message-bytes SIZE\n"
    "                         the largest call (default: %gGiB)\n"
    "  -h, --help             show this help\n"
    "  -V, --version          show the version and the build's features\n"
    "\n"
    "models:\n"
    "  -b, --batch-size N     run up to N calls as one batch, on the graph's first axis\n"
    "  --collate HOW          stack: a call is one row (default); concat: it brings rows\n"
    "  --max-wait SECONDS     how long a batch may fill; inf waits until it is full (default: 0)\n"
    "  --threads N            how many batches of a model run at once (default: 1)\n"
    "  --max-pending N        how many calls of a model may wait (default: %d)\n"
    "  --no-retry-alone       fail all calls of a batch that fails, not just the bad ones\n"
    "  --no-check-rows        batch a model even if its rows are not independent\n"
    "\n"
    "executor:\n"
    "  --executor             let clients open sessions and run graphs of their own;\n"
    "                         only for clients that you trust\n"
    "  --cache-bytes SIZE     room for results, so that equal calls run once (default: 0)\n"
    "\n"
    "engine:\n"
    "  --provider NAME        cpu (default), cuda or cuda:N\n"
    "  --op-threads N         how many threads one op may use (default: one for each core)\n"
    "  --max-bytes SIZE       the limit for runs, and again for the executor's values,\n"
    "                         such as 8GiB (default: half of RAM)\n"
    "  --onnxruntime FILE     its library (default: $FERRY_ONNXRUNTIME, or the one that pip\n"
    "                         installed beside ferryd, or the loader's)\n"
    "\n"
    "security:\n"
    "  --token-file FILE      a file with the shared secret (default: $FERRY_TOKEN)\n"
    "  --token TOKEN          the secret itself, which other users can see in `ps`\n"
    "  --tls-cert PEM         serve TLS with this certificate\n"
    "  --tls-key PEM          its key, if that is in another file\n"
    "  --tls-ca PEM           demand client certificates from this CA\n"
    "  --insecure             listen beyond loopback, and let anybody in\n"
    "\n"
    "It prints its address on standard output once it listens. On SIGTERM or Ctrl-C\n"
    "it finishes the calls that it has accepted; a second signal ends it at once.\n"
    "The exit status is 0 for success, 1 for a failure, 2 for a wrong command line\n"
    "and 130 after Ctrl-C.\n"
    "\n"
    "examples:\n"
    "  ferryd classify=resnet.onnx --batch-size 32\n"
    "  ferryd model.onnx --address 0.0.0.0:7000 --token-file secret --provider cuda\n"
    "  ferryd --executor --advertise /shared/worker0\n";

// Enumerator, name, and whether it takes a value. Those with a short form come apart.
#define LONG_FLAGS(X)                                                                              \
    X(ADVERTISE, "advertise", required_argument)                                                   \
    X(CACHE_BYTES, "cache-bytes", required_argument)                                               \
    X(COLLATE, "collate", required_argument)                                                       \
    X(EXECUTOR, "executor", no_argument)                                                           \
    X(GRACE, "grace", required_argument)                                                           \
    X(INSECURE, "insecure", no_argument)                                                           \
    X(MAX_BYTES, "max-bytes", required_argument)                                                   \
    X(MAX_MESSAGE_BYTES, "max-message-bytes", required_argument)                                   \
    X(MAX_PENDING, "max-pending", required_argument)                                               \
    X(MAX_WAIT, "max-wait", required_argument)                                                     \
    X(NO_CHECK_ROWS, "no-check-rows", no_argument)                                                 \
    X(NO_GRPC, "no-grpc", no_argument)                                                             \
    X(NO_RETRY_ALONE, "no-retry-alone", no_argument)                                               \
    X(ONNXRUNTIME, "onnxruntime", required_argument)                                               \
    X(OP_THREADS, "op-threads", required_argument)                                                 \
    X(PROVIDER, "provider", required_argument)                                                     \
    X(THREADS, "threads", required_argument)                                                       \
    X(TLS_CA, "tls-ca", required_argument)                                                         \
    X(TLS_CERT, "tls-cert", required_argument)                                                     \
    X(TLS_KEY, "tls-key", required_argument)                                                       \
    X(TOKEN, "token", required_argument)                                                           \
    X(TOKEN_FILE, "token-file", required_argument)

enum {
    LAST_LETTER = UCHAR_MAX,
#define FLAG_ENUMERATOR(id, name, argument) FLAG_##id,
    LONG_FLAGS(FLAG_ENUMERATOR)
#undef FLAG_ENUMERATOR
};

#define FLAG_ROW(id, name, argument) {name, argument, NULL, FLAG_##id},
static const struct option flags[] = {{"address", required_argument, NULL, 'a'},
                                      {"batch-size", required_argument, NULL, 'b'},
                                      {"help", no_argument, NULL, 'h'},
                                      {"version", no_argument, NULL, 'V'},
                                      LONG_FLAGS(FLAG_ROW){0}};
#undef FLAG_ROW

// For the library's messages.
static const char *const option_names[][2] = {
    {"a Tls with ca=", "--tls-ca"},
    {"advertise", "--advertise"},
    {"advertise=", "--advertise"},
    {"batch_size", "--batch-size"},
    {"insecure=True", "--insecure"},
    {"max_bytes", "--max-bytes"},
    {"max_message_bytes", "--max-message-bytes"},
    {"max_pending", "--max-pending"},
    {"tls=", "--tls-cert"},
    {"token=", "--token-file"},
    {"token= or FERRY_TOKEN", "--token-file or FERRY_TOKEN"},
    {0},
};

static const char *name_of(int flag) {
    const struct option *row = flags;
    while (row->name && row->val != flag) {
        row++;
    }
    return row->name;
}

static const char *make_advertise(options *self, char *text) {
    char folder[PATH_MAX] = "";
    if (strncasecmp(trim(text), "file:", 5) == 0) {
        return text;
    }
    if (*text != '/' && !getcwd(folder, sizeof folder)) {
        QUIT(EXIT_FAILURE, "cannot find the working directory: %s", strerror(errno));
    }
    char path[sizeof self->advertise / 3]; // Leaves room for an escape in each place.
    if (snprintf(path, sizeof path, "file://%s%s%s", folder, *folder ? "/" : "", text) >=
        (int)sizeof path) {
        QUIT(EXIT_FAILURE, "the path for --advertise is too long");
    }
    char *end = self->advertise;
    for (const char *letter = path; *letter; letter++) {
        *end++ = *letter;
        end = stpcpy(end, *letter == '%' ? "25" : "");
    }
    return self->advertise;
}

static _Noreturn void finish_printing(void) {
    if (fflush(stdout) != 0) {
        QUIT(EXIT_FAILURE, "cannot write: %s", strerror(errno));
    }
    exit(EXIT_SUCCESS);
}

static _Noreturn void print_version(void) {
    ferry_value *features = ferry_features();
    printf("ferryd %s\n", ferry_version());
    for (size_t index = 0; index < ferry_value_count(features); index++) {
        printf("%s: %s\n", ferry_string_get(ferry_map_key(features, index), NULL),
               ferry_string_get(ferry_value_item(features, index), NULL));
    }
    ferry_value_release(features);
    finish_printing();
}

// Returns false for a flag that takes no value.
static bool apply_value(options *self, int flag, char *text) {
    const char *name = name_of(flag);
    switch (flag) {
    case 'a':
        self->address = text;
        break;
    case 'b':
        self->method.batch_size = parse_count(name, text);
        break;
    case FLAG_ADVERTISE:
        self->server.advertise = make_advertise(self, text);
        break;
    case FLAG_CACHE_BYTES:
        self->cache_bytes = parse_size(name, text, 0);
        break;
    case FLAG_COLLATE:
        self->method.collate = parse_collate(text);
        break;
    case FLAG_GRACE:
        self->grace_ns = parse_seconds(name, text);
        break;
    case FLAG_MAX_BYTES:
        self->engine.max_bytes = parse_size(name, text, 1);
        break;
    case FLAG_MAX_MESSAGE_BYTES:
        self->server.max_message_bytes = parse_size(name, text, 1);
        break;
    case FLAG_MAX_PENDING:
        self->method.max_pending = parse_count(name, text);
        break;
    case FLAG_MAX_WAIT:
        self->method.max_wait_ns = parse_seconds(name, text);
        break;
    case FLAG_ONNXRUNTIME:
        self->engine.library_path = text;
        break;
    case FLAG_OP_THREADS:
        self->engine.num_threads = parse_count(name, text);
        break;
    case FLAG_PROVIDER:
        self->engine.provider = text;
        break;
    case FLAG_THREADS:
        self->method.num_threads = parse_count(name, text);
        break;
    case FLAG_TLS_CA:
        self->tls.ca_file = text;
        break;
    case FLAG_TLS_CERT:
        self->tls.cert_file = text;
        self->server.tls = &self->tls;
        break;
    case FLAG_TLS_KEY:
        self->tls.key_file = text;
        break;
    case FLAG_TOKEN:
        self->server.token = text;
        break;
    default:
        return false;
    }
    return true;
}

// An equals sign in a folder's name, as in runs/lr=0.1/model.onnx, does not end a NAME.
static model_target parse_target(char *text) {
    char *equals = text + strcspn(text, "=/");
    if (*equals == '=' && access(text, F_OK) != 0) {
        *equals = 0;
        return (model_target){strdup(trim(text)), trim(equals + 1)};
    }
    const char *file = basename(text);
    const char *dot = strrchr(file, '.');
    return (model_target){strndup(file, dot ? (size_t)(dot - file) : strlen(file)), text};
}

static void add_models(options *self, size_t count, char **texts) {
    self->models = calloc(count + 1, sizeof *self->models);
    for (size_t index = 0; index < count; index++) {
        model_target target = parse_target(texts[index]);
        if (!self->models || !target.name) {
            QUIT(EXIT_FAILURE, "no memory for the list of models");
        }
        self->models[self->model_count++] = target;
        if (!*target.name) {
            MISUSE("write %s as NAME=MODEL.onnx", target.path);
        }
        for (size_t other = 0; other < index; other++) {
            if (strcmp(self->models[other].name, target.name) == 0) {
                MISUSE("two models are named %s; rename one with NAME=MODEL.onnx", target.name);
            }
        }
    }
}

static void check_combinations(const options *self) {
    if (self->model_count == 0 && !self->hosts_executor) {
        MISUSE("give a model to serve, or --executor");
    }
    if (self->method.batch_size == 0 &&
        (self->method.max_wait_ns > 0 || self->method.collate != FERRY_COLLATE_STACK)) {
        MISUSE("--collate and --max-wait need --batch-size");
    }
    if (!self->tls.cert_file && (self->tls.key_file || self->tls.ca_file)) {
        MISUSE("--tls-%s needs --tls-cert", self->tls.key_file ? "key" : "ca");
    }
    if (self->cache_bytes > 0 && !self->hosts_executor) {
        MISUSE("--cache-bytes needs --executor");
    }
}

static _Noreturn void refuse_flag(int flag, const char *argument) {
    if (flag == ':') {
        MISUSE("--%s needs a value", name_of(optopt));
    }
    if (name_of(optopt)) {
        MISUSE("--%s takes no value", name_of(optopt));
    }
    if (optopt != 0) {
        MISUSE("there is no flag -%c", optopt);
    }
    // What follows an equals sign may be a secret.
    MISUSE("the flag %.*s is unknown or ambiguous", (int)strcspn(argument, "="), argument);
}

void options_parse(options *self, int argc, char **argv) {
    *self = (options){.address = "127.0.0.1:0", .grace_ns = FERRY_DEFAULT_GRACE_NS};
    ferry_option_set_names(option_names);
    const char *token_file = NULL;
    for (int flag = 0; (flag = getopt_long(argc, argv, ":a:b:hV", flags, NULL)) != -1;) {
        if (flag == 'h') {
            printf(help, (double)FERRY_DEFAULT_GRACE_NS / FERRY_SECOND,
                   (double)FERRY_DEFAULT_MAX_MESSAGE_BYTES / (1 << 30), FERRY_DEFAULT_MAX_PENDING);
            finish_printing();
        } else if (flag == 'V') {
            print_version();
        } else if (flag == FLAG_EXECUTOR) {
            self->hosts_executor = true;
        } else if (flag == FLAG_NO_GRPC) {
            self->refuses_grpc = true;
        } else if (flag == FLAG_NO_CHECK_ROWS) {
            self->method.check_rows = FERRY_TOGGLE_OFF;
        } else if (flag == FLAG_NO_RETRY_ALONE) {
            self->method.retry_alone = FERRY_TOGGLE_OFF;
        } else if (flag == FLAG_INSECURE) {
            self->server.insecure = true;
        } else if (flag == FLAG_TOKEN_FILE) {
            token_file = optarg;
        } else if (!apply_value(self, flag, optarg)) {
            refuse_flag(flag, argv[optind - 1]);
        }
    }
    add_models(self, (size_t)(argc - optind), argv + optind);
    check_combinations(self);
    if (token_file && self->server.token) {
        MISUSE("give --token or --token-file, not both");
    }
    if (token_file) {
        self->server.token = read_token(token_file, self->token);
    }
}

void options_clear(options *self) {
    for (size_t index = 0; index < self->model_count; index++) {
        free(self->models[index].name);
    }
    free(self->models);
}

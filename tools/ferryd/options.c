#include "options.h"

#include "config.h"
#include "say.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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
    "  --config FILE.json     each model's own options, for which these flags are the defaults\n"
    "  --outputs NAME,...     the outputs to compute and return (default: all)\n"
    "  -b, --batch-size N     run up to N calls as one batch, on the graph's first axis\n"
    "  --collate HOW          stack: a call is one row (default); concat: it brings rows\n"
    "  --max-wait SECONDS     how long a batch may fill; inf waits until it is full (default: 0)\n"
    "  --pad FILL             batch inputs of any length, filled with this: 0, or ids=1,mask=0\n"
    "  --buckets N,...        lengths that padded axes are rounded up to\n"
    "  --max-batch-elements N the budget for a batch's largest padded input\n"
    "  --in-axes NAME=AXIS,...\n"
    "                         the batch axis of inputs, if not the first: h=1,scales=none\n"
    "  --out-axes AXES        the same for the outputs\n"
    "  --allowed-batch-sizes N,...\n"
    "                         repeat rows up to the next of these sizes\n"
    "  --threads N            how many batches of a model run at once (default: 1)\n"
    "  --max-pending N        how many calls of a model may wait (default: %d)\n"
    "  --handler-timeout SECONDS\n"
    "                         fail a batch that runs longer, and be not ready until it ends\n"
    "  --state IN=OUT,...     serve sequences, in which these outputs are fed back to these "
    "inputs\n"
    "  --max-sequences N      how many of a model may be open (default: %d)\n"
    "  --idempotent           let a client that loses this replica send its calls to another\n"
    "  --no-retry-alone       fail all calls of a batch that fails, not just the bad ones\n"
    "  --no-check-rows        batch a model even if its rows are not independent\n"
    "  --no-warm-up           do not run a model once on zeros before it gets calls\n"
    "\n"
    "executor:\n"
    "  --executor             let clients open sessions and run graphs of their own;\n"
    "                         only for clients that you trust\n"
    "  --cache-bytes SIZE     room for results, so that equal calls run once (default: 0)\n"
    "\n"
    "engine:\n"
    "  --provider NAME        cpu (default), cuda or cuda:N\n"
    "  --op-threads N         how many threads one op may use (default: one for each core)\n"
    "  --no-spin              let those threads sleep between ops, as they do with --executor\n"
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
    "SIGHUP loads the models' files again, and no call fails.\n"
    "The exit status is 0 for success, 1 for a failure, 2 for a wrong command line\n"
    "and 130 after Ctrl-C.\n"
    "\n"
    "examples:\n"
    "  ferryd classify=resnet.onnx --batch-size 32\n"
    "  ferryd model.onnx --address 0.0.0.0:7000 --token-file secret --provider cuda\n"
    "  ferryd embed=minilm.onnx --batch-size 32 --pad 0\n"
    "  ferryd --config models.json\n"
    "  ferryd --executor --advertise /shared/worker0\n";

// For the library's messages.
static const char *const option_names[][2] = {
    {"a Tls with ca=", "--tls-ca"},
    {"advertise", "--advertise"},
    {"advertise=", "--advertise"},
    {"allowed_batch_sizes", "--allowed-batch-sizes"},
    {"batch_size", "--batch-size"},
    {"buckets", "--buckets"},
    {"in_axes", "--in-axes"},
    {"insecure=True", "--insecure"},
    {"max_bytes", "--max-bytes"},
    {"max_message_bytes", "--max-message-bytes"},
    {"handler_timeout", "--handler-timeout"},
    {"max_pending", "--max-pending"},
    {"max_sequences", "--max-sequences"},
    {"out_axes", "--out-axes"},
    {"pad", "--pad"},
    {"state", "--state"},
    {"tls=", "--tls-cert"},
    {"token=", "--token-file"},
    {"token= or FERRY_TOKEN", "--token-file or FERRY_TOKEN"},
    {0},
};

// A path may stay relative, since the working directory never changes. One that is cut here is
// still too long for the library, which says so.
static const char *make_advertise(options *self, char *text) {
    if (strncasecmp(trim(text), "file:", 5) == 0) {
        return text;
    }
    char *end = stpcpy(self->advertise, *text == '/' ? "file://" : "file:");
    for (; *text && end + sizeof "%25" <= self->advertise + sizeof self->advertise; text++) {
        *end++ = *text;
        end = stpcpy(end, *text == '%' ? "25" : "");
    }
    return self->advertise;
}

static _Noreturn void finish_printing(void) {
    if (fflush(stdout) != 0) {
        QUIT(EXIT_FAILURE, "cannot write: %s", strerror(errno));
    }
    exit(EXIT_SUCCESS);
}

static _Noreturn void print_help(void) {
    printf(help, (double)FERRY_DEFAULT_GRACE_NS / FERRY_SECOND,
           (double)FERRY_DEFAULT_MAX_MESSAGE_BYTES / (1 << 30), FERRY_DEFAULT_MAX_PENDING,
           FERRY_DEFAULT_MAX_SEQUENCES);
    finish_printing();
}

static _Noreturn void print_version(void) {
    ferry_value *features = ferry_features();
    printf("ferryd %s\n", ferry_version());
    for (size_t index = 0; index < ferry_value_count(features); index++) {
        printf("%s: %s\n", ferry_string_get(ferry_map_key(features, index), NULL),
               ferry_string_get(ferry_value_item(features, index), NULL));
    }
    ferry_value_release(features);
    printf("config: %s\n", config_support());
    finish_printing();
}

static void check_combinations(const options *self) {
    if (!self->models && !self->hosts_executor) {
        MISUSE("give a model to serve, or --executor");
    }
    if (!self->tls.cert_file && (self->tls.key_file || self->tls.ca_file)) {
        MISUSE("--tls-%s needs --tls-cert", self->tls.key_file ? "key" : "ca");
    }
    if (self->cache_bytes > 0 && !self->hosts_executor) {
        MISUSE("--cache-bytes needs --executor");
    }
}

// `known` is NULL unless `argument` is a flag whose value is missing or too much.
static _Noreturn void refuse_flag(const flag *known, const char *argument) {
    if (known) {
        MISUSE("--%s %s", known->name, flag_takes_text(known) ? "needs a value" : "takes no value");
    }
    if (optopt != 0) {
        MISUSE("there is no flag -%c", optopt);
    }
    // What follows an equals sign may be a secret.
    MISUSE("the flag %.*s is unknown or ambiguous", (int)strcspn(argument, "="), argument);
}

static void read_flags(const flag *flags, size_t count, int argc, char **argv) {
    struct option rows[count + 1];
    for (size_t index = 0; index < count; index++) {
        const flag *row = &flags[index];
        int id = row->letter ? row->letter : UCHAR_MAX + 1 + (int)index;
        rows[index] = (struct option){row->name, flag_takes_text(row), NULL, id};
    }
    rows[count] = (struct option){0};
    for (int id = 0; (id = getopt_long(argc, argv, ":a:b:hV", rows, NULL)) != -1;) {
        bool is_wrong = id == ':' || id == '?';
        const flag *found = NULL;
        for (size_t index = 0; index < count; index++) {
            found = rows[index].val == (is_wrong ? optopt : id) ? &flags[index] : found;
        }
        if (is_wrong || !found) {
            refuse_flag(found, argv[optind - 1]);
        } else if (id == 'h') {
            print_help();
        } else if (id == 'V') {
            print_version();
        }
        const ferry_value **entries = found->value ?: found->numbers ?: found->names;
        if (entries && *entries) {
            MISUSE("--%s stands twice; give it once, with commas between its entries", found->name);
        }
        char label[64];
        snprintf(label, sizeof label, "--%s", found->name);
        flag_store(found, label, optarg);
    }
}

void options_parse(options *self, int argc, char **argv) {
    *self = (options){.address = "127.0.0.1:0", .grace_ns = FERRY_DEFAULT_GRACE_NS};
    ferry_option_set_names(option_names);
    const char *advertise = NULL;
    const char *config = NULL;
    const char *token_file = NULL;
    bool no_spin = false;
    const flag flags[] = {
        {"address", 'a', .text = &self->address},
        {"advertise", .text = &advertise},
        {"cache-bytes", .size_bytes = &self->cache_bytes, .may_be_zero = true},
        {"config", .text = &config},
        {"executor", .is_set = &self->hosts_executor},
        {"grace", .duration_ns = &self->grace_ns},
        {"help", .letter = 'h'},
        {"insecure", .is_set = &self->server.insecure},
        {"max-bytes", .size_bytes = &self->engine.max_bytes},
        {"max-message-bytes", .size_bytes = &self->server.max_message_bytes},
        {"no-grpc", .is_set = &self->refuses_grpc},
        {"no-spin", .is_set = &no_spin},
        {"onnxruntime", .text = &self->engine.library_path},
        {"op-threads", .count = &self->engine.num_threads},
        {"provider", .text = &self->engine.provider},
        {"tls-ca", .text = &self->tls.ca_file},
        {"tls-cert", .text = &self->tls.cert_file},
        {"tls-key", .text = &self->tls.key_file},
        {"token", .text = &self->server.token},
        {"token-file", .text = &token_file},
        {"version", .letter = 'V'},
        MODEL_FLAGS(&self->defaults),
    };
    read_flags(flags, sizeof flags / sizeof *flags, argc, argv);
    // The texts are arguments, and so may be changed.
    self->server.advertise = advertise ? make_advertise(self, (char *)advertise) : NULL;
    // A cluster's workers often share their cores.
    self->engine.spins = !no_spin && !self->hosts_executor;
    self->server.tls = self->tls.cert_file ? &self->tls : NULL;
    for (int index = optind; index < argc; index++) {
        model_add_target(&self->models, &self->defaults, argv[index]);
    }
    if (config) {
        config_read(config, &self->models, &self->defaults);
    }
    for (model *each = self->models; each; each = each->next) {
        model_finish(each);
    }
    check_combinations(self);
    if (token_file && self->server.token) {
        MISUSE("give --token or --token-file, not both");
    }
    if (token_file) {
        self->server.token = read_token(token_file, self->token);
    }
}

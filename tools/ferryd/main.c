// Serves ONNX models and hosts an executor, over the public headers alone.
#include "crash.h"
#include "options.h"
#include "say.h"

#include <glob.h>
#include <libgen.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// How long the exit waits for the executor's graphs to reach their next op.
#define CLOSE_WAIT_NS FERRY_SECOND

// Where packages are, seen from the folder above the program's. pip puts a program in PREFIX/bin,
// but one from a self-contained wheel in a folder among the packages.
#define PACKAGES "{/lib*/python3*/*-packages,}"

typedef struct daemon_state {
    ferry_server *server;
    ferry_executor *executor;
    ferry_session *session;
} daemon_state;

static sem_t signalled;
static atomic_int signal_count;
static atomic_int first_signal;
static atomic_bool wants_reload;

static void on_signal(int number) {
    if (atomic_fetch_add(&signal_count, 1) == 0) {
        atomic_store(&first_signal, number);
    }
    sem_post(&signalled);
}

static void on_hangup(int number) {
    atomic_store(&wants_reload, true);
    sem_post(&signalled);
}

static bool has_second_signal(void) {
    return atomic_load(&signal_count) > 1;
}

static void handle_signals(void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

// ONNX Runtime of the Python environment that this program is installed in, or NULL. The caller
// frees it.
static char *find_wheel_library(void) {
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program)) {
        return NULL;
    }
    char pattern[2 * PATH_MAX + 128];
    size_t size = 0;
    for (const char *letter = dirname(dirname(program)); *letter; letter++) {
        if (strchr("*?[{},\\", *letter)) {
            pattern[size++] = '\\';
        }
        pattern[size++] = *letter;
    }
    snprintf(pattern + size, sizeof pattern - size,
             PACKAGES "/onnxruntime/capi/libonnxruntime.so*");
    glob_t found = {0};
    char *path = glob(pattern, GLOB_BRACE, NULL, &found) == 0 ? strdup(found.gl_pathv[0]) : NULL;
    globfree(&found);
    return path;
}

static ferry_status create_engine(const options *given, ferry_engine **out_engine,
                                  ferry_error *error) {
    ferry_onnxruntime_options settings = given->engine;
    const char *chosen = getenv("FERRY_ONNXRUNTIME");
    char *found = settings.library_path || (chosen && *chosen) ? NULL : find_wheel_library();
    settings.library_path = found ? found : settings.library_path;
    ferry_status status = ferry_onnxruntime_create(&settings, out_engine, error);
    free(found);
    return status;
}

// What fails here with FERRY_INVALID_ARGUMENT is a wrong command line.
static ferry_status create(daemon_state *self, const options *given, ferry_error *error) {
    ferry_engine *engine = NULL;
    ferry_status status = create_engine(given, &engine, error);
    if (status == FERRY_OK) {
        // The workers of a cluster fetch from each other, and are all set up alike.
        ferry_client_options dialling = {.token = given->server.token,
                                         .max_message_bytes = given->server.max_message_bytes,
                                         .tls = given->server.tls};
        ferry_executor_options settings = {.engine = engine,
                                           .max_bytes = given->engine.max_bytes,
                                           .cache_bytes = given->cache_bytes,
                                           .client_options = &dialling};
        status = ferry_executor_create(&settings, &self->executor, error);
    }
    ferry_engine_release(engine);
    if (status == FERRY_OK) {
        status = ferry_server_create(given->address, &given->server, &self->server, error);
    }
    if (status == FERRY_OK && !given->refuses_grpc) {
        status = ferry_grpc_install(self->server, error);
        // --version says when a build lacks it.
        status = status == FERRY_UNIMPLEMENTED ? FERRY_OK : status;
    }
    return status;
}

static ferry_status bind_model(daemon_state *self, const model *served, bool replaces,
                               ferry_error *error) {
    ferry_method_options settings = served->method;
    settings.replaces = replaces;
    ferry_value *computation = NULL;
    ferry_status status = ferry_computation_load_with(
        served->path, &(ferry_load_options){.outputs = served->outputs}, &computation, error);
    if (status == FERRY_OK) {
        status = ferry_server_bind_computation(self->server, served->name, self->session,
                                               computation, &settings, error);
    }
    ferry_value_release(computation);
    return status;
}

static bool bind_all(daemon_state *self, const options *given) {
    ferry_error error;
    ferry_status status = ferry_session_open(self->executor, &self->session, &error);
    if (status == FERRY_OK && given->hosts_executor) {
        status = ferry_executor_mount(self->executor, self->server, "executor", &error);
    }
    if (status != FERRY_OK) {
        say("%s", error.message);
        return false;
    }
    for (const model *each = given->models; each; each = each->next) {
        if (bind_model(self, each, false, &error) != FERRY_OK) {
            say("cannot serve %s: %s", each->name, error.message);
            return false;
        }
    }
    return true;
}

static void reload(daemon_state *self, const options *given) {
    if (!given->models) {
        say("there is no model to reload");
    }
    for (const model *each = given->models; each && signal_count == 0; each = each->next) {
        ferry_error error;
        if (bind_model(self, each, true, &error) == FERRY_OK) {
            say("reloaded %s", each->name);
        } else {
            say("cannot reload %s, so the old one goes on serving: %s", each->name, error.message);
        }
    }
}

static void announce(const options *given, const char *address) {
    char names[256] = "";
    for (const model *each = given->models; each; each = each->next) {
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", each->name,
                 each->next || given->hosts_executor ? ", " : "");
    }
    say("serving %s%s on %s", names, given->hosts_executor ? "an executor" : "", address);
    puts(address);
    fflush(stdout);
}

// Until here a signal ends the process at once, which is right while models load.
static int serve(daemon_state *self, const options *given) {
    ferry_server *server = self->server;
    handle_signals(on_signal);
    ferry_interrupt_set_check(has_second_signal);
    ferry_error error;
    if (ferry_server_start(server, &error) != FERRY_OK) {
        say("%s", error.message);
        return EXIT_FAILURE;
    }
    announce(given, ferry_server_address(server));
    while (atomic_load(&signal_count) == 0) {
        sem_wait(&signalled);
        if (atomic_exchange(&wants_reload, false)) {
            reload(self, given);
        }
    }
    say("stopping; accepted calls get %g s", (double)given->grace_ns / (double)FERRY_SECOND);
    ferry_server_stop(server, given->grace_ns);
    // What is left waits for ops that cannot be stopped.
    handle_signals(SIG_DFL);
    return atomic_load(&first_signal) == SIGINT ? 128 + SIGINT : EXIT_SUCCESS;
}

static int run(daemon_state *self, const options *given) {
    ferry_error error;
    ferry_status status = create(self, given, &error);
    if (status != FERRY_OK) {
        say("%s", error.message);
        return status == FERRY_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    }
    return bind_all(self, given) ? serve(self, given) : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    static options given;
    options_parse(&given, argc, argv);
    // A reader of the address or the log may leave before we do.
    signal(SIGPIPE, SIG_IGN);
    crash_install();
    sem_init(&signalled, 0, 0);
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = on_hangup, .sa_flags = SA_RESTART}, NULL);
    daemon_state self = {0};
    int status = run(&self, &given);
    ferry_server_destroy(self.server);
    ferry_session_release(self.session);
    if (self.executor) {
        ferry_executor_close(self.executor, ferry_deadline_after(CLOSE_WAIT_NS), NULL);
    }
    ferry_executor_release(self.executor);
    return status;
}

// Runs an object's operations one at a time, in order, for callers here and on other machines.
//
// A small operation runs under the library's lock, on the thread that brought it. A large one takes
// the object's turn and lets go of the lock, on the caller's thread or else on a worker. What comes
// meanwhile queues behind it. So an operation has its object to itself and needs no locking, a
// connection's calls keep their order, and a long copy holds up no other object.
#ifndef FERRY_REPLAY_SERVICE_H
#define FERRY_REPLAY_SERVICE_H

#include "base/fork.h"
#include "base/wait.h"
#include "ferry/client.h"
#include "ferry/server.h"

enum {
    FERRY_MAX_JOB_ARGS = 2,
    FERRY_MAX_OPERATIONS = 8,
};

// One run of an operation.
typedef struct ferry_service_job {
    const ferry_value *args[FERRY_MAX_JOB_ARGS]; // Never NULL in an operation: None if not given.
    void *context;                               // For an operation that is not served.
    bool is_remote;
    bool was_woken; // There was news since it began to wait.
    // Set by `plan`:
    size_t cost_bytes;   // A copy that would take as long as the run and its reply.
    const char *awaited; // What it has to wait for, or NULL.
    // Set by `run`:
    bool has_news;       // Waiting jobs should look again.
    ferry_value *result; // On FERRY_OK, where NULL means that memory ran out.
} ferry_service_job;

typedef struct ferry_service ferry_service;

// Both functions may run with or without the library's lock.
typedef struct ferry_operation {
    const char *name;
    const char *doc;
    const char *parameters[FERRY_MAX_JOB_ARGS + 1];
    size_t required_count;
    // Quick, and changes nothing. `run` follows with nothing in between. May be NULL.
    ferry_status (*plan)(ferry_service *service, ferry_service_job *job, ferry_error *error);
    ferry_status (*run)(ferry_service *service, ferry_service_job *job, ferry_error *error);
} ferry_operation;

typedef struct ferry_service_type {
    const char *noun; // Such as "replay buffer".
    const ferry_operation *operations;
    size_t operation_count;
    size_t waiting_operation;                // The only one that may wait for news.
    void (*destroy)(ferry_service *service); // Frees the object that embeds it, without the lock.
} ferry_service_type;

typedef struct ferry_binding {
    ferry_service *service;
    const ferry_operation *operation;
    char *remote_name;
} ferry_binding;

// An object embeds this, zeroed.
struct ferry_service {
    const ferry_service_type *type;
    ferry_client *client; // If the object only stands for a remote one.
    ferry_binding bindings[FERRY_MAX_OPERATIONS];
    atomic_size_t references; // The owner's, and one for each worker.

    // The library's lock guards the rest.
    bool is_busy;       // A large operation has the turn.
    ferry_list tickets; // Who waits for the turn, oldest first.
    uint64_t news_count;
    ferry_condition has_news;
    ferry_wait_list *waiting; // Calls that wait for news.
    ferry_wait_list *woken;   // Those that have had some, and hold tickets.
    ferry_fork_hook fork_hook;
};

// `ferry_service_release` follows either, on failure too.
ferry_status ferry_service_init(ferry_service *service, const ferry_service_type *type,
                                ferry_error *error);
ferry_status ferry_service_connect(ferry_service *service, const ferry_service_type *type,
                                   ferry_client *client, const char *name, ferry_error *error);
void ferry_service_release(ferry_service *service);

// Fails if the object stands for a remote one. `verb` is what was tried.
ferry_status ferry_service_check_local(const ferry_service *service, const char *verb,
                                       ferry_error *error);

ferry_status ferry_service_mount(ferry_service *service, ferry_server *server, const char *name,
                                 ferry_error *error);

// Runs a job on a local object. Its `result` is the caller's.
ferry_status ferry_service_run(ferry_service *service, const ferry_operation *operation,
                               ferry_service_job *job, int64_t deadline_ns, ferry_error *error);

// Runs the type's operation number `index` here, or calls it there. The arguments and `out_result`
// may be NULL.
ferry_status ferry_service_call(ferry_service *service, size_t index, const ferry_value *first,
                                const ferry_value *second, int64_t deadline_ns,
                                ferry_value **out_result, ferry_error *error);

// For a remote result of the wrong form. Releases `result`.
ferry_status ferry_service_fail_reply(const ferry_service *service, size_t index,
                                      ferry_value *result, ferry_error *error);

// About what copying `value` costs. It stops counting once that is large.
size_t ferry_cost_of(const ferry_value *value);

// A job above this cost is large. It is about 20 microseconds, a few times that of a hand-over.
#define FERRY_MAX_SMALL_COST_BYTES (256 * FERRY_KIB)

// For turn.c and service.c alone. The context is a binding.
void ferry_service_serve(void *context, ferry_call *call);
void ferry_service_close(ferry_service *service);
void ferry_service_on_fork(ferry_fork_hook *hook, ferry_fork_stage stage);

#endif

#include "compute/executor/program/outbound.h"

#include "compute/executor/operations.h"
#include "frontend/local/local.h"
#include "net/address.h"
#include "rpc/client/client.h"

enum {
    MAX_DIALLED_CLIENTS = 64
};

// A route hangs up after this long without a call, and dials again for the next.
#define IDLE_TIMEOUT_NS (10 * FERRY_SECOND)

typedef struct ferry_route {
    ferry_node node;
    size_t references; // Its list's, and one for each job that has a call on it.
    ferry_timer idle_timer;
    bool is_unwanted; // It hangs up as soon as it is idle.
    bool dials_once;
    bool is_dialling;     // A worker makes the client, and nobody else may look at that.
    ferry_client *client; // NULL until a job has made it.
    ferry_list waiters;
    char address[];
} ferry_route;

struct ferry_outbound {
    ferry_client_options *options;
    ferry_list configured; // Routes with options of their own.
    ferry_list dialled;    // The others, least recently used first.
};

static void hang_up(ferry_timer *timer) {
    ferry_route *route = FERRY_OWNER(timer, ferry_route, idle_timer);
    if (route->references > 1) {
        return;
    }
    route->is_unwanted = false;
    if (route->client) {
        ferry_client_disconnect(
            route->client, FERRY_CAUSE(FERRY_CANCELLED, "the executor has no more calls to make"));
    }
}

static void release_route(ferry_route *route) {
    if (route && --route->references == 1 && route->node.list && !route->dials_once) {
        ferry_timer_start(&route->idle_timer,
                          ferry_deadline_after(route->is_unwanted ? 0 : IDLE_TIMEOUT_NS), hang_up);
    } else if (route && route->references == 0) {
        ferry_timer_stop(&route->idle_timer);
        ferry_lock_pin(); // So that it does not wait.
        ferry_client_destroy(route->client);
        ferry_lock_unpin();
        free(route);
    }
}

static void remove_route(ferry_route *route) {
    ferry_node_unlink(&route->node);
    release_route(route);
}

// A route with no client yet. NULL when memory runs out.
static ferry_route *create_route(const char *address, bool dials_once) {
    size_t address_bytes = strlen(address) + 1;
    ferry_route *route = calloc(1, sizeof *route + address_bytes);
    if (route) {
        route->references = 1;
        route->dials_once = dials_once;
        memcpy(route->address, address, address_bytes);
    }
    return route;
}

static ferry_route *find_route(const ferry_list *routes, const char *address, bool dials_once) {
    FERRY_LIST_EACH (node, routes) {
        ferry_route *route = FERRY_OWNER(node, ferry_route, node);
        if (route->dials_once == dials_once && strcmp(route->address, address) == 0) {
            return route;
        }
    }
    return NULL;
}

ferry_status ferry_outbound_create(const ferry_client_options *options,
                                   ferry_outbound **out_outbound, ferry_error *error) {
    ferry_outbound *outbound = malloc(sizeof *outbound);
    ferry_client_options *kept = ferry_client_options_copy(options ?: &(ferry_client_options){0});
    if (!outbound || !kept) {
        free(outbound);
        free(kept);
        return ferry_fail_memory(error, "an executor's clients");
    }
    *outbound = (ferry_outbound){.options = kept};
    *out_outbound = outbound;
    return FERRY_OK;
}

void ferry_outbound_destroy(ferry_outbound *outbound) {
    if (!outbound) {
        return;
    }
    while (outbound->configured.first || outbound->dialled.first) {
        ferry_list *routes = outbound->dialled.first ? &outbound->dialled : &outbound->configured;
        release_route(FERRY_OWNER(ferry_list_pop(routes), ferry_route, node));
    }
    free(outbound->options);
    free(outbound);
}

ferry_status ferry_executor_set_client_options(ferry_executor *executor, const char *address,
                                               const ferry_client_options *options,
                                               ferry_error *error) {
    ferry_route *route = create_route(address, false);
    ferry_status status =
        route ? ferry_client_create_internal(address, options, &route->client, error)
              : ferry_fail_memory(error, "a client");
    if (status != FERRY_OK) {
        free(route);
        return status;
    }
    ferry_lock();
    ferry_route *earlier = find_route(&executor->outbound->configured, address, false);
    if (earlier) {
        remove_route(earlier);
    }
    ferry_list_append(&executor->outbound->configured, &route->node);
    ferry_unlock();
    return FERRY_OK;
}

void ferry_executor_hang_up(ferry_executor *executor, const char *address) {
    ferry_lock_pin();
    ferry_route *route = ferry_executor_is_inherited(executor)
                             ? NULL
                             : find_route(&executor->outbound->configured, address, false);
    if (route) {
        route->is_unwanted = true;
        hang_up(&route->idle_timer);
    }
    ferry_lock_unpin();
}

static const char *text_of(const ferry_job *job, const char *key) {
    return ferry_string_get(ferry_map_find(job->operand, key), NULL);
}

static void on_reply(void *job, ferry_future *future) {
    if (((ferry_job *)job)->outbound.future) {
        ferry_job_resume(job);
    }
}

static void end_remote(ferry_job *job) {
    ferry_future *future = job->outbound.future;
    job->outbound.future = NULL;
    if (future) {
        ferry_future_cancel(future);
    }
    ferry_value *details = NULL;
    ferry_error cause;
    if (!job->failure && ferry_future_result(future, &job->output, &details, &cause) != FERRY_OK) {
        job->failure = ferry_failure_create(&cause, details);
    }
    ferry_value_release(details);
    ferry_future_release(future);
    release_route(job->outbound.route);
    ferry_job_return_received(job);
}

static ferry_status submit_on(ferry_client *client, ferry_job *job, ferry_error *error) {
    ferry_request request = {.method = text_of(job, "method"),
                             .args = job->input,
                             .deadline_ns = job->deadline_ns,
                             .no_wait = true};
    return ferry_client_submit(client, &request, &job->outbound.future, error);
}

static ferry_status submit(ferry_job *job, ferry_error *error) {
    return submit_on(job->outbound.route->client, job, error);
}

static void await_reply(ferry_job *job) {
    job->next = end_remote;
    if (job->failure) {
        end_remote(job);
    } else {
        ferry_future_on_done(job->outbound.future, on_reply, job, NULL);
    }
}

// Each job that leaves a route's waiters lets the next go, which dials if nobody has succeeded.
static void send_call(ferry_job *job) {
    ferry_route *route = job->outbound.route;
    if (!route->is_dialling && route->waiters.first) {
        ferry_job_resume(ferry_job_at(route->waiters.first));
    }
    ferry_job_work(job, ferry_value_weight(job->input), submit, await_reply);
}

// Making a client reads its TLS files.
static ferry_status dial(ferry_job *job, ferry_error *error) {
    ferry_route *route = job->outbound.route;
    return ferry_client_create_internal(route->address, job->executor->outbound->options,
                                        &route->client, error);
}

static void end_dial(ferry_job *job) {
    ferry_route *route = job->outbound.route;
    route->is_dialling = false;
    if (route->client) {
        route->client->dials_once = route->dials_once;
    }
    send_call(job);
}

static void await_client(ferry_job *job) {
    ferry_route *route = job->outbound.route;
    if (!job->failure && route->is_dialling) {
        ferry_job_park(job, &route->waiters, await_client);
    } else if (!job->failure && !route->client) {
        route->is_dialling = true;
        ferry_job_work(job, FERRY_COST_UNKNOWN, dial, end_dial);
    } else {
        send_call(job);
    }
}

// Finds or adds a route, as the most recently used. NULL when memory runs out.
static ferry_route *use_dialled(ferry_list *dialled, const char *address, bool dials_once) {
    ferry_route *route =
        find_route(dialled, address, dials_once) ?: create_route(address, dials_once);
    if (route) {
        ferry_node_unlink(&route->node);
        ferry_list_append(dialled, &route->node);
    }
    if (dialled->count > MAX_DIALLED_CLIENTS) {
        remove_route(FERRY_OWNER(dialled->first, ferry_route, node));
    }
    return route;
}

static bool is_file(const char *text) {
    ferry_address address;
    return ferry_address_parse(text, &address, NULL) == FERRY_OK &&
           address.scheme == FERRY_SCHEME_FILE;
}

void ferry_outbound_call_remote(ferry_job *job) {
    ferry_outbound *outbound = job->executor->outbound;
    const char *address = text_of(job, "address");
    ferry_route *route = find_route(&outbound->configured, address, false);
    // The client's errors quote what the file holds.
    if (!route && job->workspace->server && is_file(address)) {
        ferry_job_raise(
            job, FERRY_CAUSE(
                     FERRY_PERMISSION_DENIED,
                     "an executor reads address files only for sessions in its own process; give "
                     "the client the server's own address, not %s",
                     address));
        return;
    }
    // An import's server was up a moment ago, so one that is silent now is not worth waiting for.
    bool is_import = job->operation == &ferry_operations[FERRY_OPERATION_IMPORT];
    route = route ?: use_dialled(&outbound->dialled, address, is_import);
    if (!route) {
        ferry_job_return(job, NULL);
        return;
    }
    route->references++;
    job->outbound.route = route;
    job->outbound.future = NULL;
    await_client(job);
}

void ferry_outbound_call_on(ferry_job *job, ferry_client *client) {
    job->outbound.route = NULL;
    job->outbound.future = NULL;
    ferry_error cause;
    if (submit_on(client, job, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    await_reply(job);
}

static void on_local_reply(void *context, ferry_value *result, const ferry_error *cause,
                           const ferry_value *details) {
    ferry_job *job = context;
    job->output = result;
    if (cause && !job->failure) {
        job->failure = ferry_failure_create(cause, details);
    }
    ferry_job_resume(job);
}

static void end_local(ferry_job *job) {
    ferry_local_call_end(job->outbound.local);
    ferry_job_return_output(job);
}

// A handler may write to what it gets, and the session's values must not change.
static ferry_status copy_arguments(ferry_job *job, ferry_error *error) {
    job->input = ferry_value_copy(job->operands);
    return job->input ? FERRY_OK : ferry_fail_memory(error, "a call's arguments");
}

static ferry_status start_local(ferry_job *job, ferry_error *error) {
    ferry_server *server = job->workspace->server;
    if (!server && job->executor->mounts.first) {
        server = FERRY_OWNER(job->executor->mounts.first, ferry_mount, node)->server;
    }
    const ferry_value *kwargs = job->input->items[2];
    ferry_local_request request = {.method = ferry_string_get(job->input->items[0], NULL),
                                   .args = job->input->items[1],
                                   .kwargs = kwargs->size > 0 ? kwargs : NULL,
                                   .deadline_ns = job->deadline_ns,
                                   .on_done = on_local_reply,
                                   .context = job};
    if (!server) {
        return ferry_fail(error, FERRY_NOT_FOUND,
                          "no method \"%s\": the executor is not mounted on a server",
                          request.method);
    }
    job->next = end_local;
    return ferry_local_call_start(server, &request, &job->outbound.local, error);
}

static void dispatch(ferry_job *job) {
    ferry_error cause;
    if (job->failure) {
        ferry_job_return(job, NULL);
    } else if (start_local(job, &cause) != FERRY_OK) {
        ferry_job_raise(job, &cause);
    }
}

void ferry_outbound_call_local(ferry_job *job) {
    ferry_job_copy(job, ferry_value_weight(job->operands), copy_arguments, dispatch);
}

// A parent's workers: their coming and going, and what the server makes of their states.
#include "rpc/forward/forwarder.h"

#include "value/text.h"

// How often a worker that gets no more calls is told not to wait for them.
#define HURRY_PERIOD_NS (10 * FERRY_MILLISECOND)

ferry_worker_state ferry_worker_state_of(const ferry_worker *worker) {
    const ferry_client *client = worker->client;
    if (!client || client->loss.code || (worker->methods && !client->subchannel.connection)) {
        return FERRY_WORKER_LOST;
    }
    ferry_health health = client->subchannel.health;
    if (worker->is_draining || health == FERRY_HEALTH_STOPPING) {
        return worker->is_drained ? FERRY_WORKER_DRAINED : FERRY_WORKER_DRAINING;
    }
    if (!worker->methods || health == FERRY_HEALTH_UNKNOWN) {
        return FERRY_WORKER_CONNECTING;
    }
    return health == FERRY_HEALTH_SERVING ? FERRY_WORKER_SERVING : FERRY_WORKER_NOT_READY;
}

ferry_worker *ferry_worker_retain(ferry_worker *worker) {
    worker->references++;
    return worker;
}

void ferry_worker_release(ferry_worker *worker) {
    if (worker && --worker->references == 0) {
        ferry_value_release(worker->methods);
        ferry_value_release(worker->announced);
        free(worker);
    }
}

void ferry_forwarder_review(ferry_forwarder *self) {
    ferry_lock_defer(&self->review_task);
}

static void on_client_change(void *self) {
    ferry_forwarder_review(self);
}

static void on_answer(void *self, ferry_future *future) {
    ferry_forwarder_review(self);
}

static void drop_question(ferry_worker *worker) {
    if (worker->question) {
        worker->question->on_done = NULL;
    }
    ferry_future_release(worker->question);
    worker->question = NULL;
}

// The calls that it was sent end as in any loss. `cause` is logged, unless it is NULL.
FERRY_PINNED static void hang_up(ferry_worker *worker, const ferry_error *cause) {
    ferry_client *client = worker->client;
    if (!client) {
        return;
    }
    if (cause) {
        ferry_log(FERRY_LOG_WARNING, "cannot use worker %s: %s", worker->name, cause->message);
    }
    worker->client = NULL;
    client->on_change = NULL;
    drop_question(worker);
    ferry_error reason;
    ferry_fail(&reason, FERRY_UNAVAILABLE, "the worker was given up");
    ferry_client_disconnect(client, &reason);
    ferry_client_close(client);
    ferry_client_destroy(client);
    ferry_forwarder_review(worker->forwarder);
}

void ferry_worker_tell(ferry_worker *worker, const char *method, ferry_value *args) {
    ferry_error cause;
    ferry_future *future = NULL;
    if (worker->methods && ferry_worker_state_of(worker) != FERRY_WORKER_LOST &&
        !worker->forwarder->server->is_inherited) {
        // It wants a reply, since a worker that stops would log a failure that gets none.
        ferry_request request = {.method = method, .args = args};
        if ((args ? ferry_client_submit(worker->client, &request, &future, &cause)
                  : ferry_fail_memory(&cause, "a message")) != FERRY_OK) {
            hang_up(worker, &cause);
        }
    }
    ferry_future_release(future);
    ferry_value_release(args);
}

static ferry_status ask(ferry_worker *worker, const char *method, ferry_error *error) {
    FERRY_TRY(ferry_client_submit(worker->client, &(ferry_request){.method = method},
                                  &worker->question, error));
    return ferry_future_on_done(worker->question, on_answer, worker->forwarder, error);
}

static ferry_status take_methods(ferry_worker *worker, ferry_error *error) {
    ferry_value *answer = NULL;
    ferry_status status = ferry_future_result(worker->question, &answer, NULL, error);
    drop_question(worker);
    if (status == FERRY_NOT_FOUND) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "it is a server that does not accept a forwarder");
    }
    FERRY_TRY(status);
    ferry_value *mirrored = worker->forwarder->methods;
    ferry_value *methods = mirrored && ferry_value_equal(mirrored, answer)
                               ? ferry_value_retain(mirrored)
                               : ferry_value_copy(answer);
    ferry_value_release(answer);
    if (!methods) {
        return ferry_fail_memory(error, "a worker's methods");
    }
    ferry_value_release(worker->methods);
    worker->methods = methods;
    return FERRY_OK;
}

// A worker announces its state anew when it replaces a method.
static ferry_status keep_methods_current(ferry_worker *worker, ferry_error *error) {
    if (worker->question && !worker->question->client) {
        FERRY_TRY(take_methods(worker, error));
    }
    const ferry_value *announced = worker->client->subchannel.idempotent;
    if (worker->question || announced == worker->announced) {
        return FERRY_OK;
    }
    ferry_value_release(worker->announced);
    worker->announced = ferry_value_retain(announced);
    return ask(worker, FERRY_METHOD_ATTACH, error);
}

static void begin_draining(ferry_worker *worker) {
    worker->is_draining = true;
    drop_question(worker);
}

// No further call comes to fill its batches. Returns when to do that again.
FERRY_PINNED static int64_t hurry(ferry_worker *worker) {
    bool is_stopping = worker->forwarder->server->state == FERRY_SERVER_STOPPING;
    if (!worker->sent.first || !(is_stopping || worker->is_draining)) {
        return FERRY_FOREVER;
    }
    if (ferry_now_ns() - worker->hurried_ns >= HURRY_PERIOD_NS) {
        worker->hurried_ns = ferry_now_ns();
        ferry_worker_tell(worker, FERRY_METHOD_HURRY, ferry_tuple_create(0, NULL));
    }
    return worker->hurried_ns + HURRY_PERIOD_NS;
}

// Its last statistics go into the totals, which outlast it.
static void finish_draining(ferry_worker *worker) {
    if (!worker->methods) {
        worker->is_drained = true;
    } else if (worker->question && !worker->question->client) {
        ferry_roster_note(&worker->forwarder->roster, worker->name,
                          worker->client->subchannel.connection->peer.incarnation,
                          worker->question);
        drop_question(worker);
        worker->is_drained = true;
    } else if (!worker->question && !worker->unsent.first && !worker->sent.first &&
               !worker->sequences.first) {
        worker->is_drained = ask(worker, FERRY_METHOD_HISTOGRAMS, NULL) != FERRY_OK;
    }
}

FERRY_PINNED static void review_worker(ferry_worker *worker) {
    ferry_error cause;
    ferry_worker_state state = ferry_worker_state_of(worker);
    if (state <= FERRY_WORKER_CONNECTING && keep_methods_current(worker, &cause) != FERRY_OK) {
        hang_up(worker, &cause);
    }
    state = ferry_worker_state_of(worker);
    if (state == FERRY_WORKER_DRAINING) {
        if (!worker->is_draining) {
            begin_draining(worker);
        }
        finish_draining(worker);
    } else if (state == FERRY_WORKER_LOST) {
        hang_up(worker, NULL);
        ferry_worker_close_sequences(worker);
    }
}

// The newest of the best. NULL if none takes calls.
static ferry_worker *find_model(const ferry_forwarder *self) {
    ferry_worker *model = NULL;
    ferry_worker_state best = FERRY_WORKER_NOT_READY;
    FERRY_LIST_EACH (node, &self->workers) {
        ferry_worker_state state = ferry_worker_state_of(ferry_worker_at(node));
        if (state <= best) {
            model = ferry_worker_at(node);
            best = state;
        }
    }
    return model;
}

FERRY_PINNED static void follow(ferry_forwarder *self, ferry_worker *model) {
    ferry_value_release(self->methods);
    self->methods = NULL;
    ferry_error cause;
    if (ferry_mirror_apply(self->server, model->methods, self, ferry_relay_start, &cause)) {
        hang_up(model, &cause);
    } else {
        self->methods = ferry_value_retain(model->methods);
    }
}

static void set_ready(ferry_forwarder *self, bool is_ready) {
    if (self->holds_readiness == is_ready) {
        self->holds_readiness = !is_ready;
        (is_ready ? ferry_readiness_release
                  : ferry_readiness_hold)(&self->server->methods.readiness);
    }
}

static void on_review_due(ferry_timer *timer) {
    ferry_forwarder_review(FERRY_OWNER(timer, ferry_forwarder, review_timer));
}

// The last call that it ends may take the server with it.
static void review(ferry_task *task) {
    ferry_forwarder *self = FERRY_OWNER(task, ferry_forwarder, review_task);
    ferry_server *server = self->server;
    if (server->is_inherited) {
        return;
    }
    ferry_lock_pin();
    server->references++;
    FERRY_LIST_EACH (node, &self->workers) {
        review_worker(ferry_worker_at(node));
    }
    ferry_worker *model = find_model(self);
    if (model && model->methods != self->methods && server->state != FERRY_SERVER_STOPPED) {
        follow(self, model);
    }
    set_ready(self, model && ferry_worker_state_of(model) == FERRY_WORKER_SERVING);
    int64_t due_ns = ferry_forwarder_place_all(self);
    FERRY_LIST_EACH (node, &self->workers) {
        int64_t hurry_ns = hurry(ferry_worker_at(node));
        due_ns = FERRY_MIN(due_ns, hurry_ns);
    }
    ferry_timer_start(&self->review_timer, due_ns, on_review_due);
    ferry_server_release(server);
    ferry_lock_unpin();
}

// For the program, which may act on what it is told as soon as it has the lock no more.
static void review_now(ferry_forwarder *self) {
    ferry_node_unlink(&self->review_task.node);
    review(&self->review_task);
}

// No call is left by now, since each keeps the server alive.
static void destroy(void *context) {
    ferry_forwarder *self = context;
    ferry_lock_pin();
    while (self->workers.first) {
        ferry_worker *worker = ferry_worker_at(ferry_list_pop(&self->workers));
        hang_up(worker, NULL);
        ferry_worker_release(worker);
    }
    ferry_lock_unpin();
    ferry_node_unlink(&self->review_task.node);
    ferry_timer_stop(&self->review_timer);
    ferry_roster_clear(&self->roster);
    ferry_value_release(self->methods);
    free(self->token);
    free(self);
}

static ferry_status check_parent(const ferry_server *server, ferry_error *error) {
    FERRY_LIST_EACH (node, &server->methods.list) {
        if (server->forwarder || !ferry_is_reserved(ferry_method_at(node)->name)) {
            return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                              "a server that %s cannot forward to workers",
                              server->forwarder ? "has a forwarder" : "has methods");
        }
    }
    return FERRY_OK;
}

ferry_status ferry_server_forward(ferry_server *server, const ferry_forwarder_options *options,
                                  ferry_forwarder **out_forwarder, ferry_error *error) {
    options = options ?: &(const ferry_forwarder_options){0};
    ferry_forwarder *self = malloc(sizeof *self);
    char *token = options->token ? strdup(options->token) : NULL;
    if (!self || (options->token && !token)) {
        free(self);
        free(token);
        return ferry_fail_memory(error, "a forwarder");
    }
    *self = (ferry_forwarder){
        .server = server,
        .token = token,
        .wait_timeout_ns = options->wait_timeout_ns ?: FERRY_DEFAULT_CONNECT_TIMEOUT_NS,
        .review_task.run = review,
        .roster.key = "workers",
    };
    ferry_lock();
    ferry_status status = check_parent(server, error);
    if (status == FERRY_OK) {
        ferry_forwarder_serve_reports(self, destroy);
        server->hurry_task = &self->review_task;
        set_ready(self, false);
        *out_forwarder = self;
    } else {
        free(token);
        free(self);
    }
    ferry_unlock();
    return status;
}

static ferry_status find(const ferry_forwarder *self, const char *name, ferry_worker **out_worker,
                         ferry_error *error) {
    FERRY_LIST_EACH (node, &self->workers) {
        if (strcmp(ferry_worker_at(node)->name, name) == 0) {
            *out_worker = ferry_worker_at(node);
            return FERRY_OK;
        }
    }
    return ferry_fail(error, FERRY_NOT_FOUND, "there is no worker \"%s\"", name);
}

// Takes over `client`.
FERRY_PINNED static ferry_status add(ferry_forwarder *self, const char *name, ferry_client *client,
                                     ferry_error *error) {
    ferry_worker *worker = NULL;
    bool is_taken = find(self, name, &worker, NULL) == FERRY_OK;
    size_t name_bytes = strlen(name) + 1;
    worker = is_taken ? NULL : malloc(sizeof *worker + name_bytes);
    if (!worker) {
        ferry_client_destroy(client);
        return is_taken ? ferry_fail(error, FERRY_ALREADY_EXISTS,
                                     "there is a worker \"%s\" already", name)
                        : ferry_fail_memory(error, "a worker");
    }
    *worker = (ferry_worker){.references = 1, .forwarder = self, .client = client};
    memcpy(worker->name, name, name_bytes);
    client->eager_count++; // So that the loop hears of its health, even when it has no calls.
    client->dials_once = true;
    client->on_change = on_client_change;
    client->change_context = self;
    ferry_status status = ask(worker, FERRY_METHOD_ATTACH, error);
    if (status == FERRY_OK) {
        ferry_list_append(&self->workers, &worker->node);
    } else {
        hang_up(worker, NULL);
        ferry_worker_release(worker);
    }
    return status;
}

ferry_status ferry_forwarder_add(ferry_forwarder *forwarder, const char *name, const char *address,
                                 ferry_error *error) {
    if (!name || !ferry_is_text((const uint8_t *)name, strlen(name))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a worker needs a name, in UTF-8");
    }
    // The limits are those of the parent, the worker and the caller.
    ferry_client_options options = {
        .token = forwarder->token, .max_message_bytes = INT64_MAX, .no_reconnect = true};
    ferry_client *client = NULL;
    FERRY_TRY(ferry_client_create_internal(address, &options, &client, error));
    ferry_lock_pin();
    ferry_status status = add(forwarder, name, client, error);
    ferry_lock_unpin();
    return status;
}

ferry_status ferry_forwarder_drain(ferry_forwarder *forwarder, const char *name,
                                   ferry_error *error) {
    ferry_lock_pin();
    ferry_worker *worker = NULL;
    ferry_status status = find(forwarder, name, &worker, error);
    if (status == FERRY_OK && !worker->is_draining) {
        begin_draining(worker);
        ferry_worker_tell(worker, FERRY_METHOD_RECALL, ferry_tuple_create(0, NULL));
        review_now(forwarder);
    }
    ferry_lock_unpin();
    return status;
}

ferry_status ferry_forwarder_remove(ferry_forwarder *forwarder, const char *name,
                                    ferry_error *error) {
    ferry_lock_pin();
    ferry_worker *worker = NULL;
    ferry_status status = find(forwarder, name, &worker, error);
    if (status == FERRY_OK) {
        hang_up(worker, NULL);
        review_now(forwarder);
        ferry_node_unlink(&worker->node);
        ferry_roster_retire(&forwarder->roster, worker->name);
        ferry_worker_release(worker);
    }
    ferry_lock_unpin();
    return status;
}

static ferry_value *describe(const ferry_worker *worker) {
    static const char *const states[] = {"serving",  "not_ready", "connecting",
                                         "draining", "drained",   "lost"};
    return FERRY_MAP(
        ferry_string_create("state"), ferry_string_create(states[ferry_worker_state_of(worker)]),
        ferry_string_create("calls"),
        ferry_int_create((int64_t)(worker->unsent.count + worker->sent.count)),
        ferry_string_create("sequences"), ferry_int_create((int64_t)worker->sequences.count));
}

ferry_value *ferry_forwarder_workers(ferry_forwarder *forwarder) {
    ferry_lock_pin();
    review_now(forwarder);
    ferry_value **pairs = calloc(2 * forwarder->workers.count + 1, sizeof(ferry_value *));
    size_t count = 0;
    for (const ferry_node *node = forwarder->workers.first; pairs && node; node = node->next) {
        pairs[count++] = ferry_string_create(ferry_worker_at(node)->name);
        pairs[count++] = describe(ferry_worker_at(node));
    }
    ferry_lock_unpin();
    ferry_value *workers = pairs ? ferry_map_create(count / 2, pairs) : NULL;
    free(pairs);
    return workers;
}

// From an open call to its method's code.
#include "batch/queue.h"
#include "call/parameters.h"
#include "rpc/server/keywords.h"
#include "value/spec.h"

// The index of the keyword that names parameter `position`, or SIZE_MAX.
static size_t find_keyword(const ferry_method *method, const ferry_value *kwargs, size_t position) {
    const ferry_value *name = ferry_value_item(method->parameters, position);
    for (size_t index = 0; name && name->size > 0 && index < kwargs->size; index++) {
        if (ferry_value_equal(ferry_map_key(kwargs, index), name)) {
            return index;
        }
    }
    return SIZE_MAX;
}

// Moves keyword `index` to the end of the positional arguments.
static bool move_keyword(ferry_call *call, size_t index) {
    ferry_value *args = ferry_container_create(FERRY_KIND_TUPLE, call->args->size + 1);
    if (!args) {
        return false;
    }
    for (size_t position = 0; position < call->args->size; position++) {
        args->items[position] = ferry_value_retain(call->args->items[position]);
    }
    // Nobody else has seen the keywords yet, so they can be changed in place.
    ferry_value **pair = &call->kwargs->items[2 * index];
    ferry_value_release(pair[0]);
    args->items[call->args->size] = pair[1];
    memmove(pair, pair + 2, 2 * (--call->kwargs->size - index) * sizeof(ferry_value *));
    ferry_value_release(call->args);
    call->args = args;
    return true;
}

// So that f(x, y) and f(x, y=y) are checked and batched as the same call.
static ferry_status bind_keywords(const ferry_method *method, ferry_call *call,
                                  ferry_error *error) {
    for (size_t position = 0; position < method->parameters->size; position++) {
        size_t index = find_keyword(method, call->kwargs, position);
        if (index != SIZE_MAX && position < call->args->size) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "\"%s\" got its argument \"%s\" both by position and by keyword",
                              method->name,
                              ferry_string_get(ferry_map_key(call->kwargs, index), NULL));
        }
        if (index != SIZE_MAX && position > call->args->size && !method->keeps_keywords) {
            return ferry_fail(
                error, FERRY_INVALID_ARGUMENT, "\"%s\" is missing args[%zu], its argument \"%s\"%s",
                method->name, call->args->size,
                ferry_string_get(ferry_value_item(method->parameters, call->args->size), NULL),
                ferry_parameters_phrase_of(method->parameters, method->keywords).text);
        }
        if (index != SIZE_MAX && position == call->args->size && !move_keyword(call, index)) {
            return ferry_fail_memory(error, "a call's arguments");
        }
    }
    if (call->kwargs->size == 0) {
        ferry_value_release(call->kwargs);
        call->kwargs = NULL;
    } else if (!method->keeps_keywords && !method->keywords) {
        ferry_parameters_phrase names = ferry_parameters_phrase_of(method->parameters, NULL);
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "\"%s\" cannot take the keyword \"%.64s\"%s", method->name,
                          ferry_string_get(ferry_map_key(call->kwargs, 0), NULL),
                          names.text[0] ? names.text : "; pass arguments by position");
    }
    return FERRY_OK;
}

static ferry_status check_signature(const ferry_method *method, ferry_call *call,
                                    ferry_error *error) {
    size_t count = method->signature->size;
    if (call->args->size != count) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "\"%s\" takes %zu argument%s, not %zu%s",
                          method->name, count, count == 1 ? "" : "s", call->args->size,
                          ferry_parameters_phrase_of(method->parameters, method->keywords).text);
    }
    ferry_value *converted;
    bool joins_rows = method->queue && method->collate == FERRY_COLLATE_CONCAT;
    FERRY_TRY((joins_rows ? ferry_value_conform_rows : ferry_value_conform)(
        call->args, method->signature, "args", &converted, error));
    if (converted) {
        ferry_value_release(call->args);
        call->args = converted;
    }
    return method->axis_name_count > 1
               ? ferry_value_check_names(call->args, method->signature, method->axis_name_count,
                                         "args", error)
               : FERRY_OK;
}

static ferry_status open_items(const ferry_method *method, ferry_call *call, ferry_error *error) {
    FERRY_TRY(ferry_method_check_open_streams(method, error));
    return ferry_items_open(call, method->streams ? &method->item_limits : NULL, error);
}

static inline ferry_status admit(const ferry_method *method, ferry_call *call, ferry_error *error) {
    if (method->stats.pending > method->max_pending) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "\"%s\" has its limit of %zu calls waiting; raise %s", method->name,
                          method->max_pending, ferry_option("max_pending"));
    }
    if (method->streams | call->takes_items) {
        FERRY_TRY(open_items(method, call, error));
    }
    call->returns = method->returns;
    call->returns_are_hints = method->returns_are_hints;
    ferry_status status = call->kwargs ? bind_keywords(method, call, error) : FERRY_OK;
    if (status == FERRY_OK && method->keywords) {
        status = ferry_keywords_bind(method, call, error);
    }
    return status == FERRY_OK && method->signature ? check_signature(method, call, error) : status;
}

static inline void enqueue(const ferry_method *method, ferry_call *call) {
    ferry_queue_put(method->queue, call, method->collate, method->plan, method->retries_alone);
}

void ferry_method_queue_step(ferry_sequences *sequences, ferry_call *call) {
    enqueue(FERRY_OWNER(sequences, ferry_method, sequences), call);
}

void ferry_method_dispatch_step(ferry_method *method, ferry_call *call,
                                const ferry_step_name *name) {
    ferry_error cause;
    if (method->relay && method->sequences.plan) {
        method->relay(method, call, name);
        return;
    }
    if (!method->sequences.plan) {
        ferry_fail(&cause, FERRY_FAILED_PRECONDITION,
                   "\"%s\" has no state, so it has no sequences; call it directly, or bind it "
                   "with %s",
                   method->name, ferry_option("state="));
        ferry_call_fail(call, &cause, NULL);
        return;
    }
    ferry_status status = call->takes_items
                              ? ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "a step is no stream")
                              : admit(method, call, &cause);
    ferry_sequences_add(&method->sequences, call, name, status == FERRY_OK ? NULL : &cause);
}

__attribute__((noinline)) static void dispatch_indirect(ferry_method *method, ferry_call *call) {
    if (!method->sequences.plan) {
        method->relay(method, call, NULL);
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_FAILED_PRECONDITION,
               "\"%s\" keeps a state for each sequence, so call it in one: client.%s.open()",
               method->name, method->name);
    ferry_call_fail(call, &cause, NULL);
}

void ferry_method_dispatch(ferry_method *method, ferry_call *call) {
    ferry_error cause;
    if (method->is_indirect) {
        dispatch_indirect(method, call);
    } else if (admit(method, call, &cause) != FERRY_OK) {
        ferry_call_fail(call, &cause, NULL);
    } else if (method->queue) {
        enqueue(method, call);
    } else {
        ferry_call_start(call, call->arrived_ns);
        method->run_inline(method->context, call);
    }
}

static _Thread_local ferry_batch *handled_batch;

ferry_batch *ferry_handled_batch(void) {
    return handled_batch;
}

void ferry_method_fail_batch(const ferry_method *method, ferry_batch *batch, ferry_error *cause) {
    if (cause->message[0] == '\0') {
        ferry_fail(cause, cause->code, "\"%s\" failed with %s", method->name,
                   ferry_status_name(cause->code));
    }
    ferry_batch_fail(batch, cause, NULL, NULL);
}

static void run_handler(const ferry_method *method, ferry_batch *batch) {
    ferry_value *result = NULL;
    ferry_error cause;
    cause.message[0] = '\0';
    cause.code = method->handler(method->context, ferry_batch_args(batch),
                                 ferry_batch_kwargs(batch), &result, &cause);
    if (cause.code == FERRY_OK) {
        ferry_batch_reply(batch, result, NULL);
        ferry_value_release(result);
    } else {
        ferry_method_fail_batch(method, batch, &cause);
    }
}

static void handle(const ferry_method *method, ferry_batch *batch) {
    handled_batch = batch;
    if (method->handler) {
        run_handler(method, batch);
    } else if (ferry_method_run_stream_handler(method, batch)) {
        batch = NULL;
    }
    handled_batch = NULL;
    ferry_batch_destroy(batch);
}

static void *run_thread(void *context) {
    const ferry_method *method = context;
    ferry_status status;
    do {
        ferry_batch *batch;
        status = ferry_queue_get(method->queue, method->max_wait_ns, FERRY_FOREVER, &batch, NULL);
        if (status == FERRY_OK) {
            handle(method, batch);
        }
    } while (status != FERRY_OUT_OF_RANGE);
    return NULL;
}

ferry_status ferry_method_start_threads(ferry_method *method, ferry_error *error) {
    ferry_watchdog_check(&method->watchdog, ferry_now_ns());
    if (method->thread_count > 0 && !method->threads) {
        method->threads = calloc(method->thread_count, sizeof *method->threads);
        if (!method->threads) {
            return ferry_fail_memory(error, "a method's threads");
        }
    }
    for (; method->started_thread_count < method->thread_count; method->started_thread_count++) {
        FERRY_TRY(ferry_thread_start("ferry-handler", run_thread, method,
                                     &method->threads[method->started_thread_count], error));
    }
    return FERRY_OK;
}

void ferry_method_join_threads(ferry_method *method) {
    while (method->started_thread_count > 0) {
        pthread_join(method->threads[--method->started_thread_count], NULL);
    }
}

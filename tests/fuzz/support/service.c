#include "service.h"

#include "frames.h"
#include "producer.h"
#include "rpc/server/server.h"

const char *const method_names[METHOD_COUNT] = {
#define METHOD_NAME(id, name) name,
    SERVICE_METHODS(METHOD_NAME)
#undef METHOD_NAME
};

static ferry_server *server;
static ferry_queue *queue;
static ferry_wait_list *parked;
static ferry_batch *held;
static bool is_paused;
static producer_counts streams;

static void echo(void *context, ferry_call *call) {
    ferry_call_reply(call, ferry_call_args(call));
}

static void park(void *context, ferry_call *call) {
    ferry_wait_list_park(parked, call);
}

static void refuse(void *context, ferry_call *call) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_ABORTED, "as asked");
    ferry_call_fail(call, &cause, ferry_call_args(call));
}

static void bind_inline(service_method method, ferry_inline_fn run) {
    require_ok(ferry_server_bind_inline(server, method_names[method], run, NULL, NULL, NULL));
}

// Takes over `signature`, which may be NULL.
static void bind_queue(service_method method, ferry_collate collate, ferry_value *signature) {
    ferry_method_options options = {.collate = collate,
                                    .max_pending = 8,
                                    .parameters = (const char *[]){"x", "y", "", NULL},
                                    .keeps_keywords = !signature,
                                    .signature = signature,
                                    .returns = signature};
    require_ok(ferry_server_bind_queue(server, method_names[method], queue, &options, NULL));
    ferry_value_release(signature);
}

// The echo of (x, state) gives x as the result, and keeps the state.
static void bind_steps(void) {
    ferry_value *initial = FERRY_MAP(TEXT("h"), VECTOR(1, 2), TEXT("n"), INT(0));
    ferry_method_options options = {
        .collate = FERRY_COLLATE_CONCAT,
        .max_pending = 8,
        .parameters = (const char *[]){"x", "state", NULL},
        .keeps_keywords = true,
        .state = &(ferry_state_options){.initial = initial, .max_sequences = 2}};
    require_ok(ferry_server_bind_queue(server, method_names[METHOD_STEP], queue, &options, NULL));
    ferry_value_release(initial);
}

ferry_server *service_open(void) {
    ferry_server_options options = {.max_message_bytes = FUZZ_MAX_MESSAGE_BYTES,
                                    .max_buffered_bytes = 256 * KIB};
    require_ok(ferry_server_create("127.0.0.1:0", &options, &server, NULL));
    require_ok(ferry_queue_create(3, &queue, NULL));
    require_ok(ferry_wait_list_create(&parked, NULL));
    bind_inline(METHOD_ECHO, echo);
    bind_inline(METHOD_PARK, park);
    bind_inline(METHOD_FAIL, refuse);
    require_ok(producer_bind(server, method_names[METHOD_STREAM], &streams,
                             &(ferry_method_options){.max_pending = 8}, NULL));
    bind_queue(METHOD_STACK, FERRY_COLLATE_STACK, NULL);
    bind_queue(METHOD_CONCAT, FERRY_COLLATE_CONCAT, NULL);
    bind_queue(METHOD_LIST, FERRY_COLLATE_LIST, NULL);
    bind_queue(METHOD_NONE, FERRY_COLLATE_NONE, NULL);
    bind_queue(METHOD_TYPED, FERRY_COLLATE_STACK,
               FERRY_TUPLE(ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(FERRY_ANY_LENGTH)),
                           ferry_spec_create(FERRY_DTYPE_FLOAT16, 0, NULL)));
    bind_steps();
    is_paused = false;
    server->state = FERRY_SERVER_RUNNING;
    return server;
}

void service_accept(ferry_link *link, const ferry_terms *client) {
    ferry_lock();
    server->primary->open(server, link, client);
    ferry_unlock();
}

static ferry_batch *next_batch(void) {
    ferry_batch *batch = NULL;
    return ferry_queue_get(queue, 0, 0, &batch, NULL) == FERRY_OK ? batch : NULL;
}

// Under FERRY_COLLATE_LIST the arguments are no list of rows, but the first of them is.
static void answer(ferry_batch *batch) {
    if (batch) {
        const ferry_value *args = ferry_batch_args(batch);
        const ferry_value *first = ferry_value_item(args, 0);
        bool is_rows = ferry_value_kind(first) == FERRY_KIND_LIST &&
                       ferry_value_count(first) == ferry_batch_size(batch);
        ferry_batch_reply(batch, is_rows ? first : args, NULL);
        ferry_batch_destroy(batch);
    }
}

static bool answer_parked(void *context, ferry_call *call) {
    echo(context, call);
    return true;
}

void service_act(fuzz_input *input) {
    ferry_batch *batch;
    switch (take_number(input, 1) % SERVICE_ACTION_COUNT) {
    case SERVICE_ANSWER_BATCHES:
        for (int count = 0; count < 4 && (batch = next_batch()); count++) {
            answer(batch);
        }
        break;
    case SERVICE_ANSWER_PARKED:
        ferry_wait_list_visit(parked, answer_parked, NULL);
        break;
    case SERVICE_HOLD_BATCH:
        batch = next_batch();
        answer(held);
        held = batch;
        break;
    case SERVICE_FAIL_BATCH:
        ferry_batch_destroy(next_batch());
        break;
    case SERVICE_PAUSE_OR_RESUME:
        if (is_paused) {
            ferry_queue_resume(queue);
        }
        is_paused = !is_paused && ferry_queue_pause(queue, 0, NULL) == FERRY_OK;
        break;
    default:
        require_ok(ferry_queue_set_batch_size(queue, ferry_queue_batch_size(queue) % 4 + 1, NULL));
    }
}

void service_close(void) {
    ferry_lock();
    ferry_server_stop(server, 0);
    ferry_unlock();
    answer(held);
    held = NULL;
    require(!next_batch() && ferry_wait_list_count(parked) == 0);
    require(server->budget.used.calls == 0 && server->budget.used.bytes == 0);
    require(server->references == 1);
    require(server->call_count == 0 && !server->peers.first && streams.open == 0);
    FERRY_LIST_EACH (node, &server->methods.list) {
        const ferry_method_stats *stats = &ferry_method_at(node)->stats;
        require(ferry_method_at(node)->sequences.open_count == 0);
        require(stats->pending == 0 && stats->streams == 0 && stats->listed_bytes == 0);
    }
    ferry_server_destroy(server);
    ferry_queue_release(queue);
    ferry_wait_list_destroy(parked);
}

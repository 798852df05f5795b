#include "caller.h"

#include "base/workers.h"
#include "frames.h"
#include "net/handshake/dialer.h"
#include "producer.h"

static struct caller {
    ferry_client *client;
    ferry_dialed_fn on_dialed;
    void *dial_context;
    ferry_future *latest[4];
    size_t submitted;
    size_t ended;
    ferry_sequence *sequence;
    ferry_stream *stream;
    int64_t unread_items;
    bool expects_lies;
    bool has_flooded;
} caller;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker gives these names.

__typeof__(ferry_dialer_start) __wrap_ferry_dialer_start;
ferry_dialer *__wrap_ferry_dialer_start(const ferry_address *address, const ferry_party *party,
                                        int64_t start_ns, ferry_dialed_fn on_dialed,
                                        void *context) {
    require(!caller.on_dialed);
    caller.on_dialed = on_dialed;
    caller.dial_context = context;
    return (ferry_dialer *)&caller;
}

__typeof__(ferry_dialer_cancel) __wrap_ferry_dialer_cancel;
void __wrap_ferry_dialer_cancel(ferry_dialer *dialer) {
    caller.on_dialed = NULL;
}

// With no sender's thread, the client sends a large queued call itself.
__typeof__(ferry_pool_submit) __wrap_ferry_pool_submit;
ferry_status __wrap_ferry_pool_submit(ferry_pool *pool, void (*work)(void *context), void *context,
                                      ferry_error *error) {
    return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no thread starts here");
}

// NOLINTEND(bugprone-reserved-identifier)

void caller_open(void) {
    caller = (struct caller){0};
    ferry_client_options options = {.max_message_bytes = FUZZ_MAX_MESSAGE_BYTES};
    require_ok(ferry_client_create("127.0.0.1:1", &options, &caller.client, NULL));
}

bool caller_is_dialing(void) {
    return caller.on_dialed;
}

void caller_connect(ferry_link *link, const ferry_terms *server) {
    ferry_dialed_fn on_dialed = caller.on_dialed;
    caller.on_dialed = NULL;
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAUTHENTICATED, "refused");
    ferry_lock_pin();
    on_dialed(caller.dial_context, link, server, &cause);
    ferry_lock_unpin();
}

void caller_expect_lies(void) {
    caller.expects_lies = true;
}

// `expected` may be NULL.
static void on_done(void *expected, ferry_future *future) {
    ferry_value *result = NULL;
    ferry_value *details = NULL;
    ferry_error error;
    ferry_status status = ferry_future_result(future, &result, &details, &error);
    if (status == FERRY_OK) {
        require(result &&
                (!expected || caller.expects_lies || ferry_value_equal(result, expected)));
    } else {
        require(status <= FERRY_UNAUTHENTICATED && error.code == status);
        require_plain_text(error.message);
    }
    // This reads every byte that they claim to have.
    ferry_value_release(ferry_value_copy(result ?: details ?: ferry_none_create()));
    ferry_value_release(result);
    ferry_value_release(details);
    ferry_value_release(expected);
    caller.ended++;
}

static void submit(const ferry_request *request, const ferry_value *expected) {
    ferry_future *future;
    if (ferry_client_submit(caller.client, request, &future, NULL) == FERRY_OK) {
        ferry_future **place = &caller.latest[caller.submitted++ % LENGTH(caller.latest)];
        ferry_future_release(*place);
        *place = future;
        require_ok(ferry_future_on_done(future, on_done, ferry_value_retain(expected), NULL));
    }
}

static void take_submit(fuzz_input *input) {
    service_method method = take_number(input, 1) % METHOD_COUNT;
    uint64_t flags = take_number(input, 1);
    size_t rows = take_number(input, 1) % 8;
    size_t row_bytes = take_number(input, 1) % 32 * KIB + 1;
    ferry_value *tensor = zeros_create(rows, row_bytes);
    memset(ferry_tensor_data(tensor), (int)caller.submitted + 1, rows * row_bytes);
    ferry_value *args = FERRY_TUPLE(tensor);
    ferry_value *kwargs = flags & SUBMIT_KEYWORDS ? FERRY_MAP(TEXT("y"), INT(1)) : NULL;
    ferry_request request = {.method = method_names[method],
                             .args = args,
                             .kwargs = kwargs,
                             .no_reply = flags & SUBMIT_NO_REPLY,
                             .no_wait = true};
    if (flags & SUBMIT_DEADLINE) {
        request.deadline_ns = ferry_deadline_after(FERRY_SECOND);
    }
    submit(&request, method <= METHOD_PARK && !request.no_reply ? args : NULL);
    ferry_value_release(args);
    ferry_value_release(kwargs);
}

void put_submit(stream *seed, service_method method, uint8_t flags, uint8_t rows, uint8_t row_kib) {
    PUT(seed, CALLER_SUBMIT, method, flags, rows, row_kib);
}

static void take_stream(fuzz_input *input) {
    ferry_stream_destroy(caller.stream);
    caller.stream = NULL;
    caller.unread_items = (int64_t)take_number(input, 1);
    ferry_value *args = producer_args(caller.unread_items, take_number(input, 1) % 32 * KIB, false);
    ferry_request request = {.method = method_names[METHOD_STREAM], .args = args, .no_wait = true};
    if (take_number(input, 1) & SUBMIT_DEADLINE) {
        request.deadline_ns = ferry_deadline_after(FERRY_SECOND);
    }
    ferry_client_stream(caller.client, &request, &caller.stream, NULL);
    ferry_value_release(args);
}

static void read_items(uint64_t count) {
    for (; caller.stream && count > 0 && ferry_stream_is_ready(caller.stream); count--) {
        ferry_value *item;
        ferry_error error;
        if (ferry_stream_next(caller.stream, &item, NULL, &error) != FERRY_OK) {
            require_plain_text(error.message);
        } else if (item) {
            caller.unread_items--;
            ferry_value_release(ferry_value_copy(item));
            ferry_value_release(item);
        } else {
            require(caller.unread_items == 0 || caller.expects_lies);
        }
    }
}

static void take_step(fuzz_input *input) {
    uint64_t flags = take_number(input, 1);
    size_t rows = take_number(input, 1) % 8;
    if (!caller.sequence || flags & STEP_REOPEN) {
        ferry_sequence_destroy(caller.sequence);
        require_ok(ferry_sequence_open(caller.client, &caller.sequence, NULL));
    }
    if (flags & (STEP_RESET | STEP_RESET_ROW)) {
        ferry_value *row = flags & STEP_RESET ? NULL : INT(1);
        require_ok(ferry_sequence_reset(caller.sequence, row, NULL));
        ferry_value_release(row);
    }
    ferry_value *x = zeros_create(rows, 1);
    memset(ferry_tensor_data(x), (int)caller.submitted + 1, rows);
    ferry_value *args = FERRY_TUPLE(x);
    submit(&(ferry_request){.method = method_names[METHOD_STEP],
                            .args = args,
                            .deadline_ns =
                                flags & SUBMIT_DEADLINE ? ferry_deadline_after(FERRY_SECOND) : 0,
                            .no_wait = true,
                            .sequence = caller.sequence},
           x);
    ferry_value_release(args);
}

void caller_act(fuzz_input *input) {
    ferry_future *future;
    switch (take_number(input, 1) % CALLER_ACTION_COUNT) {
    case CALLER_SUBMIT:
        take_submit(input);
        break;
    case CALLER_CANCEL:
        future = caller.latest[take_number(input, 1) % LENGTH(caller.latest)];
        if (future) {
            ferry_future_cancel(future);
            require(ferry_future_is_done(future));
        }
        break;
    case CALLER_FLOOD:
        for (int count = 0; count <= FERRY_FIRST_CREDIT_CALLS && !caller.has_flooded; count++) {
            submit(&(ferry_request){.method = method_names[METHOD_PARK], .no_wait = true}, NULL);
        }
        caller.has_flooded = true;
        break;
    case CALLER_STREAM:
        take_stream(input);
        break;
    case CALLER_STEP:
        take_step(input);
        break;
    case CALLER_READ:
        read_items(take_number(input, 1));
        break;
    default:
        ferry_lock();
        ferry_client_close(caller.client);
        ferry_unlock();
    }
}

void caller_close(void) {
    ferry_lock();
    ferry_client_close(caller.client);
    ferry_sequence_destroy(caller.sequence);
    ferry_client_destroy(caller.client);
    ferry_unlock();
    require(!caller.stream || ferry_stream_is_ready(caller.stream));
    ferry_stream_destroy(caller.stream);
    require(caller.ended == caller.submitted && !caller.on_dialed);
    for (size_t index = 0; index < LENGTH(caller.latest); index++) {
        ferry_future_release(caller.latest[index]);
    }
}

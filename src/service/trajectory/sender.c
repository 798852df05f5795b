#include "service/trajectory/sender.h"

#include "rpc/client/client.h"
#include "service/trajectory/trajectory.h"

// A message takes no further run once it has so much.
#define FULL_MESSAGE_BYTES (2 * FERRY_MIB)
#define FULL_MESSAGE_RUNS ((size_t)1024)

typedef struct kept_run {
    ferry_node node;
    size_t env;
    ferry_value *run;
} kept_run;

static kept_run *kept_at(const ferry_node *node) {
    return FERRY_OWNER(node, kept_run, node);
}

static void drop_first(ferry_list *runs) {
    kept_run *first = kept_at(ferry_list_pop(runs));
    ferry_value_release(first->run);
    free(first);
}

bool ferry_sender_add(ferry_sender *sender, size_t env, ferry_value *run) {
    kept_run *kept = run ? malloc(sizeof *kept) : NULL;
    if (!kept) {
        ferry_value_release(run);
        return false;
    }
    *kept = (kept_run){.env = env, .run = run};
    ferry_list_append(&sender->waiting, &kept->node);
    return true;
}

static size_t count_next_message(const ferry_sender *sender) {
    size_t count = 0;
    size_t size_bytes = 0;
    for (const ferry_node *node = sender->waiting.first;
         node && count < FULL_MESSAGE_RUNS && size_bytes < FULL_MESSAGE_BYTES; node = node->next) {
        count++;
        size_bytes += kept_at(node)->run->size;
    }
    return count;
}

static ferry_value *list_sent(const ferry_sender *sender) {
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, sender->sent_count);
    const ferry_node *node = sender->waiting.first;
    for (size_t index = 0; list && index < sender->sent_count; index++, node = node->next) {
        list->items[index] = ferry_value_retain(kept_at(node)->run);
    }
    return list;
}

// Counts the runs in the tails of the message's streams as it sets their `is_listed`, and puts them
// in `out_runs` unless that is NULL.
static size_t visit_tails(ferry_sender *sender, bool is_listed, ferry_value **out_runs) {
    size_t count = 0;
    const ferry_node *sent = sender->waiting.first;
    for (size_t left = sender->sent_count; left > 0; left--, sent = sent->next) {
        ferry_tail *tail = &sender->tails[kept_at(sent)->env];
        for (ferry_node *node = tail->runs.first; node && tail->is_listed != is_listed;
             node = node->next, count++) {
            if (out_runs) {
                out_runs[count] = ferry_value_retain(kept_at(node)->run);
            }
        }
        tail->is_listed = is_listed;
    }
    return count;
}

static ferry_value *list_tails(ferry_sender *sender) {
    if (!sender->sends_tails) {
        return ferry_none_create();
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, visit_tails(sender, true, NULL));
    visit_tails(sender, false, list ? list->items : NULL);
    return list;
}

static int64_t end_of(const kept_run *kept) {
    ferry_run_head head = ferry_run_head_of(kept->run);
    return head.first_step + head.step_count;
}

static void move_to_tail(ferry_sender *sender, kept_run *kept) {
    ferry_list *tail = &sender->tails[kept->env].runs;
    const ferry_windowing *windowing = sender->windowing;
    int64_t needed =
        ferry_run_head_of(kept->run).flags & FERRY_RUN_ENDS_EPISODE
            ? INT64_MAX
            : ferry_first_needed(windowing, ferry_next_window(windowing, end_of(kept)));
    ferry_list_append(tail, &kept->node);
    while (tail->first && end_of(kept_at(tail->first)) <= needed) {
        drop_first(tail);
    }
}

ferry_status ferry_fail_steps_lost(const char *cause, ferry_error *error) {
    return ferry_fail(error, FERRY_DATA_LOSS,
                      "%s. The writer's unsent steps and unfinished windows are lost, and its "
                      "next step begins a new episode",
                      cause);
}

// Takes over `reply`.
static ferry_status take_answer(ferry_sender *sender, ferry_status status, ferry_value *reply,
                                const ferry_error *cause, ferry_error *error) {
    size_t sent_count = sender->sent_count;
    sender->sent_count = 0;
    if (status == FERRY_INVALID_ARGUMENT) { // It would be refused again.
        return ferry_fail_steps_lost(cause->message, error);
    }
    if (status != FERRY_OK) {
        return ferry_fail_with(error, cause);
    }
    int64_t outcome = ferry_int_get(reply);
    if (reply->kind != FERRY_KIND_INT || outcome < FERRY_INSERT_RESTARTED ||
        (outcome == FERRY_INSERT_NEEDS_TAILS && sender->sends_tails)) {
        return ferry_service_fail_reply(sender->service, FERRY_TRAJECTORY_INSERT, reply, error);
    }
    ferry_value_release(reply);
    if (outcome == FERRY_INSERT_RESTARTED) {
        return ferry_fail_steps_lost("the replay buffer was restarted, and has only what it loaded",
                                     error);
    }
    sender->sends_tails = outcome == FERRY_INSERT_NEEDS_TAILS;
    sender->allowance = sender->sends_tails ? sender->allowance : outcome;
    for (; !sender->sends_tails && sent_count > 0; sent_count--) {
        move_to_tail(sender, kept_at(ferry_list_pop(&sender->waiting)));
    }
    return FERRY_OK;
}

// A local buffer answers at once. With a `deadline_ns` of 0, nothing waits.
static ferry_status send_next(ferry_sender *sender, int64_t deadline_ns, ferry_error *error) {
    ferry_service *service = sender->service;
    sender->sent_count = count_next_message(sender);
    ferry_service_args args =
        FERRY_ARGS(ferry_int_create(sender->incarnation), list_sent(sender), list_tails(sender),
                   ferry_bool_create(sender->is_closing || !service->client));
    if (!service->client) {
        ferry_value *reply = NULL;
        ferry_error cause;
        ferry_status status =
            ferry_service_call(service, FERRY_TRAJECTORY_INSERT, args, deadline_ns, &reply, &cause);
        return take_answer(sender, status, reply, &cause, error);
    }
    ferry_value *tuple = ferry_tuple_create(args.count, args.items);
    ferry_request request = {.method = service->bindings[FERRY_TRAJECTORY_INSERT].remote_name,
                             .args = tuple,
                             .deadline_ns = deadline_ns,
                             .no_wait = deadline_ns == 0};
    ferry_status status =
        tuple ? ferry_client_submit(service->client, &request, &sender->future, error)
              : ferry_fail_memory(error, "a message of steps");
    ferry_value_release(tuple);
    return status;
}

static void forget_message(ferry_sender *sender) {
    ferry_future_release(sender->future);
    sender->future = NULL;
}

static ferry_status await_answer(ferry_sender *sender, int64_t deadline_ns, ferry_error *error) {
    ferry_status status = ferry_future_wait(sender->future, deadline_ns, error);
    if (status != FERRY_OK) {
        return ferry_fail_wait(error, status,
                               sender->allowance == FERRY_ANY_ALLOWANCE || sender->is_closing
                                   ? "the replay buffer to take earlier steps"
                                   : "the replay buffer to take earlier steps, which it holds up "
                                     "until samples catch up with samples_per_insert");
    }
    ferry_value *reply = NULL;
    ferry_error cause;
    status = ferry_future_result(sender->future, &reply, NULL, &cause);
    forget_message(sender);
    return take_answer(sender, status, reply, &cause, error);
}

ferry_status ferry_sender_await_room(ferry_sender *sender, int64_t deadline_ns,
                                     ferry_error *error) {
    return sender->service->client || sender->allowance == FERRY_ANY_ALLOWANCE
               ? FERRY_OK
               : ferry_service_call(
                     sender->service, FERRY_TRAJECTORY_INSERT,
                     FERRY_ARGS(ferry_int_create(sender->incarnation), ferry_none_create()),
                     deadline_ns, NULL, error);
}

void ferry_sender_start(ferry_sender *sender, int64_t deadline_ns) {
    deadline_ns = sender->service->client ? 0 : deadline_ns;
    while (sender->waiting.first && !sender->future &&
           send_next(sender, deadline_ns, NULL) == FERRY_OK) {
    }
}

// Whether a message failed after this call had waited for its server in vain. The client's wait
// began with the message, and so somewhat before `began_ns`.
static bool has_given_up(const ferry_client *client, int64_t began_ns, const ferry_error *cause) {
    ferry_lock();
    bool was_refused = !client->subchannel.connection &&
                       (client->subchannel.dialer || client->subchannel.dial_error.code);
    ferry_unlock();
    return was_refused && !cause->may_have_run &&
           ferry_now_ns() - began_ns >= client->connect_timeout_ns / 2;
}

ferry_status ferry_sender_drain(ferry_sender *sender, int64_t deadline_ns, ferry_error *error) {
    // A message is sent again if it had an earlier deadline, and once if its connection broke. But
    // a server that is away is waited for only once.
    const ferry_client *client = sender->service->client;
    int64_t began_ns = client && sender->waiting.first ? ferry_now_ns() : 0;
    bool may_resend = client;
    while (sender->waiting.first) {
        if (deadline_ns == 0 && client && !sender->future) {
            return ferry_fail_wait(error, FERRY_DEADLINE_EXCEEDED, "the replay buffer");
        }
        bool is_old = sender->future;
        ferry_error cause;
        ferry_status status = is_old ? FERRY_OK : send_next(sender, deadline_ns, &cause);
        if (status == FERRY_OK && sender->future) {
            status = await_answer(sender, deadline_ns, &cause);
        }
        if (status == FERRY_UNAVAILABLE && may_resend && !has_given_up(client, began_ns, &cause)) {
            may_resend = false;
        } else if (status != FERRY_OK &&
                   !(status == FERRY_DEADLINE_EXCEEDED && is_old && !sender->future)) {
            return ferry_fail_with(error, &cause);
        }
    }
    return FERRY_OK;
}

void ferry_sender_close(ferry_sender *sender) {
    if (sender->future && !sender->is_closing && ferry_future_cancel(sender->future)) {
        ferry_future_result(sender->future, NULL, NULL, NULL); // So that it is not logged.
        forget_message(sender);
    }
    sender->is_closing = true;
}

size_t ferry_sender_count_steps(const ferry_sender *sender) {
    size_t count = 0;
    FERRY_LIST_EACH (node, &sender->waiting) {
        count += ferry_run_head_of(kept_at(node)->run).step_count;
    }
    return count;
}

void ferry_sender_clear(ferry_sender *sender) {
    forget_message(sender);
    while (sender->waiting.first) {
        drop_first(&sender->waiting);
    }
    for (size_t env = 0; sender->tails && env < sender->env_count; env++) {
        while (sender->tails[env].runs.first) {
            drop_first(&sender->tails[env].runs);
        }
    }
    free(sender->tails);
    *sender = (ferry_sender){0};
}

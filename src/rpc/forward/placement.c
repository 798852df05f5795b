// Which worker gets a call, and when.
//
// A suspect is a call that was in a worker when that died. It may be the cause, so a worker has one
// suspect at a time, other calls avoid that worker, and one worker is always left without.
#include "rpc/forward/forwarder.h"

// Credit that a sender's thread leaves over brings no event.
#define UNSENT_CHECK_NS FERRY_MILLISECOND

size_t ferry_forwarder_count_open(const ferry_forwarder *self) {
    size_t count = 0;
    FERRY_LIST_EACH (node, &self->workers) {
        count += ferry_worker_state_of(ferry_worker_at(node)) <= FERRY_WORKER_NOT_READY;
    }
    return count;
}

// The lowest is the best. UINT64_MAX takes no call.
static uint64_t rank_of(const ferry_worker *worker, const ferry_relay *relay) {
    const ferry_method *method = relay->method;
    ferry_worker_state state = ferry_worker_state_of(worker);
    if (state > FERRY_WORKER_NOT_READY) {
        return UINT64_MAX;
    }
    bool is_current = worker->methods == worker->forwarder->methods && !method->is_withdrawn;
    uint64_t lacks_method = !is_current && !ferry_map_find(worker->methods, method->name);
    return lacks_method << 62 | (uint64_t)(state != FERRY_WORKER_SERVING) << 61 |
           (uint64_t)(worker->suspect_count > 0) << 60 |
           (worker->unsent.count + worker->sent.count +
            (relay->sequence ? worker->sequences.count : 0));
}

static ferry_worker *choose(const ferry_forwarder *self, const ferry_relay *relay) {
    ferry_worker *best = NULL;
    uint64_t best_rank = UINT64_MAX;
    FERRY_LIST_EACH (node, &self->workers) {
        uint64_t rank = rank_of(ferry_worker_at(node), relay);
        if (rank < best_rank ||
            (best && rank == best_rank && ferry_worker_at(node)->chosen_at < best->chosen_at)) {
            best = ferry_worker_at(node);
            best_rank = rank;
        }
    }
    return best;
}

static ferry_worker *choose_for_suspect(const ferry_forwarder *self, const ferry_relay *relay) {
    ferry_worker *best = choose(self, relay);
    if (!best || best->suspect_count > 0) {
        return NULL;
    }
    FERRY_LIST_EACH (node, &self->workers) {
        const ferry_worker *other = ferry_worker_at(node);
        if (other != best && other->suspect_count == 0 &&
            ferry_worker_state_of(other) <= ferry_worker_state_of(best)) {
            return best;
        }
    }
    return relay->may_take_last && ferry_forwarder_count_open(self) == 1 ? best : NULL;
}

// What the client would have to queue, it would copy.
static bool can_send(const ferry_worker *worker) {
    const ferry_client *client = worker->client;
    return client && !client->backlog.first && !client->has_sender &&
           ferry_subchannel_has_credit(&client->subchannel);
}

FERRY_PINNED static void assign(ferry_relay *relay, ferry_worker *worker) {
    ferry_forwarder *self = worker->forwarder;
    worker->chosen_at = ++self->choice_count;
    relay->worker = ferry_worker_retain(worker);
    worker->suspect_count += relay->call->runs_alone;
    if (relay->sequence) {
        ferry_relayed_sequence_settle(relay->sequence, worker);
    }
    ferry_node_unlink(&relay->node);
    ferry_list_append(&worker->unsent, &relay->node);
    bool goes_now = worker->unsent.count == 1 && can_send(worker);
    if (!goes_now || worker->is_draining) {
        ferry_forwarder_review(self);
    }
    if (goes_now) {
        ferry_relay_send(relay);
    }
}

static ferry_worker *find_worker(const ferry_forwarder *self, const ferry_relay *relay) {
    if (relay->call->runs_alone) {
        return choose_for_suspect(self, relay);
    }
    ferry_worker *home = relay->sequence ? ferry_relayed_sequence_worker(relay->sequence) : NULL;
    return home ?: choose(self, relay);
}

void ferry_relay_place(ferry_relay *relay) {
    ferry_forwarder *self = ferry_mirror_of(relay->method)->forwarder;
    ferry_list *list = relay->call->runs_alone ? &self->suspects : &self->waiting;
    // The steps of a draining worker go on while other calls wait for its successor.
    const ferry_node *before = relay->in_sequence.previous;
    bool may_pass =
        !list->first ||
        (relay->sequence && (!before || FERRY_OWNER(before, ferry_relay, in_sequence)->worker));
    ferry_worker *worker = may_pass ? find_worker(self, relay) : NULL;
    if (worker) {
        assign(relay, worker);
        return;
    }
    relay->waiting_since_ns = ferry_now_ns();
    ferry_list_append(list, &relay->node);
    ferry_forwarder_review(self);
}

FERRY_PINNED static void give_up(const ferry_forwarder *self, ferry_relay *relay) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "%s within %g s",
               relay->call->runs_alone
                   ? "a worker was lost while it had the call, and none could be spared for it"
                   : "the server had no worker for the call",
               (double)self->wait_timeout_ns / FERRY_SECOND);
    ferry_relay_fail(relay, &cause);
}

// Returns when the first that is left has waited enough.
FERRY_PINNED static int64_t place_list(ferry_forwarder *self, ferry_list *list) {
    while (list->first) {
        ferry_relay *relay = ferry_relay_at(list->first);
        ferry_worker *worker = find_worker(self, relay);
        int64_t due_ns = ferry_time_add(relay->waiting_since_ns, self->wait_timeout_ns);
        if (worker) {
            assign(relay, worker);
        } else if (ferry_now_ns() >= due_ns) {
            give_up(self, relay);
        } else {
            return due_ns;
        }
    }
    return FERRY_FOREVER;
}

// A step stays. That of a lost worker has ended with its sequence.
FERRY_PINNED static void send_or_move(ferry_worker *worker) {
    bool is_open = ferry_worker_state_of(worker) <= FERRY_WORKER_NOT_READY;
    for (size_t left = is_open ? 0 : worker->unsent.count; left > 0 && worker->unsent.first;
         left--) {
        ferry_relay *relay = ferry_relay_at(ferry_list_rotate(&worker->unsent));
        if (!relay->sequence) {
            ferry_relay_detach(relay);
            relay->waiting_since_ns = ferry_now_ns();
            ferry_forwarder *self = worker->forwarder;
            ferry_list_append(relay->call->runs_alone ? &self->suspects : &self->waiting,
                              &relay->node);
        }
    }
    while (worker->unsent.first && can_send(worker)) {
        ferry_relay_send(ferry_relay_at(worker->unsent.first));
    }
}

int64_t ferry_forwarder_place_all(ferry_forwarder *self) {
    FERRY_LIST_EACH (node, &self->workers) {
        send_or_move(ferry_worker_at(node));
    }
    int64_t due_ns = place_list(self, &self->suspects);
    int64_t other_due_ns = place_list(self, &self->waiting);
    FERRY_LIST_EACH (node, &self->workers) {
        if (ferry_worker_at(node)->unsent.first) {
            due_ns = FERRY_MIN(due_ns, ferry_deadline_after(UNSENT_CHECK_NS));
        }
    }
    return FERRY_MIN(due_ns, other_due_ns);
}

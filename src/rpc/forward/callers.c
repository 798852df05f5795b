// What a parent keeps of a client between its calls: which worker has each of its sequences, and
// whether the workers hold its calls back. The workers check and order the steps.
#include "rpc/forward/forwarder.h"
#include "value/collate/collate.h"

// It is in its peer's slot from its first step or its first congestion.
typedef struct caller {
    ferry_sequence_keeper keeper;
    ferry_forwarder *forwarder;
    ferry_peer *peer;
    ferry_table sequences_by_id;
    ferry_list sequences;
    ferry_task reading_task; // In the peer's list while that is congested.
} caller;

// It is open while it has a step, or its worker may have a state for it.
struct ferry_relayed_sequence {
    caller *owner;
    ferry_method *method;
    ferry_value *id;
    ferry_slot slot;
    ferry_node in_caller;
    ferry_worker *worker;
    ferry_node in_worker;
    ferry_list steps;
    bool has_state;
};

FERRY_PINNED static void tell(ferry_worker *worker, uint64_t serial, ferry_caller_event event,
                              const ferry_value *id) {
    ferry_worker_tell(worker, FERRY_METHOD_CALLER,
                      FERRY_TUPLE(ferry_int_create((int64_t)serial), ferry_int_create(event),
                                  ferry_value_retain(id) ?: ferry_none_create()));
}

FERRY_PINNED static void tell_all(const ferry_forwarder *forwarder, uint64_t serial,
                                  ferry_caller_event event) {
    FERRY_LIST_EACH (node, &forwarder->workers) {
        tell(ferry_worker_at(node), serial, event, NULL);
    }
}

// Newest step first, so that none starts because the one before it has gone.
FERRY_PINNED static void close_sequence(ferry_relayed_sequence *self, const ferry_error *cause) {
    uint64_t serial = ferry_peer_serial(self->owner->peer);
    ferry_table_remove(&self->owner->sequences_by_id, &self->slot);
    ferry_node_unlink(&self->in_caller);
    ferry_node_unlink(&self->in_worker);
    self->method->sequences.open_count--;
    while (self->steps.last) {
        ferry_relay *step = FERRY_OWNER(self->steps.last, ferry_relay, in_sequence);
        ferry_node_unlink(&step->in_sequence);
        ferry_call_cancel(step->call, cause);
    }
    if (self->worker) {
        ferry_forwarder_review(self->worker->forwarder);
        tell(self->worker, serial, FERRY_CALLER_ENDS_SEQUENCE, self->id);
    }
    ferry_worker_release(self->worker);
    ferry_value_release(self->id);
    free(self);
}

FERRY_PINNED static void close_as_asked(ferry_relayed_sequence *self) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_CANCELLED, "the sequence was closed");
    close_sequence(self, &cause);
}

void ferry_worker_close_sequences(ferry_worker *worker) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_FAILED_PRECONDITION,
               "worker %s was lost, and the sequence's state with it", worker->name);
    while (worker->sequences.first) {
        close_sequence(FERRY_OWNER(worker->sequences.first, ferry_relayed_sequence, in_worker),
                       &cause);
    }
}

// With a NULL `name`, any method's. A method may have been withdrawn since the sequence opened.
static ferry_relayed_sequence *find(const ferry_peer *peer, const char *name,
                                    const ferry_value *id) {
    caller *owner = (caller *)ferry_peer_state(peer, &ferry_sequence_keeper_tag);
    ferry_slot *slot =
        owner ? ferry_table_find(&owner->sequences_by_id, ferry_leaf_hash(id)) : NULL;
    for (; slot; slot = ferry_table_find_next(slot)) {
        ferry_relayed_sequence *found = FERRY_OWNER(slot, ferry_relayed_sequence, slot);
        if ((!name || strcmp(found->method->name, name) == 0) && ferry_value_equal(found->id, id)) {
            return found;
        }
    }
    return NULL;
}

static void end_sequences(ferry_peer *peer, const ferry_value *id) {
    ferry_lock_pin();
    for (ferry_relayed_sequence *found; (found = find(peer, NULL, id));) {
        close_as_asked(found);
    }
    ferry_lock_unpin();
}

static void on_reading(ferry_task *task) {
    const caller *self = FERRY_OWNER(task, caller, reading_task);
    ferry_lock_pin();
    tell_all(self->forwarder, ferry_peer_serial(self->peer), FERRY_CALLER_READING);
    ferry_lock_unpin();
}

FERRY_PINNED static void on_peer_gone(void *context) {
    caller *self = context;
    while (self->sequences.first) {
        close_as_asked(FERRY_OWNER(self->sequences.first, ferry_relayed_sequence, in_caller));
    }
    tell_all(self->forwarder, ferry_peer_serial(self->peer), FERRY_CALLER_GONE);
    ferry_table_clear(&self->sequences_by_id);
    free(self);
}

static ferry_status find_caller(ferry_forwarder *forwarder, ferry_peer *peer, caller **out_caller,
                                ferry_error *error) {
    *out_caller = ferry_peer_state(peer, &ferry_sequence_keeper_tag);
    if (*out_caller) {
        return FERRY_OK;
    }
    caller *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a client's sequences");
    }
    *self = (caller){.keeper.end = end_sequences,
                     .forwarder = forwarder,
                     .peer = peer,
                     .reading_task.run = on_reading};
    ferry_status status =
        ferry_peer_set_state(peer, &ferry_sequence_keeper_tag, self, on_peer_gone, error);
    if (status != FERRY_OK) {
        free(self);
        return status;
    }
    *out_caller = self;
    return FERRY_OK;
}

// Without memory the calls go on, and the budget refuses their replies.
void ferry_worker_hold_back(ferry_worker *worker, ferry_peer *peer) {
    caller *self = NULL;
    if (find_caller(worker->forwarder, peer, &self, NULL) != FERRY_OK) {
        return;
    }
    if (!self->reading_task.node.list) {
        ferry_list_append(&peer->held_back, &self->reading_task.node);
    }
    tell(worker, ferry_peer_serial(peer), FERRY_CALLER_CONGESTED, NULL);
}

static ferry_status open_sequence(ferry_relay *relay, ferry_relayed_sequence **out_sequence,
                                  ferry_error *error) {
    ferry_method *method = relay->method;
    FERRY_TRY(ferry_sequences_check_opening(&method->sequences, &relay->step, error));
    caller *owner = NULL;
    FERRY_TRY(find_caller(ferry_mirror_of(method)->forwarder, relay->call->peer, &owner, error));
    ferry_relayed_sequence *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a sequence");
    }
    *self = (ferry_relayed_sequence){
        .owner = owner, .method = method, .id = ferry_value_retain(relay->step.id)};
    ferry_list_append(&owner->sequences, &self->in_caller);
    ferry_table_insert(&owner->sequences_by_id, &self->slot, ferry_leaf_hash(self->id));
    method->sequences.open_count++;
    *out_sequence = self;
    return FERRY_OK;
}

// One that starts over needs nothing of a worker that is on its way out.
static bool has_to_move(const ferry_relayed_sequence *self, const ferry_step_name *step) {
    return step->is_first && step->previous == 0 && !self->steps.first && self->worker &&
           ferry_worker_state_of(self->worker) > FERRY_WORKER_NOT_READY;
}

ferry_status ferry_relay_join_sequence(ferry_relay *relay, const ferry_step_name *step,
                                       ferry_error *error) {
    relay->step = *step;
    relay->step.id = ferry_value_retain(step->id);
    relay->step.resets = ferry_value_retain(step->resets);
    ferry_relayed_sequence *self = find(relay->call->peer, relay->method->name, step->id);
    if (self && has_to_move(self, step)) {
        close_as_asked(self);
        self = NULL;
    }
    if (!self) {
        FERRY_TRY(open_sequence(relay, &self, error));
    }
    relay->sequence = self;
    ferry_list_append(&self->steps, &relay->in_sequence);
    return FERRY_OK;
}

void ferry_relay_leave_sequence(ferry_relay *relay, bool has_succeeded) {
    ferry_relayed_sequence *self = relay->sequence;
    relay->sequence = NULL;
    if (!relay->in_sequence.list) {
        return; // The sequence is being closed.
    }
    ferry_node_unlink(&relay->in_sequence);
    self->has_state = has_succeeded || (self->has_state && !relay->call->has_started);
    if (!self->steps.first && !self->has_state) {
        close_as_asked(self);
    }
}

ferry_worker *ferry_relayed_sequence_worker(const ferry_relayed_sequence *sequence) {
    return sequence->worker;
}

void ferry_relayed_sequence_settle(ferry_relayed_sequence *sequence, ferry_worker *worker) {
    if (!sequence->worker) {
        sequence->worker = ferry_worker_retain(worker);
        ferry_list_append(&worker->sequences, &sequence->in_worker);
    }
}

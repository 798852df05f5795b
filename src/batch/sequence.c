// A sequence belongs to a peer, and holds its state and its steps in their order of arrival. Only
// the first step is in the queue, with the state among its arguments, so the queue joins and cuts
// states like any other value and knows nothing of sequences.
//
// A step stands between its call and the frontend: the call's table is replaced by one that sees
// the answer first. That is where the new state is taken out of the result, and the next step
// begins. So a call that is no step pays nothing.
//
// The state moves on only once the reply has been sent. A handler may have changed it in place, so
// a step that fails after it started takes the state with it. A sequence is open only while it has
// a state or a step.
#include "batch/sequence.h"

#include "base/table.h"
#include "call/peer.h"
#include "value/collate/collate.h"
#include "value/spec.h"

#include <assert.h>

// A larger state is copied without the lock.
#define MAX_LOCKED_COPY_BYTES (256 * FERRY_KIB)

// One peer's sequences.
typedef struct holdings {
    ferry_table by_id;
    ferry_list list;
} holdings;

// Stands for a state that the handler keeps.
typedef struct state_key {
    size_t references;
    int64_t key;
} state_key;

typedef struct sequence {
    size_t references; // One while it is open, and one for each step.
    ferry_sequences *home;
    ferry_node in_holdings; // While it is open.
    ferry_slot slot;
    ferry_value *id;
    ferry_list steps;
    ferry_state state;
    state_key *key;
    uint64_t done_number;    // Of the step that left the state, or 0.
    uint64_t counted_number; // If its steps have no numbers, the latest that it gave. Or else 0.
    bool is_advancing;
} sequence;

// Lives as long as its call. While it is in its sequence's list, it holds a reference to that.
typedef struct step {
    ferry_call_ops ops;
    const ferry_call_ops *frontend;
    ferry_call *call;
    ferry_value *args; // These three are the call's own, which lack the state.
    ferry_value *kwargs;
    const ferry_value *returns;
    sequence *sequence;
    ferry_node node;
    ferry_step_name name; // It owns the resets, and has no id.
    bool has_begun;
    size_t rows;
    state_key *key;
} step;

static const char holdings_tag;
const char ferry_sequence_keeper_tag = 0;

static step *step_of(const ferry_call *call) {
    return FERRY_OWNER((ferry_call_ops *)call->frontend, step, ops);
}

static step *step_at(const ferry_node *node) {
    return FERRY_OWNER(node, step, node);
}

static void release_key(const ferry_state_plan *plan, state_key *key) {
    if (key && --key->references == 0) {
        ferry_lock_pin();
        plan->forget(plan->context, key->key);
        ferry_lock_unpin();
        free(key);
    }
}

static void drop_state(sequence *self) {
    ferry_value_release(self->state.value);
    release_key(self->home->plan, self->key);
    self->state.value = NULL;
    self->key = NULL;
    self->done_number = 0;
}

static void release_sequence(sequence *self) {
    if (--self->references == 0) {
        ferry_value_release(self->id);
        free(self);
    }
}

static void close_sequence(sequence *self) {
    assert(self->in_holdings.list);
    ferry_table_remove(&FERRY_OWNER(self->in_holdings.list, holdings, list)->by_id, &self->slot);
    ferry_node_unlink(&self->in_holdings);
    self->home->open_count--;
    drop_state(self);
    while (self->steps.last) {
        ferry_call *call = step_at(self->steps.last)->call;
        ferry_node_unlink(self->steps.last);
        ferry_error cause;
        ferry_fail(&cause, FERRY_CANCELLED, "the sequence was closed");
        ferry_call_cancel(call, &cause);
        ferry_call_release(call);
    }
    release_sequence(self);
}

static ferry_status fail_out_of_turn(const ferry_sequences *home, ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                      "\"%s\" does not have the state that this step continues from: an earlier "
                      "step failed, the method was replaced, or the sequence has ended or never "
                      "started on this connection",
                      home->method_name);
}

// Gives the step the key of its sequence, or a new one.
static ferry_status take_key(step *self, bool starts_over, ferry_error *error) {
    static int64_t key_count;
    self->key = starts_over ? malloc(sizeof *self->key) : self->sequence->key;
    if (!self->key) {
        return ferry_fail_memory(error, "a sequence's state");
    }
    if (starts_over) {
        *self->key = (state_key){.key = ++key_count};
    }
    self->key->references++;
    return FERRY_OK;
}

// Puts the state that the step starts from among its call's arguments.
static ferry_status give_state(step *self, ferry_error *error) {
    const sequence *owner = self->sequence;
    const ferry_state_plan *plan = owner->home->plan;
    const ferry_step_name *name = &self->name;
    if (name->previous == 0 ? !name->is_first : name->previous != owner->done_number) {
        return fail_out_of_turn(owner->home, error);
    }
    const ferry_state *before = name->is_first ? NULL : &owner->state;
    ferry_state state = {0};
    bool starts_over;
    FERRY_TRY(ferry_state_count_rows(plan, owner->home->rule, self->call, &self->rows, error));
    FERRY_TRY(
        ferry_state_prepare(plan, before, self->rows, name->resets, &state, &starts_over, error));
    if (plan->forget) {
        FERRY_TRY(take_key(self, starts_over, error));
        state.value = FERRY_TUPLE(ferry_int_create(self->key->key));
    }
    ferry_status status = state.value ? ferry_state_insert(plan, state.value, self->call, error)
                                      : ferry_fail_memory(error, "a sequence's state");
    ferry_value_release(state.value);
    self->returns = self->call->returns;
    self->call->returns = self->returns ? plan->handler_returns : NULL;
    return status;
}

// Begins the first step, and closes a sequence that has nothing left. A step that fails comes back
// here, so a long line of them is a loop and not a recursion.
static void advance(sequence *self) {
    if (self->is_advancing) {
        return;
    }
    self->is_advancing = true;
    self->references++;
    while (self->steps.first && !step_at(self->steps.first)->has_begun) {
        step *first = step_at(self->steps.first);
        ferry_call *call = ferry_call_retain(first->call);
        first->has_begun = true;
        ferry_error cause;
        if (give_state(first, &cause) == FERRY_OK) {
            self->home->put(self->home, call);
        } else {
            ferry_call_fail(call, &cause, NULL);
        }
        ferry_call_release(call);
    }
    self->is_advancing = false;
    bool can_continue = self->done_number != 0 && self->done_number >= self->counted_number;
    if (self->in_holdings.list && !self->steps.first && !can_continue) {
        close_sequence(self);
    }
    release_sequence(self);
}

// For a call that is complete, and which its claimer keeps alive.
static void leave(step *self) {
    if (self->node.list) {
        ferry_node_unlink(&self->node);
        ferry_call_release(self->call);
        ferry_lock_pin();
        advance(self->sequence);
        ferry_lock_unpin();
    }
}

// Takes over `value`.
static void commit(const step *self, ferry_value *value) {
    sequence *owner = self->sequence;
    if (!self->node.list) {
        ferry_value_release(value);
        return;
    }
    if (self->key) {
        self->key->references++;
    }
    drop_state(owner);
    owner->state = (ferry_state){value, self->rows};
    owner->key = self->key;
    owner->done_number = self->name.number;
}

static ferry_status send_result(const step *self, const ferry_value *result, ferry_error *error) {
    ferry_value *converted = NULL;
    bool is_checked = !self->returns || self->call->returns || self->call->returns_are_hints;
    self->call->returns = self->returns;
    ferry_status status =
        is_checked ? FERRY_OK
                   : ferry_value_conform(result, self->returns, "result", &converted, error);
    if (status == FERRY_OK) {
        status = self->frontend->reply(self->call, converted ?: result, error);
    }
    ferry_value_release(converted);
    return status;
}

static ferry_status reply(ferry_call *call, const ferry_value *answer, ferry_error *error) {
    step *self = step_of(call);
    const ferry_state_plan *plan = self->sequence->home->plan;
    ferry_value *result = NULL;
    ferry_value *state = NULL;
    bool is_large = plan->row_bytes * self->rows > MAX_LOCKED_COPY_BYTES;
    bool was_suspended = is_large && ferry_lock_suspend();
    ferry_status status = ferry_state_extract(plan, answer, self->rows, &result, &state, error);
    ferry_lock_resume(was_suspended);
    if (status != FERRY_OK) {
        return status;
    }
    status = send_result(self, result, error);
    ferry_value_release(result);
    if (status != FERRY_OK) {
        ferry_value_release(state);
        return status;
    }
    commit(self, state);
    leave(self);
    return FERRY_OK;
}

FERRY_PINNED static void fail(ferry_call *call, const ferry_error *cause,
                              const ferry_value *details) {
    step *self = step_of(call);
    if (self->node.list && call->has_started) {
        drop_state(self->sequence);
    }
    self->frontend->fail(call, cause, details);
    leave(self);
}

static void destroy(ferry_call *call) {
    step *self = step_of(call);
    release_key(self->sequence->home->plan, self->key);
    release_sequence(self->sequence);
    ferry_value_release(self->args);
    ferry_value_release(self->kwargs);
    ferry_value_release((ferry_value *)self->name.resets);
    call->frontend = self->frontend;
    free(self);
    call->frontend->destroy(call);
}

const ferry_value *ferry_call_without_state(const ferry_call *call,
                                            const ferry_value **out_kwargs) {
    bool is_step = call->frontend->destroy == destroy;
    *out_kwargs = is_step ? step_of(call)->kwargs : call->kwargs;
    return is_step ? step_of(call)->args : call->args;
}

static void on_peer_gone(void *context) {
    holdings *held = context;
    while (held->list.first) {
        close_sequence(FERRY_OWNER(held->list.first, sequence, in_holdings));
    }
    ferry_table_clear(&held->by_id);
    free(held);
}

// With a NULL `home`, any method's.
static sequence *find(const ferry_peer *peer, const ferry_sequences *home, const ferry_value *id) {
    holdings *held = ferry_peer_state(peer, &holdings_tag);
    ferry_slot *slot = held ? ferry_table_find(&held->by_id, ferry_leaf_hash(id)) : NULL;
    for (; slot; slot = ferry_table_find_next(slot)) {
        sequence *found = FERRY_OWNER(slot, sequence, slot);
        if ((!home || found->home == home) && ferry_value_equal(found->id, id)) {
            return found;
        }
    }
    return NULL;
}

static ferry_status find_holdings(ferry_peer *peer, holdings **out_held, ferry_error *error) {
    *out_held = ferry_peer_state(peer, &holdings_tag);
    if (*out_held) {
        return FERRY_OK;
    }
    holdings *held = calloc(1, sizeof *held);
    ferry_status status = held
                              ? ferry_peer_set_state(peer, &holdings_tag, held, on_peer_gone, error)
                              : ferry_fail_memory(error, "a client's sequences");
    if (status != FERRY_OK) {
        free(held);
        return status;
    }
    *out_held = held;
    return FERRY_OK;
}

ferry_status ferry_sequences_check_opening(const ferry_sequences *sequences,
                                           const ferry_step_name *name, ferry_error *error) {
    if (!name->is_first) {
        return fail_out_of_turn(sequences, error);
    }
    if (sequences->open_count >= sequences->plan->max_sequences) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "\"%s\" has its limit of %zu open sequences; close some, or raise %s",
                          sequences->method_name, sequences->plan->max_sequences,
                          ferry_option("max_sequences"));
    }
    return FERRY_OK;
}

static ferry_status open_sequence(ferry_sequences *home, ferry_peer *peer,
                                  const ferry_step_name *name, sequence **out_sequence,
                                  ferry_error *error) {
    FERRY_TRY(ferry_sequences_check_opening(home, name, error));
    holdings *held;
    FERRY_TRY(find_holdings(peer, &held, error));
    sequence *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a sequence");
    }
    *self = (sequence){.references = 1, .home = home, .id = ferry_value_retain(name->id)};
    ferry_list_append(&held->list, &self->in_holdings);
    ferry_table_insert(&held->by_id, &self->slot, ferry_leaf_hash(name->id));
    home->open_count++;
    *out_sequence = self;
    return FERRY_OK;
}

// Numbers a step that came without. The last one uses up two numbers, so that none follows it.
static void count_step(sequence *self, ferry_step_name *name) {
    name->previous = name->is_first ? 0 : self->counted_number;
    name->number = ++self->counted_number;
    self->counted_number += name->is_last;
}

static ferry_status append_step(sequence *owner, ferry_call *call, ferry_step_name name,
                                ferry_error *error) {
    step *self = malloc(sizeof *self);
    // The sender could rewrite them between their check and their use.
    ferry_value *resets = self && name.resets ? ferry_value_own(name.resets) : NULL;
    if (!self || (name.resets && !resets)) {
        free(self);
        return ferry_fail_memory(error, "a step");
    }
    name.id = NULL;
    name.resets = resets;
    *self = (step){.ops = *call->frontend,
                   .frontend = call->frontend,
                   .call = ferry_call_retain(call),
                   .args = ferry_value_retain(call->args),
                   .kwargs = ferry_value_retain(call->kwargs),
                   .sequence = owner,
                   .name = name};
    self->ops.reply = reply;
    self->ops.fail = fail;
    self->ops.destroy = destroy;
    call->frontend = &self->ops;
    owner->references++;
    ferry_list_append(&owner->steps, &self->node);
    return FERRY_OK;
}

void ferry_sequences_add(ferry_sequences *sequences, ferry_call *call, const ferry_step_name *name,
                         const ferry_error *refusal) {
    ferry_error cause;
    sequence *owner = find(call->peer, sequences, name->id);
    if (!owner && (refusal || open_sequence(sequences, call->peer, name, &owner, &cause))) {
        ferry_call_fail(call, refusal ?: &cause, NULL);
        return;
    }
    ferry_step_name numbered = *name;
    if (name->number == 0) {
        count_step(owner, &numbered);
    }
    ferry_lock_pin();
    owner->references++;
    if (refusal || append_step(owner, call, numbered, &cause) != FERRY_OK) {
        ferry_call_fail(call, refusal ?: &cause, NULL);
    }
    advance(owner);
    release_sequence(owner);
    ferry_lock_unpin();
}

void ferry_sequences_end(ferry_peer *peer, const ferry_value *id) {
    const ferry_sequence_keeper *keeper = ferry_peer_state(peer, &ferry_sequence_keeper_tag);
    if (keeper) {
        keeper->end(peer, id);
    }
    for (sequence *found; (found = find(peer, NULL, id));) {
        close_sequence(found);
    }
}

void ferry_sequences_end_all(const ferry_sequences *sequences, ferry_peer *peer) {
    holdings *held = sequences->open_count > 0 ? ferry_peer_state(peer, &holdings_tag) : NULL;
    for (size_t count = held ? held->list.count : 0; count > 0 && held->list.first; count--) {
        sequence *found = FERRY_OWNER(ferry_list_rotate(&held->list), sequence, in_holdings);
        if (found->home == sequences) {
            close_sequence(found);
        }
    }
}

// The client's side of a sequence.
//
// Each step has a number that is never used again, and names the step whose state it continues
// from. The server runs it only if that is the last one that succeeded there. So whatever the
// client believes, no step runs from another state than the one that it names. What is kept here
// decides which state to name, and refuses a step early when there is none.
//
// After a failure that did not run, the next step names the same state as the failed one did. That
// skips a step, so it waits until the program has seen a failure.
#include "rpc/client/sequence.h"

#include "value/codec.h"
#include "value/collate/row_set.h"

typedef struct row_reset {
    ferry_node node;
    ferry_value *set;
} row_reset;

typedef struct resets {
    bool is_whole;
    ferry_list rows;
} resets;

// Lives until it succeeds, or its failure is forgotten.
struct ferry_step {
    ferry_sequence *sequence;
    ferry_future *future;
    ferry_node node; // Until it ends.
    uint64_t number;
    uint64_t previous;
    resets carried;
    uint64_t failure_number; // Once it has failed, the number of the step that caused that.
    bool has_failed_there;   // The server said so, and so runs no step that continues from it.
    bool is_doomed;          // A step before it failed while it was with its sender.
    bool may_run;            // Although it is doomed.
};

struct ferry_sequence {
    size_t references; // The owner's, and one for each step.
    ferry_client
        *client; // Holds a reference, until the sequence is closed and its steps have ended.
    uint64_t id;
    bool is_closed;
    ferry_list steps; // That have not ended.
    uint64_t last_number;
    uint64_t order_key;  // Of its last step that had one, which its end must not pass.
    uint64_t tip;        // The step that the next one continues from, or 0 at the start.
    ferry_node home;     // In the subchannel whose connection has its state, while that is open.
    unsigned generation; // Of the process in which it was last used.
    resets pending;
    const char *loss;        // Why there is no state to continue from, or NULL.
    uint64_t unseen_failure; // The number of a step whose failure nobody has read, or 0.
    char *failure;           // The message of the latest step that failed by itself, or NULL.
    bool has_sender;         // A thread is between numbering a step and sending it.
    ferry_step *sent_step;   // That step, until it ends.
    ferry_condition sent;
};

static ferry_step *step_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_step, node);
}

static void clear_resets(resets *self) {
    while (self->rows.first) {
        row_reset *reset = FERRY_OWNER(ferry_list_pop(&self->rows), row_reset, node);
        ferry_value_release(reset->set);
        free(reset);
    }
    self->is_whole = false;
}

// Empties `from`. Rows that were reset before a whole reset no longer matter.
static void move_resets(resets *from, resets *later) {
    while (from->rows.first && !later->is_whole) {
        ferry_list_append(&later->rows, ferry_list_pop(&from->rows));
    }
    later->is_whole |= from->is_whole;
    clear_resets(from);
}

static void release(ferry_sequence *self) {
    if (--self->references == 0) {
        clear_resets(&self->pending);
        free(self->failure);
        free(self);
    }
}

static ferry_subchannel *home_of(const ferry_sequence *self) {
    return self->home.list ? FERRY_OWNER(self->home.list, ferry_subchannel, sequences) : NULL;
}

// Frees the state that the server has. `next` may be NULL.
static void move_home(ferry_sequence *self, ferry_subchannel *next) {
    ferry_subchannel *home = home_of(self);
    ferry_node_unlink(&self->home);
    if (next) {
        ferry_list_append(&next->sequences, &self->home);
    }
    if (home) {
        ferry_client_update(home->client);
        ferry_connection_send_frame(
            home->connection, self->order_key,
            (ferry_frame){.type = FERRY_FRAME_END_SEQUENCE, .id = self->id});
    }
}

ferry_subchannel *ferry_step_subchannel(const ferry_step *step) {
    ferry_subchannel *home = home_of(step->sequence);
    bool is_good = home && !home->is_retired && home->health != FERRY_HEALTH_NOT_READY &&
                   !ferry_subchannel_is_probed(home);
    return step->previous != 0 || is_good ? home : NULL;
}

bool ferry_step_may_pass(const ferry_step *step) {
    const ferry_subchannel *home = ferry_step_subchannel(step);
    const ferry_node *before = step->node.list ? step->node.previous : NULL;
    const ferry_future *earlier = before ? step_at(before)->future : NULL;
    return home && home->is_retired && !(earlier && (earlier->queued || earlier->is_being_sent));
}

// A step that continues from a state which is gone goes anywhere, and is refused there.
void ferry_step_note_subchannel(ferry_step *step, ferry_subchannel *subchannel) {
    ferry_sequence *self = step->sequence;
    if (step->previous == 0 && home_of(self) != subchannel) {
        move_home(self, subchannel);
    }
}

// Tells the server once a closed sequence has no step left, so that this passes none of them.
static void finish_closing(ferry_sequence *self) {
    ferry_client *client = self->client;
    if (!self->is_closed || !client || self->steps.first || self->has_sender) {
        return;
    }
    self->client = NULL;
    move_home(self, NULL);
    ferry_client_release(client);
}

ferry_status ferry_sequence_open(ferry_client *client, ferry_sequence **out_sequence,
                                 ferry_error *error) {
    ferry_sequence *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a sequence");
    }
    ferry_lock();
    *self = (ferry_sequence){.references = 1, .client = client, .id = ++client->sequence_count};
    client->references++;
    ferry_unlock();
    *out_sequence = self;
    return FERRY_OK;
}

static ferry_status fail_closed(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the sequence is closed");
}

ferry_status ferry_sequence_reset(ferry_sequence *sequence, const ferry_value *rows,
                                  ferry_error *error) {
    row_reset *reset = rows ? malloc(sizeof *reset) : NULL;
    if (rows) {
        ferry_status status = reset ? ferry_row_set_parse(rows, &reset->set, error)
                                    : ferry_fail_memory(error, "a reset");
        if (status != FERRY_OK) {
            free(reset);
            return status;
        }
    }
    ferry_lock();
    ferry_status status = sequence->is_closed ? fail_closed(error) : FERRY_OK;
    if (reset) {
        ferry_list_append(&sequence->pending.rows, &reset->node);
    } else {
        clear_resets(&sequence->pending);
        sequence->pending.is_whole = true;
        sequence->unseen_failure = 0;
    }
    ferry_unlock();
    return status;
}

void ferry_sequence_invalidate(ferry_sequence *sequence) {
    ferry_lock();
    sequence->loss = "a step ran whose result was given up";
    ferry_unlock();
}

void ferry_sequence_close(ferry_sequence *sequence) {
    ferry_lock();
    sequence->is_closed = true;
    // Nobody may wait for their replies, and the state is only freed after them.
    FERRY_LIST_EACH (node, &sequence->steps) {
        ferry_future_set_eager(step_at(node)->future, true);
    }
    finish_closing(sequence);
    ferry_unlock();
}

void ferry_sequence_destroy(ferry_sequence *sequence) {
    if (sequence) {
        ferry_sequence_close(sequence);
        ferry_lock();
        release(sequence);
        ferry_unlock();
    }
}

static void free_step(ferry_step *step) {
    step->future->step = NULL;
    clear_resets(&step->carried);
    release(step->sequence);
    free(step);
}

void ferry_step_forget(ferry_future *future, bool is_read) {
    ferry_sequence *self = future->step->sequence;
    if (is_read && future->step->failure_number == self->unseen_failure) {
        self->unseen_failure = 0;
    }
    free_step(future->step);
}

static void fail_behind(const ferry_sequence *self, ferry_step *step, bool may_have_run) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_FAILED_PRECONDITION, "an earlier step of the sequence failed: %s",
               self->failure ?: "");
    cause.may_have_run = may_have_run && ferry_attempt_subchannel(&step->future->attempt);
    ferry_future_end(step->future, &cause, NULL);
}

// Takes the step and those behind it out of the sequence, as if they had never been made.
static void roll_back(ferry_sequence *self, ferry_step *failed, ferry_list *out_behind) {
    // A reset since then makes up for the skipped step.
    self->unseen_failure = self->pending.is_whole ? 0 : failed->number;
    self->tip = failed->previous;
    for (ferry_step *last = NULL; last != failed;) {
        last = step_at(self->steps.last);
        ferry_node_unlink(&last->node);
        move_resets(&last->carried, &self->pending);
        last->failure_number = failed->number;
        if (last != failed) {
            ferry_list_prepend(out_behind, &last->node);
        }
    }
}

static void fail_step(ferry_sequence *self, ferry_step *failed) {
    const ferry_future *future = failed->future;
    free(self->failure);
    self->failure = strdup(future->message ?: ferry_status_name(future->status));
    bool may_have_run = future->may_have_run && !failed->has_failed_there;
    if (future->may_have_run) {
        self->loss = "a step failed that may have run";
    }
    ferry_list behind = {0};
    roll_back(self, failed, &behind);
    while (behind.first) {
        ferry_step *step = step_at(ferry_list_pop(&behind));
        // The server runs a step that names no earlier state, whatever became of those before it.
        may_have_run |= step->previous == 0;
        if (step == self->sent_step) {
            step->is_doomed = true;
            step->may_run = may_have_run;
        } else {
            fail_behind(self, step, may_have_run);
        }
    }
}

void ferry_step_note_failure(ferry_step *step) {
    step->has_failed_there = true;
}

void ferry_step_end(ferry_future *future) {
    ferry_step *step = future->step;
    ferry_sequence *self = step->sequence;
    self->references++;
    self->order_key = future->attempt.order_key ?: self->order_key;
    if (step == self->sent_step) {
        self->sent_step = NULL;
    }
    ferry_lock_pin();
    if (future->status == FERRY_OK) {
        if (!step->node.list) {
            self->loss = "a step ran after the one before it had been given up";
        }
        ferry_node_unlink(&step->node);
        free_step(step);
    } else if (step->failure_number == 0) {
        fail_step(self, step);
    } else {
        ferry_node_unlink(&step->node);
    }
    finish_closing(self);
    ferry_lock_unpin();
    release(self);
}

// Whether the next step has to be refused, and why.
static bool is_refused(ferry_sequence *self, ferry_error *cause) {
    bool is_settled = self->tip != 0 && !self->steps.first;
    if (is_settled && self->generation != ferry_fork_generation()) {
        self->loss = "it belongs to the process that forked this one";
    } else if (is_settled && !self->home.list) {
        self->loss = "the connection to the server was lost";
    }
    self->generation = ferry_fork_generation();
    if (self->loss && !self->pending.is_whole) {
        ferry_fail(cause, FERRY_FAILED_PRECONDITION,
                   "the sequence's state is gone, since %s; reset() starts it over%s%s", self->loss,
                   self->failure ? ". The last step that failed: " : "", self->failure ?: "");
        return true;
    }
    if (self->unseen_failure != 0) {
        ferry_fail(cause, FERRY_FAILED_PRECONDITION, "an earlier step of the sequence failed: %s",
                   self->failure ?: "");
        return true;
    }
    return false;
}

// What the call's frame carries: (value, id, number, previous, is_first, row resets or None).
static ferry_value *wrap(const ferry_sequence *self, const ferry_step *step,
                         const ferry_value *value) {
    const ferry_list *rows = &self->pending.rows;
    ferry_value *sets =
        rows->first ? ferry_container_create(FERRY_KIND_TUPLE, rows->count) : ferry_none_create();
    size_t count = 0;
    for (const ferry_node *node = rows->first; sets && node; node = node->next) {
        sets->items[count++] = ferry_value_retain(FERRY_OWNER(node, row_reset, node)->set);
    }
    return FERRY_TUPLE(ferry_value_retain(value), ferry_int_create((int64_t)self->id),
                       ferry_int_create((int64_t)step->number),
                       ferry_int_create((int64_t)step->previous),
                       ferry_bool_create(self->pending.is_whole || step->previous == 0), sets);
}

// In a forked child, which lacks the thread that was sending a step and those that waited for it.
static void replace_sender(ferry_sequence *self) {
    self->sent = (ferry_condition){0};
    if (self->sent_step) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_UNAVAILABLE, "it belongs to the process that forked this one");
        cause.may_have_run = true;
        self->sent_step->future->is_reported = true;
        ferry_future_end(self->sent_step->future, &cause, NULL);
    }
    ferry_step_leave_sender(self);
}

FERRY_LETS_GO static ferry_status await_turn(ferry_sequence *self, const ferry_future *future,
                                             bool may_wait, ferry_error *error) {
    if (self->has_sender && self->generation != ferry_fork_generation()) {
        replace_sender(self);
    }
    while (self->has_sender && !self->is_closed) {
        if (!may_wait) {
            return ferry_fail(error, FERRY_ABORTED, "another thread is sending a step");
        }
        ferry_status status = ferry_wait(&self->sent, NULL, future->deadline_ns);
        if (status != FERRY_OK) {
            return ferry_fail_wait(error, status, "another thread to send its step");
        }
    }
    if (self->is_closed) {
        return fail_closed(error);
    }
    return self->client == future->client
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "the sequence is another client's");
}

ferry_status ferry_step_begin(ferry_sequence *sequence, ferry_future *future, bool may_wait,
                              ferry_outgoing *outgoing, ferry_value **out_owned,
                              ferry_error *error) {
    if (outgoing->frame.flags & (FERRY_FLAG_NO_REPLY | FERRY_FLAG_STREAM)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a step of a sequence has one reply, and is no stream");
    }
    FERRY_TRY(await_turn(sequence, future, may_wait, error));
    ferry_step *step = malloc(sizeof *step);
    if (!step) {
        return ferry_fail_memory(error, "a step");
    }
    *step = (ferry_step){.sequence = sequence, .future = future, .number = ++sequence->last_number};
    future->step = step;
    sequence->references++;
    ferry_error refusal;
    if (is_refused(sequence, &refusal)) {
        step->failure_number = sequence->unseen_failure ?: step->number;
        ferry_future_end(future, &refusal, NULL);
        return FERRY_OK;
    }
    // A reset still names an unfinished step before it, so that it does not run if that fails.
    bool stands_alone = sequence->pending.is_whole && (sequence->loss || !sequence->steps.first);
    step->previous = stands_alone ? 0 : sequence->tip;
    *out_owned = wrap(sequence, step, outgoing->value);
    ferry_status status = *out_owned ? ferry_value_measure(*out_owned, &outgoing->extent, error)
                                     : ferry_fail_memory(error, "a step");
    if (status != FERRY_OK) {
        free_step(step);
        return status;
    }
    outgoing->value = *out_owned;
    outgoing->frame.flags |= FERRY_FLAG_STEP;
    outgoing->frame.node_bits = ferry_node_bits(outgoing->extent.node_count);
    move_resets(&sequence->pending, &step->carried);
    ferry_list_append(&sequence->steps, &step->node);
    sequence->tip = step->number;
    sequence->loss = NULL;
    free(sequence->failure);
    sequence->failure = NULL;
    sequence->has_sender = true;
    sequence->sent_step = step;
    return FERRY_OK;
}

void ferry_step_leave_sender(ferry_sequence *sequence) {
    ferry_step *step = sequence->sent_step;
    sequence->sent_step = NULL;
    sequence->has_sender = false;
    ferry_condition_broadcast(&sequence->sent);
    if (step && step->is_doomed) {
        fail_behind(sequence, step, step->may_run);
    }
    finish_closing(sequence);
}

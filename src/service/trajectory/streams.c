// Joins the runs that writers send into chains, cuts windows from them, and makes room.
#include "service/trajectory/store.h"

#include "base/lock.h"

// How far a stream has come.
typedef struct position {
    int64_t run_number; // The next run's.
    int64_t step;       // The next step's, in its episode.
    int64_t held_from;  // The first step of the tail.
} position;

typedef struct stream {
    ferry_slot slot;
    ferry_node node;
    int64_t added; // The buffer's count of windows after the stream's last run.
    position reached;
    ferry_stored_run *first; // The tail, or NULL if unfinished windows need no step.
    ferry_stored_run *last;
    // While a message is checked:
    uint64_t message;
    position planned;
} stream;

// A run of a message, once it is checked.
typedef struct arrival {
    stream *stream;           // NULL if the buffer has the run already.
    ferry_stored_run *stored; // NULL if it has no steps.
    bool is_of_new_stream;
} arrival;

static stream *oldest_stream(const ferry_store *store) {
    const ferry_node *first = store->streams_by_age.first;
    return first ? FERRY_OWNER(first, stream, node) : NULL;
}

static void forget(ferry_store *store, stream *self) {
    ferry_table_remove(&store->streams, &self->slot);
    ferry_node_unlink(&self->node);
    ferry_store_release(store, self->first);
    free(self);
}

void ferry_store_clear_streams(ferry_store *store) {
    while (store->streams_by_age.first) {
        forget(store, oldest_stream(store));
    }
    ferry_table_clear(&store->streams);
}

// NULL without memory.
static stream *find_or_create(ferry_store *store, ferry_run_head head, bool *out_is_new) {
    ferry_slot *slot = ferry_table_find(&store->streams, head.stream);
    stream *self = slot ? FERRY_OWNER(slot, stream, slot) : calloc(1, sizeof *self);
    *out_is_new = self && !slot;
    if (*out_is_new) {
        self->reached = (position){head.number, head.first_step, head.first_step};
        ferry_table_insert(&store->streams, &self->slot, head.stream);
    }
    if (self && self->message != store->message_count) {
        self->message = store->message_count;
        self->planned = self->reached;
    }
    return self;
}

static ferry_status plan(ferry_store *store, const ferry_value *run, bool is_tail, arrival *out,
                         ferry_error *error) {
    const ferry_windowing *windowing = &store->windowing;
    ferry_run_head head = ferry_run_head_of(run);
    stream *self = find_or_create(store, head, &out->is_of_new_stream);
    if (!self) {
        return ferry_fail_memory(error, "a writer's stream");
    }
    position *planned = &self->planned;
    if (head.number < planned->run_number) {
        return FERRY_OK;
    }
    out->stream = self;
    bool has_ended = head.flags & FERRY_RUN_ENDS_EPISODE;
    if (head.number > planned->run_number || head.first_step != planned->step) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "run %" PRId64 " from step %" PRId64 " does not continue its stream, "
                          "which is at run %" PRId64 " and step %" PRId64,
                          head.number, head.first_step, planned->run_number, planned->step);
    }
    if (!is_tail &&
        planned->held_from >
            ferry_first_needed(windowing, ferry_next_window(windowing, planned->step))) {
        return ferry_fail(error, FERRY_NOT_FOUND, "the steps before a run are missing");
    }
    *planned = has_ended ? (position){head.number + 1, 0, 0}
                         : (position){head.number + 1, planned->step + head.step_count,
                                      planned->held_from};
    if (head.step_count > 0 && !(out->stored = ferry_store_keep(store, ferry_value_retain(run)))) {
        return ferry_fail_memory(error, "a run of steps");
    }
    return FERRY_OK;
}

// Lets go of the runs that end at or before `step`.
static void trim_tail(ferry_store *store, stream *self, int64_t step) {
    while (self->first && self->first->end_step <= step) {
        ferry_stored_run *first = self->first;
        self->first = first->next;
        if (first->next) {
            first->next->references++;
        }
        ferry_store_release(store, first);
    }
}

static void join(ferry_store *store, ferry_run_head head, bool is_tail, const arrival *arrived) {
    const ferry_windowing *windowing = &store->windowing;
    stream *self = arrived->stream;
    if (arrived->stored) {
        *(self->first ? &self->last->next : &self->first) = arrived->stored;
        self->last = arrived->stored;
    }
    bool has_ended = head.flags & FERRY_RUN_ENDS_EPISODE;
    int64_t length = (int64_t)windowing->length;
    int64_t end = head.first_step + head.step_count;
    int64_t next_start = has_ended ? end : ferry_next_window(windowing, end);
    for (int64_t start = ferry_next_window(windowing, head.first_step);
         !is_tail && start < next_start; start += (int64_t)windowing->stride) {
        trim_tail(store, self, ferry_first_needed(windowing, start));
        double priority;
        ferry_window window = ferry_store_cut(store, self->first, start,
                                              (size_t)FERRY_MIN(length, end - start), &priority);
        ferry_store_add_window(store, window, priority);
    }
    trim_tail(store, self, has_ended ? end : ferry_first_needed(windowing, next_start));
    int64_t step = has_ended ? 0 : end;
    self->reached = (position){head.number + 1, step, self->first ? self->first->first_step : step};
    self->added = store->selector.state.added;
    ferry_node_unlink(&self->node);
    ferry_list_append(&store->streams_by_age, &self->node);
}

// Samples must not wait for more windows than there is room for.
static void note_crowding(ferry_store *store) {
    ferry_selector_state *state = &store->selector.state;
    if (!store->was_crowded) {
        ferry_log(FERRY_LOG_WARNING,
                  "a trajectory replay is full with fewer windows than its min_size of %zu, since "
                  "the unfinished windows of %zu environments take room too; raise its capacity",
                  state->min_size, store->streams.count);
    }
    store->was_crowded = true;
    state->min_size = FERRY_MAX(state->count, 1);
}

static void make_room(ferry_store *store) {
    ferry_selector_state *state = &store->selector.state;
    for (;;) {
        stream *oldest = oldest_stream(store);
        // Streams outnumber steps only if a peer makes them up.
        bool is_full =
            store->step_count > state->capacity || store->streams.count > 2 * state->capacity;
        if (oldest && oldest->added <= ferry_selector_oldest(&store->selector) &&
            (is_full || !oldest->first)) {
            forget(store, oldest);
        } else if (is_full && state->count > 0) {
            ferry_store_remove_oldest_window(store);
            if (state->count < state->min_size) {
                note_crowding(store);
            }
        } else {
            return;
        }
    }
}

ferry_status ferry_store_insert(ferry_store *store, const ferry_value *runs, size_t tail_count,
                                const uint8_t *traits, ferry_error *error) {
    arrival *arrivals = calloc(runs->size + 1, sizeof *arrivals);
    if (!arrivals) {
        return ferry_fail_memory(error, "a message of steps");
    }
    ferry_lock();
    store->message_count++;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < runs->size; index++) {
        status = plan(store, runs->items[index], index < tail_count, &arrivals[index], error);
    }
    for (size_t index = 0; index < runs->size; index++) {
        const arrival *arrived = &arrivals[index];
        if (status == FERRY_OK && arrived->stream) {
            join(store, ferry_run_head_of(runs->items[index]), index < tail_count, arrived);
        } else if (status != FERRY_OK) {
            ferry_store_release(store, arrived->stored);
            if (arrived->is_of_new_stream) {
                forget(store, arrived->stream);
            }
        }
    }
    if (status == FERRY_OK) {
        memcpy(store->traits, traits, store->form->layout->field_count);
        make_room(store);
    }
    ferry_unlock();
    free(arrivals);
    return status;
}

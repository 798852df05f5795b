#include "batch/shedding.h"

#include "batch/entry.h"

// With fewer, one slow batch would set the pace.
#define MIN_SAMPLES 3

// The policy

static int64_t timeout_of(ferry_call_times call) {
    return call.deadline_ns - call.arrived_ns;
}

// For the way to the server and back, and for a caller's clock that started first.
static int64_t slack_of(ferry_call_times call) {
    return timeout_of(call) / 8;
}

static void lapse(ferry_overload *self, int64_t now_ns) {
    if (now_ns >= self->until_ns) {
        *self = (ferry_overload){0};
    }
}

// Long enough for calls that arrive now to be late too, if the load lasts.
static void prolong(ferry_overload *self, int64_t now_ns) {
    self->until_ns = ferry_time_add(ferry_time_add(now_ns, FERRY_SECOND), self->timeout_ns);
}

static void note_late(ferry_overload *self, int64_t now_ns) {
    prolong(self, now_ns);
    self->margin_until_ns = self->until_ns;
}

void ferry_overload_note_end(ferry_overload *self, ferry_call_times call, int64_t now_ns) {
    if (call.deadline_ns != FERRY_FOREVER && call.deadline_ns - now_ns <= slack_of(call)) {
        lapse(self, now_ns);
        self->timeout_ns = FERRY_MAX(self->timeout_ns, timeout_of(call));
        note_late(self, now_ns);
    }
}

void ferry_overload_note_batch(ferry_overload *self, int64_t elapsed_ns, size_t running_count,
                               int64_t now_ns) {
    self->times_ns[self->sample_count++ % FERRY_OVERLOAD_SAMPLES] = elapsed_ns;
    self->max_running = FERRY_MAX(self->max_running, running_count);
    size_t count = FERRY_MIN(self->sample_count, (size_t)FERRY_OVERLOAD_SAMPLES);
    int64_t sorted_ns[FERRY_OVERLOAD_SAMPLES];
    for (size_t index = 0; index < count; index++) {
        size_t place = index;
        for (; place > 0 && sorted_ns[place - 1] > self->times_ns[index]; place--) {
            sorted_ns[place] = sorted_ns[place - 1];
        }
        sorted_ns[place] = self->times_ns[index];
    }
    if (count >= MIN_SAMPLES) {
        self->least_ns = sorted_ns[0];
        self->median_ns = sorted_ns[(count - 1) / 2];
        self->high_ns = sorted_ns[count - 2];
    }
    lapse(self, now_ns);
}

static bool applies(const ferry_overload *self, ferry_call_times call, int64_t now_ns) {
    return now_ns < self->until_ns && call.deadline_ns != FERRY_FOREVER &&
           timeout_of(call) - slack_of(call) <= self->timeout_ns;
}

static bool decide(ferry_overload *self, bool is_late, int64_t now_ns) {
    if (is_late) {
        note_late(self, now_ns);
    }
    return is_late;
}

// The time that a call has to have left, to be safely in time.
static int64_t needed_by(const ferry_overload *self, ferry_call_times call, int64_t now_ns) {
    int64_t waited_ns = now_ns - call.arrived_ns;
    if (waited_ns <= slack_of(call)) {
        return self->median_ns; // It is as good as any that could take its place.
    }
    // One that waited for one batch would do no better if it came again.
    int64_t batch_ns = self->high_ns + self->high_ns / 8;
    return waited_ns <= batch_ns ? batch_ns
                                 : self->high_ns + FERRY_MAX(self->high_ns / 2, slack_of(call));
}

bool ferry_overload_sheds_new(ferry_overload *self, ferry_call_times call, size_t batches_ahead,
                              int64_t now_ns) {
    size_t rounds = batches_ahead / FERRY_MAX(self->max_running, 1);
    // One with no full round ahead is let in, so the handler is never idle and its pace is known.
    return applies(self, call, now_ns) && rounds > 0 && self->least_ns > 0 &&
           decide(self, (int64_t)rounds >= (call.deadline_ns - now_ns) / self->least_ns, now_ns);
}

bool ferry_overload_sheds_next(ferry_overload *self, ferry_call_times call, bool has_spare,
                               int64_t now_ns) {
    if (!applies(self, call, now_ns)) {
        return false;
    }
    int64_t left_ns = call.deadline_ns - now_ns;
    if (!has_spare) {
        // One that never had the time runs too, or a handler that has become faster would not show.
        return decide(self, left_ns < self->least_ns && timeout_of(call) > self->least_ns, now_ns);
    }
    if (decide(self, left_ns < self->median_ns, now_ns)) {
        return true;
    }
    bool sheds = now_ns < self->margin_until_ns && left_ns < needed_by(self, call, now_ns);
    if (sheds) {
        prolong(self, now_ns);
    }
    return sheds;
}

// A queue that follows it

static ferry_call_times times_of(const ferry_call *call) {
    return (ferry_call_times){call->arrived_ns, call->deadline_ns};
}

static void shed(ferry_entry *entry) {
    ferry_call *call = entry->call;
    ferry_error cause;
    ferry_fail(&cause, FERRY_DEADLINE_EXCEEDED,
               "\"%s\" is overloaded and could not have answered in time, so the call did not run",
               call->stats->split.method);
    call->stats->shed++;
    ferry_call_fail(call, &cause, NULL);
    ferry_entry_withdraw(entry);
}

void ferry_shedding_note_end(const ferry_entry *entry) {
    ferry_queue *queue = entry->queue;
    int64_t now_ns = ferry_now_ns();
    // A wait for a pause to end, or for a batch to fill, says nothing of the load.
    if (queue->pause_count == 0 &&
        ferry_group_is_ready(queue, entry->group, queue->last_max_wait_ns, now_ns)) {
        ferry_overload_note_end(&queue->overload, times_of(entry->call), now_ns);
    }
}

bool ferry_shed_new(ferry_entry *entry) {
    ferry_queue *queue = entry->queue;
    size_t calls_ahead = ferry_turns_count_ahead(&queue->turns, entry->call->peer);
    bool sheds = ferry_overload_sheds_new(&queue->overload, times_of(entry->call),
                                          calls_ahead / queue->batch_size, ferry_now_ns());
    if (sheds) {
        shed(entry);
    }
    return sheds;
}

// Moves the entry from its group to `late`, if it is to be shed.
static bool set_aside(ferry_entry *entry, ferry_list *late, int64_t now_ns) {
    ferry_queue *queue = entry->queue;
    ferry_entry_group *group = entry->group;
    size_t other_rows = group->rows - ferry_entry_waiting_rows(entry);
    bool has_spare = other_rows >= (entry->collate == FERRY_COLLATE_NONE ? 1 : queue->batch_size) ||
                     (queue->groups.count > 1 && queue->last_max_wait_ns != FERRY_FOREVER);
    if (entry->rows_handed_out > 0 ||
        !ferry_overload_sheds_next(&queue->overload, times_of(entry->call), has_spare, now_ns)) {
        return false;
    }
    ferry_entry_leave_group(group, entry);
    ferry_list_append(late, &entry->in_group);
    return true;
}

bool ferry_shed_next(ferry_queue *queue, ferry_entry_group *group, int64_t now_ns) {
    size_t capacity = ferry_queue_capacity(queue, group);
    ferry_list late = {0};
    ferry_node *next = group->entries.first;
    for (size_t kept = 0; next && kept < capacity;) {
        ferry_entry *entry = FERRY_OWNER(next, ferry_entry, in_group);
        next = next->next;
        kept += set_aside(entry, &late, now_ns) ? 0 : FERRY_MAX(ferry_entry_waiting_rows(entry), 1);
    }
    ferry_turn_walk walk = ferry_turns_walk(&queue->turns, capacity);
    ferry_entry *entry;
    for (size_t kept = 0; kept < capacity && (entry = ferry_turns_next(&walk, group));) {
        kept += !set_aside(entry, &late, now_ns);
    }
    if (!late.first) {
        return false;
    }
    // Before any call fails, since that may add calls to the queue and take others away.
    ferry_queue_settle_group(queue, group);
    while (late.first) {
        shed(FERRY_OWNER(ferry_list_pop(&late), ferry_entry, in_group));
    }
    return true;
}

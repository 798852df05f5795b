// Which calls share a padded batch.
//
// The batch starts with one call, the oldest of the client whose turn it is. Others join it from a
// window of each client's first call and the front of the group, the nearest in length first, for
// as long as the padding stays small. So no call is passed over for ever, and a batch costs the
// same however many calls wait. A getter that wants full batches accepts more padding.
//
// "Work" is elements, summed over the padded tensors. Rounding to a bucket counts as real work.
#include "batch/entry.h"
#include "call/peer.h"

enum {
    WINDOW_BATCHES = 8,
    MIN_WINDOW_CALLS = 64,
};

// A batch may have this much padding, whichever is more.
typedef struct tolerance {
    double positions; // Along its longest axis, such as tokens.
    double share;     // Of its real work.
} tolerance;

// One more run of a small transformer on a CPU costs about as much as 16 more tokens.
static const tolerance tight = {16, 1.0 / 16};
static const tolerance loose = {256, 1.0 / 4};

typedef struct candidate {
    ferry_entry *entry;
    size_t rows; // That it offers.
    size_t taken_rows;
    size_t place; // In the window.
    double row_work;
    double distance; // The padding that it and the first call would need as a pair.
} candidate;

// A batch as far as it has been chosen.
typedef struct draft {
    ferry_lengths longest;
    size_t rows;
    size_t part_count;
    double real_work;
} draft;

typedef struct choice {
    const ferry_plan *plan;
    size_t max_rows;
    size_t max_parts;
    bool wants_full;
    double fixed_row_work; // Of the tensors that are not padded.
    size_t window_calls;   // What is left of the window.
    size_t window_rows;
    size_t exact_rows; // Of the candidates that have the first's very lengths.
    size_t count;
    candidate candidates[];
} choice;

// The work of a row that is as long as both.
static double row_work(const ferry_lengths *first, const ferry_lengths *second) {
    double total = 0;
    for (size_t index = 0; index < first->term_count; index++) {
        const ferry_length_term *term = &first->terms[index];
        double elements = (double)term->factor;
        for (size_t axis = 0; axis < first->count; axis++) {
            for (size_t power = 0; power < term->powers[axis]; power++) {
                elements *= (double)FERRY_MAX(first->padded[axis], second->padded[axis]);
            }
        }
        total += elements;
    }
    return total;
}

static double unpadded_elements(const ferry_value *value, ferry_collate collate,
                                const ferry_rule *rule) {
    ferry_role role = ferry_role_of(value, collate, rule);
    if (role == FERRY_ROLE_TENSOR && !ferry_rule_padded_axes(rule, value->rank, collate)) {
        double elements = 1;
        for (size_t axis = 0; axis < value->rank; axis++) {
            elements *= (double)value->shape[axis];
        }
        return elements;
    }
    double total = 0;
    for (size_t index = 0; role == FERRY_ROLE_CONTAINER && index < value->size; index++) {
        ferry_rule inner = ferry_rule_item(rule, value, index);
        total += unpadded_elements(*ferry_item_place(value, index), collate, &inner);
    }
    return total;
}

static double fixed_row_work(const ferry_entry *entry) {
    const ferry_call *call = entry->call;
    double total = unpadded_elements(call->args, entry->collate, &entry->plan->args);
    if (call->kwargs) {
        total += unpadded_elements(call->kwargs, entry->collate, &entry->plan->kwargs);
    }
    return total / (double)FERRY_MAX(entry->rows, 1);
}

size_t ferry_rows_within_budget(const ferry_plan *plan, uint64_t row_elements, size_t max_rows) {
    if (plan->max_batch_elements == 0 || row_elements == 0) {
        return max_rows;
    }
    uint64_t rows = plan->max_batch_elements / row_elements;
    // Repeated rows count too, so only an allowed size is within it.
    const ferry_value *sizes = plan->allowed_batch_sizes;
    for (size_t index = sizes ? sizes->size : 0; index-- > 0;) {
        if ((uint64_t)sizes->items[index]->integer <= rows) {
            return FERRY_MIN((size_t)sizes->items[index]->integer, max_rows);
        }
    }
    return sizes ? 0 : FERRY_MIN(rows, max_rows);
}

// Adds what fits of the candidate. If nothing does, it returns 0 and leaves `*batch` unusable.
static size_t extend(const choice *self, draft *batch, const candidate *next) {
    ferry_lengths_widen(&batch->longest, next->entry->lengths);
    size_t max_rows = ferry_rows_within_budget(
        self->plan, ferry_lengths_row_elements(&batch->longest), self->max_rows);
    size_t rows = max_rows > batch->rows ? FERRY_MIN(next->rows, max_rows - batch->rows) : 0;
    // A call that would fit a batch of its own is split only to make a batch full.
    if (rows < next->rows && next->entry->rows <= self->max_rows && !self->wants_full) {
        return 0;
    }
    batch->rows += rows;
    batch->part_count++;
    batch->real_work += (double)rows * next->row_work;
    return rows;
}

static bool wastes_little(const choice *self, const draft *batch) {
    const tolerance *limit = self->wants_full ? &loose : &tight;
    int64_t length = 1;
    for (size_t axis = 0; axis < batch->longest.count; axis++) {
        length = FERRY_MAX(length, batch->longest.padded[axis]);
    }
    double work = row_work(&batch->longest, &batch->longest);
    double padding = (double)batch->rows * work - batch->real_work;
    double all_real = batch->real_work + (double)batch->rows * self->fixed_row_work;
    return padding * (double)length <= limit->positions * work ||
           padding <= limit->share * all_real;
}

// Whether the new rows only take the place of those that `allowed_batch_sizes` would repeat.
static bool is_free(const choice *self, const draft *before, const draft *after) {
    return ferry_plan_round_rows(self->plan, before->rows) >= after->rows &&
           row_work(&after->longest, &after->longest) <=
               row_work(&before->longest, &before->longest);
}

static bool has_room(const choice *self, const draft *batch) {
    return batch->rows < self->max_rows && batch->part_count < self->max_parts;
}

// Sets `taken_rows` of candidates that are sorted by distance, after the first call.
static void choose(choice *self, draft *best) {
    // The longest run of them that wastes little. A shorter run may waste too much, as when many
    // calls of one length follow a first call of another.
    size_t end = 1;
    draft run = *best;
    for (size_t index = 1; index < self->count && has_room(self, &run); index++) {
        draft longer = run;
        self->candidates[index].taken_rows = extend(self, &longer, &self->candidates[index]);
        if (self->candidates[index].taken_rows == 0) {
            continue;
        }
        run = longer;
        if (wastes_little(self, &run)) {
            *best = run;
            end = index + 1;
        }
    }
    // Then any later one that still fits.
    for (size_t index = end; index < self->count; index++) {
        candidate *next = &self->candidates[index];
        next->taken_rows = 0;
        if (has_room(self, best)) {
            draft longer = *best;
            size_t rows = extend(self, &longer, next);
            if (rows > 0 && (wastes_little(self, &longer) || is_free(self, best, &longer))) {
                next->taken_rows = rows;
                *best = longer;
            }
        }
    }
}

// The window ends early once enough calls have the first's very lengths.
static bool is_window_open(const choice *self) {
    return self->window_calls > 0 && self->window_rows > 0 && self->exact_rows < self->max_rows;
}

static void consider(choice *self, const ferry_entry *first, ferry_entry *entry) {
    candidate next = {.entry = entry,
                      .rows = FERRY_MIN(ferry_entry_waiting_rows(entry), self->window_rows),
                      .place = self->count};
    self->window_calls--;
    self->window_rows -= next.rows;
    if (entry != first && (ferry_entry_is_congested(entry) ||
                           !ferry_entries_run_together(first->queue, first, entry))) {
        return;
    }
    next.row_work = row_work(entry->lengths, entry->lengths);
    self->candidates[self->count] = next;
    double distance =
        2 * row_work(first->lengths, entry->lengths) - next.row_work - self->candidates[0].row_work;
    self->candidates[self->count++].distance = distance;
    self->exact_rows += distance == 0 ? next.rows : 0;
}

static void gather(choice *self, ferry_entry *first) {
    const ferry_turns *turns = &first->queue->turns;
    consider(self, first, first);
    // A getter that wants full batches has its window in the calls that are due, which come first.
    bool takes_turns = ferry_turns_are_contested(turns) && !self->wants_full;
    ferry_turn_walk walk = ferry_turns_walk(turns, self->max_rows);
    for (ferry_entry *entry;
         takes_turns && is_window_open(self) && (entry = ferry_turns_next(&walk, first->group));) {
        if (entry != first) {
            consider(self, first, entry);
        }
    }
    for (ferry_node *node = first->group->entries.first; node && is_window_open(self);
         node = node->next) {
        ferry_entry *entry = FERRY_OWNER(node, ferry_entry, in_group);
        if (entry != first && (!takes_turns || entry->in_lane.previous)) {
            consider(self, first, entry);
        }
    }
}

static int by_place(const void *first, const void *second) {
    size_t left = ((const candidate *)first)->place;
    size_t right = ((const candidate *)second)->place;
    return (left > right) - (left < right);
}

static int by_distance(const void *first, const void *second) {
    double left = ((const candidate *)first)->distance;
    double right = ((const candidate *)second)->distance;
    return (left > right) - (left < right) ?: by_place(first, second);
}

// Leaves only the chosen, and returns their rows.
static size_t keep_chosen(choice *self) {
    size_t count = 0;
    size_t rows = 0;
    for (size_t index = 0; index < self->count; index++) {
        if (index == 0 || self->candidates[index].taken_rows > 0) {
            rows += self->candidates[index].taken_rows;
            self->candidates[count++] = self->candidates[index];
        }
    }
    self->count = count;
    return rows;
}

ferry_batch *ferry_take_like_calls(ferry_queue *queue, ferry_entry *first, size_t max_parts,
                                   int64_t max_wait_ns) {
    ferry_entry_group *group = first->group;
    size_t max_rows = ferry_rows_within_budget(
        first->plan, ferry_lengths_row_elements(first->lengths), queue->batch_size);
    if (max_rows == 0 || max_parts == 1) {
        max_rows = FERRY_MAX(max_rows, 1);
        max_parts = 1;
    }
    size_t window_calls = max_parts == 1
                              ? 1
                              : FERRY_MIN(FERRY_MAX(WINDOW_BATCHES * max_rows, MIN_WINDOW_CALLS),
                                          group->entries.count);
    choice *self = malloc(sizeof *self + window_calls * sizeof(candidate));
    if (!self) {
        return NULL;
    }
    *self = (choice){.plan = first->plan,
                     .max_rows = max_rows,
                     .max_parts = max_parts,
                     .wants_full = max_wait_ns == FERRY_FOREVER,
                     .fixed_row_work = fixed_row_work(first),
                     .window_calls = window_calls};
    // Taking a call that is not due would leave one that is without the mates that it was due with.
    self->window_rows = self->wants_full && group->due_rows ? group->due_rows : SIZE_MAX;
    gather(self, first);

    candidate *head = self->candidates;
    head->taken_rows = FERRY_MIN(head->rows, max_rows);
    draft best = {*first->lengths, head->taken_rows, 1, (double)head->taken_rows * head->row_work};
    qsort(head + 1, self->count - 1, sizeof *head, by_distance);
    choose(self, &best);
    if (keep_chosen(self) == queue->ambiguous_rows && max_wait_ns == 0 && self->count > 1) {
        self->count--;
    }
    qsort(head + 1, self->count - 1, sizeof *head, by_place);

    ferry_batch *batch = ferry_batch_create(queue, first->collate, self->count);
    for (size_t index = 0; batch && index < self->count; index++) {
        ferry_entry_hand_out(head[index].entry, head[index].taken_rows, batch);
    }
    free(self);
    ferry_queue_settle_group(queue, group);
    return batch;
}

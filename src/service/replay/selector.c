#include "service/replay/selector.h"

#include "base/system.h"
#include "base/table.h"
#include "service/replay/pages.h"

#include <float.h>
#include <math.h>

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_selector *selector = FERRY_OWNER(hook, ferry_selector, fork_hook);
    if (stage == FERRY_FORK_BEFORE) {
        pthread_mutex_lock(&selector->mutex);
        selector->fork_count++;
    } else if (stage == FERRY_FORK_PARENT) {
        pthread_mutex_unlock(&selector->mutex);
    } else if (stage == FERRY_FORK_CHILD) {
        pthread_mutex_unlock(&selector->mutex);
        selector->next_id = 0;
        if (!selector->state.is_seeded) {
            selector->state.random =
                ferry_hash_word(ferry_hash_word(0, selector->state.random), selector->fork_count);
        }
        if (selector->in_child) {
            selector->in_child(selector);
        }
    }
}

ferry_status ferry_check_exponent(double exponent, const char *name, ferry_error *error) {
    return exponent >= 0 && exponent <= DBL_MAX
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "%s must be finite and not negative, not %g", name, exponent);
}

static ferry_status read_limiter(const ferry_replay_options *options, ferry_limiter *out_limiter,
                                 ferry_error *error) {
    const double *ratio = options->samples_per_insert;
    if (ratio && !(*ratio > 0 && *ratio <= DBL_MAX)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "samples_per_insert must be finite and above 0, not %g", *ratio);
    }
    if (options->slack && !ratio) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "slack needs samples_per_insert");
    }
    *out_limiter = (ferry_limiter){.samples_per_insert = ratio ? *ratio : 0,
                                   .slack = options->slack ? *options->slack : FERRY_DEFAULT_SLACK};
    return options->slack ? ferry_check_exponent(*options->slack, "slack", error) : FERRY_OK;
}

ferry_status ferry_selector_state_for(size_t capacity, const ferry_replay_options *options,
                                      ferry_selector_state *out_state, ferry_error *error) {
    options = options ?: &(const ferry_replay_options){0};
    *out_state = (ferry_selector_state){
        .capacity = capacity,
        .min_size = options->min_size ?: 1,
        .alpha = options->alpha ? *options->alpha : FERRY_DEFAULT_REPLAY_ALPHA,
        .beta = options->beta ? *options->beta : FERRY_DEFAULT_REPLAY_BETA,
        .random = options->seed ? *options->seed : 0,
        .is_seeded = options->seed};
    FERRY_TRY(read_limiter(options, &out_state->limiter, error));
    return options->seed ? FERRY_OK
                         : ferry_random_fill(&out_state->random, sizeof out_state->random, error);
}

static ferry_status check_state(const ferry_selector_state *state, ferry_error *error) {
    if (state->capacity == 0 || state->capacity > FERRY_REPLAY_MAX_CAPACITY) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "capacity must be from 1 to 2^40, not %zu",
                          state->capacity);
    }
    if (state->min_size == 0 || state->min_size > state->capacity) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "min_size must be from 1 to the capacity of %zu, not %zu",
                          state->capacity, state->min_size);
    }
    return ferry_check_exponent(state->alpha, "alpha", error)
               ?: ferry_check_exponent(state->beta, "beta", error);
}

ferry_status ferry_selector_init(ferry_selector *selector, const ferry_selector_state *state,
                                 void (*in_child)(ferry_selector *selector), ferry_error *error) {
    FERRY_TRY(check_state(state, error));
    *selector = (ferry_selector){.state = *state,
                                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .fork_hook.run = on_fork,
                                 .in_child = in_child};
    selector->entries = ferry_pages_create(state->capacity * sizeof *selector->entries);
    if (!selector->entries || !ferry_sum_tree_init(&selector->tree, state->capacity)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for a capacity of %zu",
                          state->capacity);
    }
    ferry_fork_add_hook(&selector->fork_hook);
    return FERRY_OK;
}

void ferry_selector_clear(ferry_selector *selector) {
    ferry_lock();
    ferry_node_unlink(&selector->fork_hook.node);
    ferry_unlock();
    ferry_sum_tree_clear(&selector->tree);
    ferry_pages_destroy(selector->entries, selector->state.capacity * sizeof *selector->entries);
}

ferry_status ferry_selector_choose_ids(ferry_selector *selector, ferry_error *error) {
    uint64_t place = 0;
    ferry_status status = FERRY_OK;
    if (selector->next_id == 0 && (status = ferry_random_fill(&place, 8, error)) == FERRY_OK) {
        size_t capacity = selector->state.capacity;
        selector->next_id = (int64_t)(((place >> 2) / capacity + 1) * capacity +
                                      (size_t)selector->state.added % capacity);
    }
    return status;
}

// Above 0 exactly when the priority is.
static double mass_of(ferry_selector *selector, double priority) {
    if (priority != selector->last_priority) {
        double alpha = selector->state.alpha;
        double mass = alpha == 1 ? priority : pow(priority, alpha);
        selector->last_priority = priority;
        selector->last_mass =
            priority > 0 ? FERRY_MIN(FERRY_MAX(mass, DBL_MIN), FERRY_MAX_MASS) : 0;
    }
    return selector->last_mass;
}

static void set_priority(ferry_selector *selector, size_t slot, double priority) {
    selector->entries[slot].priority = priority;
    selector->tree.masses[slot] = mass_of(selector, priority);
    selector->state.highest_priority = FERRY_MAX(selector->state.highest_priority, priority);
}

void ferry_selector_append(ferry_selector *selector, size_t rows, const double *priorities) {
    ferry_selector_state *state = &selector->state;
    double highest = state->highest_priority > 0 ? state->highest_priority : 1;
    // Rows that the batch itself would evict leave only their priorities' mark.
    size_t row = rows - FERRY_MIN(rows, state->capacity);
    for (size_t index = 0; priorities && index < row; index++) {
        state->highest_priority = FERRY_MAX(state->highest_priority, priorities[index]);
    }
    ferry_slot_spans spans =
        ferry_selector_spans(selector, state->added + (int64_t)row, rows - row);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        for (size_t slot = span->first; slot < span->first + span->count; slot++, row++) {
            selector->entries[slot].id = selector->next_id + (int64_t)row;
            set_priority(selector, slot, priorities ? priorities[row] : highest);
        }
        ferry_sum_tree_refresh_range(&selector->tree, span->first, span->count);
    }
    selector->next_id += (int64_t)rows;
    state->added += (int64_t)rows;
    state->count = FERRY_MIN(state->count + rows, state->capacity);
}

static size_t update_group(ferry_selector *selector, const int64_t *ids, const double *priorities,
                           size_t count) {
    size_t slots[FERRY_GROUP_ROWS];
    for (size_t index = 0; index < count; index++) {
        slots[index] = (size_t)ids[index] % selector->state.capacity;
        __builtin_prefetch(&selector->entries[slots[index]], 1);
        __builtin_prefetch(&selector->tree.masses[slots[index]], 1);
    }
    size_t found = 0;
    for (size_t index = 0; index < count; index++) {
        // An empty slot has the id 0.
        if (selector->entries[slots[index]].id == ids[index] && ids[index] != 0) {
            set_priority(selector, slots[index], priorities[index]);
            slots[found++] = slots[index];
        }
    }
    ferry_sum_tree_refresh(&selector->tree, slots, found);
    return found;
}

size_t ferry_selector_update(ferry_selector *selector, const int64_t *ids, const double *priorities,
                             size_t count) {
    size_t found = 0;
    pthread_mutex_lock(&selector->mutex);
    for (size_t done = 0; done < count; done += FERRY_GROUP_ROWS) {
        found += update_group(selector, ids + done, priorities + done,
                              FERRY_MIN(count - done, FERRY_GROUP_ROWS));
    }
    pthread_mutex_unlock(&selector->mutex);
    return found;
}

// SplitMix64, as a number from 0 up to 1.
static double draw_uniform(uint64_t *random) {
    uint64_t bits = *random += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)(int64_t)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

float ferry_weight_of(double mass, double least, double beta) {
    double ratio = least / mass;
    return ratio >= FLT_MIN ? powf((float)ratio, (float)beta)
                            : (float)exp(beta * (log(least) - log(mass)));
}

void ferry_selector_sample(ferry_selector *selector, size_t rows, double beta,
                           ferry_gather_fn gather, void *context, int64_t *out_ids,
                           float *out_weights, double *scratch) {
    double stratum = selector->tree.total / (double)rows;
    for (size_t done = 0; done < rows; done += FERRY_GROUP_ROWS) {
        size_t count = FERRY_MIN(rows - done, FERRY_GROUP_ROWS);
        size_t slots[FERRY_GROUP_ROWS];
        double *numbers = scratch + done; // First the targets, then the masses.
        for (size_t index = 0; index < count; index++) {
            numbers[index] =
                ((double)(done + index) + draw_uniform(&selector->state.random)) * stratum;
        }
        ferry_sum_tree_find(&selector->tree, numbers, slots, count);
        for (size_t index = 0; index < count; index++) {
            numbers[index] = selector->tree.masses[slots[index]];
            __builtin_prefetch(&selector->entries[slots[index]]);
        }
        gather(context, slots, count, done);
        for (size_t index = 0; index < count; index++) {
            out_ids[done + index] = selector->entries[slots[index]].id;
        }
    }
    double least = DBL_MAX;
    for (size_t row = 0; row < rows; row++) {
        least = FERRY_MIN(least, scratch[row]);
    }
    for (size_t row = 0; row < rows; row++) {
        out_weights[row] = ferry_weight_of(scratch[row], least, beta);
    }
    selector->least_mass = least;
    ferry_limiter_note_sample(&selector->state.limiter, rows);
}

void ferry_selector_remove_oldest(ferry_selector *selector, size_t rows) {
    ferry_slot_spans spans = ferry_selector_spans(selector, ferry_selector_oldest(selector), rows);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        memset(selector->entries + span->first, 0, span->count * sizeof *selector->entries);
        memset(selector->tree.masses + span->first, 0, span->count * sizeof *selector->tree.masses);
        ferry_sum_tree_refresh_range(&selector->tree, span->first, span->count);
    }
    selector->state.count -= rows;
}

void ferry_selector_prepend(ferry_selector *selector, size_t rows, const int64_t *ids,
                            const double *priorities) {
    ferry_selector_state *state = &selector->state;
    size_t row = 0;
    int64_t serial = ferry_selector_oldest(selector) - (int64_t)rows;
    // The ids that this skips have a remainder for each slot.
    selector->next_id += (int64_t)state->capacity;
    ferry_slot_spans spans = ferry_selector_spans(selector, serial, rows);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        for (size_t slot = span->first; slot < span->first + span->count; slot++, row++, serial++) {
            selector->entries[slot].id = ferry_selector_slot(selector, ids[row]) == slot
                                             ? ids[row]
                                             : selector->next_id - state->added + serial;
            set_priority(selector, slot, priorities[row]);
        }
        ferry_sum_tree_refresh_range(&selector->tree, span->first, span->count);
    }
    state->count += rows;
}

void ferry_selector_finish_loading(ferry_selector *selector) {
    int64_t oldest = ferry_selector_oldest(selector);
    ferry_slot_spans spans = ferry_selector_spans(selector, oldest, selector->state.count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        for (size_t slot = span->first; slot < span->first + span->count; slot++) {
            selector->tree.masses[slot] = mass_of(selector, selector->entries[slot].priority);
        }
        ferry_sum_tree_refresh_range(&selector->tree, span->first, span->count);
    }
}

void ferry_selector_copy_out(const ferry_selector *selector, const void *slots, size_t slot_bytes,
                             int64_t serial, size_t count, void *out) {
    ferry_slot_spans spans = ferry_selector_spans(selector, serial, count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2; span++) {
        out = mempcpy(out, (const uint8_t *)slots + span->first * slot_bytes,
                      span->count * slot_bytes);
    }
}

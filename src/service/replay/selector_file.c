#include "service/replay/selector_file.h"

#include "value/node.h"

#include <float.h>

// The places in the tuple that a file begins with.
enum {
    HEAD_CAPACITY,
    HEAD_MIN_SIZE,
    HEAD_RANDOM,
    HEAD_ADDED,
    HEAD_COUNT,
    HEAD_ALPHA,
    HEAD_BETA,
    HEAD_HIGHEST_PRIORITY,
    HEAD_LIMITER = FERRY_HEAD_SECOND_OWN + 1 // Only if it limits or has counted.
};

// Leaves room for serials and counts to grow.
#define MAX_ADDED (INT64_C(1) << 62)

ferry_value *ferry_selector_create_head(const ferry_selector_state *state, ferry_value *first_own,
                                        ferry_value *second_own) {
    const ferry_limiter *limiter = &state->limiter;
    ferry_value *items[HEAD_LIMITER + 1] = {ferry_int_create((int64_t)state->capacity),
                                            ferry_int_create((int64_t)state->min_size),
                                            ferry_int_create((int64_t)state->random),
                                            ferry_int_create(state->added),
                                            ferry_int_create((int64_t)state->count),
                                            ferry_float_create(state->alpha),
                                            ferry_float_create(state->beta),
                                            ferry_float_create(state->highest_priority),
                                            first_own,
                                            second_own};
    if (limiter->samples_per_insert == 0 && limiter->sampled == 0) {
        return ferry_tuple_create(HEAD_LIMITER, items);
    }
    items[HEAD_LIMITER] = FERRY_TUPLE(
        ferry_float_create(limiter->samples_per_insert), ferry_float_create(limiter->slack),
        ferry_int_create(limiter->sampled), ferry_int_create(limiter->largest_batch));
    return ferry_tuple_create(HEAD_LIMITER + 1, items);
}

static bool parse_limiter(const ferry_value *saved, ferry_limiter *out_limiter) {
    bool is_valid = ferry_is_tuple_of(saved, 4);
    for (size_t index = 0; is_valid && index < 4; index++) {
        is_valid = saved->items[index]->kind == (index < 2 ? FERRY_KIND_FLOAT : FERRY_KIND_INT);
    }
    if (!is_valid) {
        return false;
    }
    ferry_limiter limiter = {saved->items[0]->real, saved->items[1]->real, saved->items[2]->integer,
                             saved->items[3]->integer};
    *out_limiter = limiter;
    return limiter.samples_per_insert >= 0 && limiter.samples_per_insert <= DBL_MAX &&
           (limiter.slack == FERRY_DEFAULT_SLACK ||
            (limiter.slack >= 0 && limiter.slack <= DBL_MAX)) &&
           limiter.largest_batch >= 0 && limiter.largest_batch <= limiter.sampled &&
           limiter.sampled <= MAX_ADDED;
}

bool ferry_selector_parse_head(const ferry_value *head, ferry_selector_state *out_state) {
    bool is_valid =
        ferry_is_tuple_of(head, HEAD_LIMITER) || ferry_is_tuple_of(head, HEAD_LIMITER + 1);
    for (size_t index = 0; is_valid && index < FERRY_HEAD_FIRST_OWN; index++) {
        is_valid =
            head->items[index]->kind == (index < HEAD_ALPHA ? FERRY_KIND_INT : FERRY_KIND_FLOAT);
    }
    if (!is_valid) {
        return false;
    }
    ferry_selector_state state = {.capacity = (size_t)head->items[HEAD_CAPACITY]->integer,
                                  .min_size = (size_t)head->items[HEAD_MIN_SIZE]->integer,
                                  .random = (uint64_t)head->items[HEAD_RANDOM]->integer,
                                  .added = head->items[HEAD_ADDED]->integer,
                                  .count = (size_t)head->items[HEAD_COUNT]->integer,
                                  .alpha = head->items[HEAD_ALPHA]->real,
                                  .beta = head->items[HEAD_BETA]->real,
                                  .highest_priority = head->items[HEAD_HIGHEST_PRIORITY]->real};
    *out_state = state;
    return state.added >= 0 && state.added <= MAX_ADDED && state.count <= (size_t)state.added &&
           state.count <= state.capacity &&
           ferry_check_exponent(state.highest_priority, "", NULL) == FERRY_OK &&
           (head->size == HEAD_LIMITER ||
            parse_limiter(head->items[HEAD_LIMITER], &out_state->limiter));
}

ferry_buffer *ferry_selector_copy_entries(const ferry_selector *selector) {
    size_t count = selector->state.count;
    ferry_buffer *entries = ferry_buffer_create(count * sizeof *selector->entries);
    if (entries) {
        ferry_selector_copy_out(selector, selector->entries, sizeof *selector->entries,
                                ferry_selector_oldest(selector), count, entries->data);
    }
    return entries;
}

static bool are_possible(const ferry_selector *selector, ferry_slots span) {
    for (size_t slot = span.first; slot < span.first + span.count; slot++) {
        ferry_selector_entry entry = selector->entries[slot];
        if (entry.id <= 0 || (size_t)entry.id % selector->state.capacity != slot ||
            !(entry.priority >= 0 && entry.priority <= selector->state.highest_priority)) {
            return false;
        }
    }
    return true;
}

void ferry_selector_read_entries(ferry_file_reader *reader, ferry_selector *selector) {
    ferry_slot_spans spans =
        ferry_selector_spans(selector, ferry_selector_oldest(selector), selector->state.count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2; span++) {
        if (ferry_file_read(reader, selector->entries + span->first,
                            span->count * sizeof *selector->entries) &&
            !are_possible(selector, *span)) {
            ferry_file_refuse(reader, "an item has an impossible id or priority");
        }
    }
}

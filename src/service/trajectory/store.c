#include "service/trajectory/store.h"

#include "base/lock.h"
#include "service/replay/pages.h"

// With a stride, windows fill a small part of the slots, which moves on through all of them. The
// pages behind it are given back, in pieces of whole huge pages.
#define GIVEN_BACK_SLOTS ((size_t)1 << 18)

static size_t capacity_of(const ferry_store *store) {
    return store->selector.state.capacity;
}

ferry_status ferry_store_init(ferry_store *store, const ferry_selector_state *state,
                              ferry_error *error) {
    FERRY_TRY(ferry_selector_init(&store->selector, state, NULL, error));
    size_t least = store->windowing.length + store->windowing.history;
    if (capacity_of(store) < least) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "capacity counts steps, and must be at least the %zu that a window "
                          "needs, not %zu",
                          least, capacity_of(store));
    }
    size_t most_windows = (capacity_of(store) - 1) / store->windowing.stride + 1;
    if (state->min_size > most_windows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "min_size counts windows, and must be at most the %zu that the capacity "
                          "holds at this stride, not %zu",
                          most_windows, state->min_size);
    }
    store->windows = ferry_pages_create(capacity_of(store) * sizeof *store->windows);
    return store->windows ? FERRY_OK
                          : ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                                       "no memory for a capacity of %zu", capacity_of(store));
}

void ferry_store_clear(ferry_store *store) {
    ferry_store_clear_streams(store);
    while (store->runs.first) {
        ferry_stored_run *stored =
            FERRY_OWNER(ferry_list_pop(&store->runs), ferry_stored_run, node);
        ferry_value_release(stored->run);
        free(stored);
    }
    ferry_pages_destroy(store->windows, capacity_of(store) * sizeof *store->windows);
    ferry_selector_clear(&store->selector);
    ferry_form_destroy(store->form);
    ferry_value_release(store->description);
    ferry_value_release(store->windowing.frame_stack);
    free(store->traits);
}

ferry_status ferry_store_set_model(ferry_store *store, const ferry_value *model,
                                   ferry_error *error) {
    ferry_form *form = NULL;
    FERRY_TRY(ferry_form_create(&store->windowing, model, &form, error));
    ferry_value *description = ferry_form_describe(form);
    uint8_t *traits = calloc(form->layout->field_count, 1);
    if (!description || !traits) {
        ferry_form_destroy(form);
        ferry_value_release(description);
        free(traits);
        return ferry_fail_memory(error, "a step's layout");
    }
    ferry_lock();
    store->form = form;
    store->description = description;
    store->traits = traits;
    ferry_unlock();
    return FERRY_OK;
}

// Of the steps from `first` up to `end`, which are in the run.
static double highest_between(const ferry_store *store, const ferry_stored_run *stored,
                              int64_t first, int64_t end) {
    double highest = FERRY_NO_PRIORITY;
    for (int64_t step = first; step < end; step++) {
        double priority = ferry_run_priority(stored->run, store->form->layout,
                                             (size_t)(step - stored->first_step));
        highest = FERRY_MAX(highest, priority);
    }
    return highest;
}

ferry_stored_run *ferry_store_keep(ferry_store *store, ferry_value *run) {
    ferry_stored_run *stored = malloc(sizeof *stored);
    if (!stored) {
        ferry_value_release(run);
        return NULL;
    }
    ferry_run_head head = ferry_run_head_of(run);
    *stored = (ferry_stored_run){.run = run,
                                 .references = 1,
                                 .first_step = head.first_step,
                                 .end_step = head.first_step + head.step_count,
                                 .highest_priority = FERRY_NO_PRIORITY};
    if (head.flags & FERRY_RUN_HAS_PRIORITIES) {
        stored->highest_priority =
            highest_between(store, stored, head.first_step, stored->end_step);
    }
    ferry_list_append(&store->runs, &stored->node);
    store->step_count += head.step_count;
    store->size_bytes += run->size;
    return stored;
}

void ferry_store_release(ferry_store *store, ferry_stored_run *stored) {
    while (stored && --stored->references == 0) {
        ferry_stored_run *next = stored->next;
        store->step_count -= (size_t)(stored->end_step - stored->first_step);
        store->size_bytes -= stored->run->size;
        ferry_node_unlink(&stored->node);
        ferry_value_release(stored->run);
        free(stored);
        stored = next;
    }
}

ferry_window ferry_store_cut(const ferry_store *store, ferry_stored_run *first, int64_t start,
                             size_t step_count, double *out_priority) {
    int64_t needed = ferry_first_needed(&store->windowing, start);
    int64_t end = start + (int64_t)step_count;
    ferry_window window = {first,
                           {.skipped = (uint32_t)(needed - first->first_step),
                            .history = (uint32_t)(start - needed),
                            .step_count = (uint32_t)step_count}};
    first->references++;
    double highest = FERRY_NO_PRIORITY;
    for (const ferry_stored_run *at = first; at && at->first_step < end; at = at->next) {
        window.row.run_count++;
        if (at->highest_priority > highest) {
            double own = at->first_step >= start && at->end_step <= end
                             ? at->highest_priority
                             : highest_between(store, at, FERRY_MAX(start, at->first_step),
                                               FERRY_MIN(end, at->end_step));
            highest = FERRY_MAX(highest, own);
        }
    }
    *out_priority = highest;
    return window;
}

void ferry_store_add_window(ferry_store *store, ferry_window window, double priority) {
    ferry_selector *selector = &store->selector;
    if (selector->state.count == capacity_of(store)) {
        ferry_store_remove_oldest_window(store);
    }
    store->windows[ferry_selector_slot(selector, selector->state.added)] = window;
    pthread_mutex_lock(&selector->mutex);
    ferry_selector_append(selector, 1, priority == FERRY_NO_PRIORITY ? NULL : &priority);
    pthread_mutex_unlock(&selector->mutex);
}

// The slots are empty, so what this gives back is zeros where it matters.
static void give_back(void *slots, size_t slot_bytes, size_t end) {
    madvise((char *)slots + (end - GIVEN_BACK_SLOTS) * slot_bytes, GIVEN_BACK_SLOTS * slot_bytes,
            MADV_DONTNEED);
}

void ferry_store_remove_oldest_window(ferry_store *store) {
    ferry_selector *selector = &store->selector;
    size_t slot = ferry_selector_slot(selector, ferry_selector_oldest(selector));
    ferry_store_release(store, store->windows[slot].first);
    pthread_mutex_lock(&selector->mutex);
    ferry_selector_remove_oldest(selector, 1);
    pthread_mutex_unlock(&selector->mutex);
    size_t end = slot + 1;
    if (end % GIVEN_BACK_SLOTS == 0 &&
        selector->state.count <= capacity_of(store) - GIVEN_BACK_SLOTS) {
        give_back(store->windows, sizeof *store->windows, end);
        give_back(selector->entries, sizeof *selector->entries, end);
        give_back(selector->tree.masses, sizeof *selector->tree.masses, end);
    }
}

// Each pass starts the cache misses that the next would wait for.
static ferry_value *list_runs(const ferry_store *store, const size_t *slots, size_t rows,
                              uint8_t *out_rows) {
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        const ferry_window *window = &store->windows[slots[row]];
        __builtin_prefetch(window->first);
        memcpy(out_rows + row * sizeof window->row, &window->row, sizeof window->row);
        count += window->row.run_count;
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    if (!list) {
        return NULL;
    }
    ferry_value **place = list->items;
    for (size_t row = 0; row < rows; row++) {
        const ferry_window *window = &store->windows[slots[row]];
        const ferry_stored_run *stored = window->first;
        for (size_t left = window->row.run_count; left > 0; left--, stored = stored->next) {
            __builtin_prefetch(stored->run, 1);
            *place++ = stored->run;
        }
    }
    for (size_t index = 0; index < count; index++) {
        ferry_value_retain(list->items[index]);
    }
    return list;
}

ferry_value *ferry_store_draw(const ferry_store *store, const size_t *slots, size_t rows,
                              ferry_value *ids, ferry_value *weights) {
    ferry_value *table = ferry_bytes_create(NULL, rows * sizeof(ferry_draw_row));
    return FERRY_TUPLE(ferry_value_retain(store->description),
                       ferry_bytes_create(store->traits, store->form->layout->field_count), table,
                       table ? list_runs(store, slots, rows, table->data) : NULL,
                       ferry_value_retain(ids), ferry_value_retain(weights));
}

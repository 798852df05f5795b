// Trajectory replays in files. docs/files.md has the format.
#include "service/trajectory/trajectory.h"

#include "service/replay/selector_file.h"

// The places in the head's two tuples.
enum {
    OPTION_LENGTH,
    OPTION_STRIDE,
    OPTION_FRAME_STACK,
    OPTION_COMPRESSES,
    OPTION_COUNT
};

enum {
    CONTENTS_MODEL,
    CONTENTS_TRAITS,
    CONTENTS_RUN_COUNT,
    CONTENTS_COUNT
};

// What comes before a run's bytes. Runs have places from 1 on.
typedef struct run_record {
    uint64_t size_bytes;
    uint64_t previous; // The place of the run that it continues, or 0.
} run_record;

typedef struct window_record {
    uint64_t first_run;
    int64_t start;
    uint64_t step_count;
} window_record;

// Runs never change, so a snapshot only retains them.
typedef struct snapshot {
    ferry_value *head;
    ferry_value *runs;
    uint64_t *previous; // For each run.
    size_t window_count;
    ferry_buffer *entries;
    window_record *windows;
} snapshot;

static ferry_value *create_head(const ferry_store *store) {
    const ferry_windowing *windowing = &store->windowing;
    const ferry_layout *layout = store->form ? store->form->layout : NULL;
    return ferry_selector_create_head(
        &store->selector.state,
        FERRY_TUPLE(ferry_int_create((int64_t)windowing->length),
                    ferry_int_create((int64_t)windowing->stride),
                    ferry_value_retain(windowing->frame_stack),
                    ferry_bool_create(store->compresses)),
        layout ? FERRY_TUPLE(ferry_value_retain(layout->model),
                             ferry_bytes_create(store->traits, layout->field_count),
                             ferry_int_create((int64_t)store->runs.count))
               : ferry_none_create());
}

static ferry_status plan_snapshot(ferry_service *service, ferry_service_job *job,
                                  ferry_error *error) {
    const ferry_store *store = ferry_store_of(service);
    job->cost_bytes = (store->runs.count + store->selector.state.count) * FERRY_ROW_COST_BYTES;
    return FERRY_OK;
}

static ferry_status run_snapshot(ferry_service *service, ferry_service_job *job,
                                 ferry_error *error) {
    const ferry_store *store = ferry_store_of(service);
    const ferry_selector *selector = &store->selector;
    snapshot *self = job->context;
    *self = (snapshot){.head = create_head(store),
                       .runs = ferry_container_create(FERRY_KIND_LIST, store->runs.count),
                       .previous = calloc(store->runs.count + 1, sizeof *self->previous),
                       .window_count = selector->state.count,
                       .entries = ferry_selector_copy_entries(selector),
                       .windows = malloc((selector->state.count + 1) * sizeof *self->windows)};
    if (!self->head || !self->runs || !self->previous || !self->entries || !self->windows) {
        return ferry_fail_memory(error, "a snapshot");
    }
    // From the newest on, so that the next run of a chain has its place already.
    size_t place = store->runs.count;
    for (ferry_node *node = store->runs.last; node; node = node->previous, place--) {
        ferry_stored_run *stored = FERRY_OWNER(node, ferry_stored_run, node);
        stored->place = place;
        self->runs->items[place - 1] = ferry_value_retain(stored->run);
        if (stored->next) {
            self->previous[stored->next->place - 1] = place;
        }
    }
    for (size_t index = 0; index < self->window_count; index++) {
        int64_t serial = ferry_selector_oldest(selector) + (int64_t)index;
        const ferry_window *window = &store->windows[ferry_selector_slot(selector, serial)];
        self->windows[index] =
            (window_record){window->first->place,
                            window->first->first_step + window->row.skipped + window->row.history,
                            window->row.step_count};
    }
    job->result = ferry_none_create();
    return FERRY_OK;
}

// It lets go of each run once that is written, since the buffer may have done so too.
static void write_snapshot(ferry_file_writer *writer, snapshot *self) {
    ferry_file_write_value(writer, self->head, "the buffer");
    ferry_file_write(writer, self->entries->data,
                     self->window_count * sizeof(ferry_selector_entry));
    for (size_t index = 0; index < self->runs->size; index++) {
        ferry_value *run = self->runs->items[index];
        ferry_file_write(writer, &(run_record){run->size, self->previous[index]},
                         sizeof(run_record));
        ferry_file_write(writer, run->data, run->size);
        ferry_value_release(run);
        self->runs->items[index] = NULL;
    }
    ferry_file_write(writer, self->windows, self->window_count * sizeof *self->windows);
}

ferry_status ferry_trajectory_replay_save(ferry_trajectory_replay *replay, const char *path,
                                          int64_t deadline_ns, ferry_error *error) {
    static const ferry_service_operation take_snapshot = {.plan = plan_snapshot,
                                                          .run = run_snapshot};
    FERRY_TRY(ferry_service_check_local(&replay->service, "save", error));
    snapshot self = {0};
    ferry_service_job job = {.context = &self};
    ferry_status status =
        ferry_service_run(&replay->service, &take_snapshot, &job, deadline_ns, error);
    if (status == FERRY_OK) {
        ferry_file_writer writer;
        ferry_file_begin_writing(&writer, path, FERRY_FILE_TRAJECTORIES, deadline_ns, error);
        write_snapshot(&writer, &self);
        status = ferry_file_end_writing(&writer);
    }
    ferry_value_release(self.head);
    ferry_value_release(self.runs);
    free(self.previous);
    ferry_buffer_release(self.entries);
    free(self.windows);
    return status;
}

// What follows fails with FERRY_INVALID_ARGUMENT for a damaged file. It gives FERRY_OK after a
// failure of the reader, which has its own status.

static ferry_status fail_damaged(ferry_error *error, const char *problem) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s", problem);
}

static ferry_status restore_empty(const ferry_value *head, ferry_trajectory_replay **out_replay,
                                  ferry_error *error) {
    ferry_selector_state state;
    const ferry_value *given = ferry_value_item(head, FERRY_HEAD_FIRST_OWN);
    const ferry_value *contents = ferry_value_item(head, FERRY_HEAD_SECOND_OWN);
    if (!ferry_selector_parse_head(head, &state) || !ferry_is_tuple_of(given, OPTION_COUNT) ||
        ferry_int_get(given->items[OPTION_STRIDE]) == 0 ||
        !(contents->kind == FERRY_KIND_NONE ? state.added == 0
                                            : ferry_is_tuple_of(contents, CONTENTS_COUNT))) {
        return fail_damaged(error, "it does not describe a possible trajectory replay");
    }
    ferry_trajectory_options options = {
        .stride = (size_t)ferry_int_get(given->items[OPTION_STRIDE]),
        .frame_stack = given->items[OPTION_FRAME_STACK],
        .no_compression = !ferry_bool_get(given->items[OPTION_COMPRESSES])};
    return ferry_trajectory_replay_create_with(
        &state, (size_t)ferry_int_get(given->items[OPTION_LENGTH]), &options, out_replay, error);
}

// `runs` has those before `place`.
static ferry_status read_run(ferry_file_reader *reader, ferry_store *store, ferry_stored_run **runs,
                             size_t place, ferry_error *error) {
    run_record record;
    if (!ferry_file_read(reader, &record, sizeof record)) {
        return FERRY_OK;
    }
    if (record.size_bytes > reader->left_bytes || record.previous >= place) {
        return fail_damaged(error, "a run has an impossible size or place");
    }
    ferry_value *run = ferry_bytes_create(NULL, record.size_bytes);
    if (!run) {
        return ferry_fail_memory(error, "a run of steps");
    }
    bool was_read = ferry_file_read(reader, run->data, run->size);
    ferry_status status = was_read ? ferry_run_check(run, store->form->layout, FERRY_RUN_OF_A_FILE,
                                                     store->traits, error)
                                   : FERRY_OK;
    if (!was_read || status != FERRY_OK) {
        ferry_value_release(run);
        return status;
    }
    ferry_stored_run *stored = runs[place] = ferry_store_keep(store, run);
    if (!stored) {
        return ferry_fail_memory(error, "a run of steps");
    }
    ferry_stored_run *previous = runs[record.previous];
    if (stored->first_step == stored->end_step ||
        (previous && (previous->next || previous->end_step != stored->first_step))) {
        return fail_damaged(error, "a run does not continue the one before it");
    }
    if (previous) {
        previous->next = stored;
        stored->references++;
    }
    return FERRY_OK;
}

static bool is_possible(const ferry_store *store, const ferry_stored_run *first,
                        window_record record) {
    if (record.start < first->first_step || record.step_count == 0 ||
        record.step_count > store->windowing.length) {
        return false;
    }
    int64_t needed = ferry_first_needed(&store->windowing, record.start);
    if (needed < first->first_step || needed >= first->end_step) {
        return false;
    }
    while (first && first->end_step < record.start + (int64_t)record.step_count) {
        first = first->next;
    }
    return first;
}

static ferry_status read_windows(ferry_file_reader *reader, ferry_store *store,
                                 ferry_stored_run *const *runs, size_t run_count,
                                 ferry_error *error) {
    const ferry_selector *selector = &store->selector;
    window_record record;
    for (int64_t serial = ferry_selector_oldest(selector);
         serial < selector->state.added && ferry_file_read(reader, &record, sizeof record);
         serial++) {
        if (record.first_run == 0 || record.first_run > run_count ||
            !is_possible(store, runs[record.first_run], record)) {
            return fail_damaged(error, "a window does not fit its runs");
        }
        double unused;
        store->windows[ferry_selector_slot(selector, serial)] = ferry_store_cut(
            store, runs[record.first_run], record.start, record.step_count, &unused);
    }
    return FERRY_OK;
}

static ferry_status read_contents(ferry_file_reader *reader, ferry_store *store,
                                  const ferry_value *contents, ferry_error *error) {
    FERRY_TRY(ferry_store_set_model(store, contents->items[CONTENTS_MODEL], error));
    const ferry_value *traits = contents->items[CONTENTS_TRAITS];
    size_t run_count = (size_t)ferry_int_get(contents->items[CONTENTS_RUN_COUNT]);
    if (traits->kind != FERRY_KIND_BYTES || traits->size != store->form->layout->field_count ||
        run_count > reader->left_bytes / sizeof(run_record)) {
        return fail_damaged(error, "its head does not fit its steps");
    }
    memcpy(store->traits, traits->data, traits->size);
    ferry_selector_read_entries(reader, &store->selector);
    ferry_stored_run **runs = calloc(run_count + 1, sizeof *runs);
    if (!runs) {
        return ferry_fail_memory(error, "a file's runs");
    }
    ferry_status status = FERRY_OK;
    for (size_t place = 1;
         status == FERRY_OK && reader->stream.status == FERRY_OK && place <= run_count; place++) {
        status = read_run(reader, store, runs, place, error);
    }
    status = status ?: read_windows(reader, store, runs, run_count, error);
    // What only unfinished windows needed goes here.
    for (size_t place = 1; place <= run_count; place++) {
        ferry_store_release(store, runs[place]);
    }
    free(runs);
    return status;
}

ferry_status ferry_trajectory_replay_load(const char *path, int64_t deadline_ns,
                                          ferry_trajectory_replay **out_replay,
                                          ferry_error *error) {
    ferry_file_reader reader;
    ferry_file_begin_reading(&reader, path, FERRY_FILE_TRAJECTORIES, deadline_ns, error);
    ferry_value *head = ferry_file_read_value(&reader);
    ferry_trajectory_replay *replay = NULL;
    ferry_error cause;
    ferry_status status = head ? restore_empty(head, &replay, &cause) : FERRY_OK;
    if (replay && head->items[FERRY_HEAD_SECOND_OWN]->kind != FERRY_KIND_NONE) {
        status = read_contents(&reader, &replay->store, head->items[FERRY_HEAD_SECOND_OWN], &cause);
    }
    ferry_value_release(head);
    if (status == FERRY_INVALID_ARGUMENT) {
        ferry_file_refuse(&reader, cause.message);
    } else if (status != FERRY_OK) {
        reader.stream.status = ferry_fail_with(error, &cause);
    }
    status = ferry_file_end_reading(&reader);
    if (status != FERRY_OK || !replay) {
        ferry_trajectory_replay_destroy(replay);
        return status;
    }
    ferry_selector_finish_loading(&replay->store.selector);
    *out_replay = replay;
    return FERRY_OK;
}

// A writer checks steps, and gathers each environment's into runs for its sender.
#include "service/trajectory/writer.h"

#include "rpc/client/client.h"
#include "service/replay/numbers.h"
#include "service/replay/shards.h"
#include "value/path.h"

ferry_status ferry_trajectory_writer_create(ferry_trajectory_replay *replay, size_t env_count,
                                            ferry_trajectory_writer **out_writer,
                                            ferry_error *error) {
    if (env_count > FERRY_TRAJECTORY_MAX_ENVS) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "num_envs must be at most 2^20, not %zu",
                          env_count);
    }
    size_t count = env_count ?: 1;
    ferry_trajectory_writer *writer =
        calloc(1, sizeof *writer + count * (sizeof(ferry_remark) + sizeof(double)));
    if (!writer) {
        return ferry_fail_memory(error, "a writer");
    }
    writer->replay = replay;
    writer->env_count = count;
    writer->is_stacked = env_count > 0;
    writer->fork_generation = ferry_fork_generation();
    writer->priorities = (double *)(writer->remarks + count);
    *out_writer = writer;
    return FERRY_OK;
}

// A bool, or the 0 or 1 that stands for one.
static bool read_flag(const ferry_value *flags, size_t index, bool *out_flag) {
    if (ferry_is_sequence(flags)) {
        const ferry_value *item = flags->items[index];
        return !ferry_is_sequence(item) && ferry_element_count(item) == 1 &&
               read_flag(item, 0, out_flag);
    }
    if (!ferry_is_plain_number(flags) &&
        !(flags->kind == FERRY_KIND_TENSOR && flags->dtype <= FERRY_DTYPE_FLOAT64)) {
        return false;
    }
    double real = flags->kind == FERRY_KIND_TENSOR && flags->dtype == FERRY_DTYPE_BOOL
                      ? flags->data[index] != 0
                      : ferry_number_at(flags, index).real;
    *out_flag = real == 1;
    return real == 0 || real == 1;
}

static bool is_single(const ferry_value *given) {
    return !ferry_is_sequence(given) && ferry_tensor_rank(given) == 0;
}

static ferry_status fail_remark(const ferry_trajectory_writer *writer, const char *name,
                                const char *noun, const ferry_value *given, ferry_error *error) {
    return writer->is_stacked
               ? ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "%s must be a %s, or one for each of %zu environments, not %s", name,
                            noun, writer->env_count, ferry_phrase_of(given).text)
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must be a %s, not %s", name, noun,
                            ferry_phrase_of(given).text);
}

static ferry_status read_remarks(ferry_trajectory_writer *writer, const ferry_value *last,
                                 const ferry_value *priority, ferry_error *error) {
    bool has_priority = ferry_value_kind(priority) != FERRY_KIND_NONE;
    if (has_priority) {
        FERRY_TRY(
            is_single(priority) || ferry_numbers_count(priority) == writer->env_count
                ? ferry_numbers_read_priorities(priority, "priority", writer->priorities, error)
                : fail_remark(writer, "priority", "number", priority, error));
    }
    bool fits = !last || is_single(last) || ferry_numbers_count(last) == writer->env_count;
    for (size_t env = 0; fits && env < writer->env_count; env++) {
        ferry_remark *own = &writer->remarks[env];
        own->priority =
            has_priority ? writer->priorities[is_single(priority) ? 0 : env] : FERRY_NO_PRIORITY;
        own->is_last = false;
        fits = !last || read_flag(last, is_single(last) ? 0 : env, &own->is_last);
    }
    return fits ? FERRY_OK : fail_remark(writer, "last", "bool", last, error);
}

// A column holds ints until its first float.
static void write_number(ferry_field *field, size_t env, uint8_t *column, size_t step,
                         bool *has_floats) {
    ferry_number number = ferry_number_at(field->given, env);
    if (!number.is_float) {
        ferry_field_note_int(field, number.integer, 0);
    } else if (!*has_floats) {
        for (size_t before = 0; before < step; before++) {
            ferry_widen_int(column + before * sizeof number.integer);
        }
        *has_floats = true;
        field->floats_from = 0;
    }
    memcpy(column + step * sizeof number.integer,
           *has_floats ? (const void *)&number.real : &number.integer, sizeof number.integer);
}

// Adds what the layout has just matched.
static void write_step(ferry_open_run *run, ferry_layout *layout, size_t env, ferry_remark own) {
    size_t step = run->head.step_count++;
    for (size_t index = 0; index < layout->field_count; index++) {
        ferry_field *field = &layout->fields[index];
        uint8_t *column = run->columns + field->offset * run->capacity;
        size_t size_bytes = field->size_bytes;
        if (ferry_is_number(field->model)) {
            write_number(field, env, column, step, &run->has_floats[index]);
        } else if (field->given->kind == FERRY_KIND_TENSOR) {
            memcpy(column + step * size_bytes, field->given->data + env * size_bytes, size_bytes);
        } else if (field->model->kind == FERRY_KIND_BOOL) {
            column[step] = (uint8_t)field->given->integer;
        } else {
            memcpy(column + step * size_bytes, field->element, size_bytes);
        }
    }
    run->is_due = own.is_due;
    run->priorities[step] = own.priority;
    run->head.flags |= (own.is_last ? FERRY_RUN_ENDS_EPISODE : 0) |
                       (own.priority != FERRY_NO_PRIORITY ? FERRY_RUN_HAS_PRIORITIES : 0);
}

// Hands the sender the runs that are due.
static ferry_status pack_runs(ferry_trajectory_writer *writer, ferry_error *error) {
    ferry_opening *open = &writer->open;
    const ferry_layout *layout = open->form->layout;
    for (size_t env = 0; env < writer->env_count; env++) {
        ferry_open_run *run = &open->runs[env];
        if (!run->is_due) {
            continue;
        }
        if (!ferry_sender_add(&open->sender, env,
                              ferry_run_pack(run, layout, open->compresses, open->scratch))) {
            return ferry_fail_memory(error, "a run of steps");
        }
        ferry_run_head head = run->head;
        bool has_ended = head.flags & FERRY_RUN_ENDS_EPISODE;
        run->head =
            (ferry_run_head){.stream = head.stream,
                             .number = head.number + 1,
                             .first_step = has_ended ? 0 : head.first_step + head.step_count};
        run->is_due = false;
        memset(run->has_floats, false, layout->field_count);
    }
    open->has_due_runs = false;
    return FERRY_OK;
}

// Calls whose timeouts are shorter than the connect timeout reach it together.
static bool gives_up_shard(ferry_trajectory_writer *writer, ferry_status status, int64_t began_ns) {
    ferry_opening *open = &writer->open;
    if (status == FERRY_DEADLINE_EXCEEDED && ferry_shards_is_away(writer->shard)) {
        open->away_ns += ferry_now_ns() - began_ns;
        return open->away_ns >= writer->replay->service.client->connect_timeout_ns;
    }
    open->away_ns = 0;
    return status == FERRY_UNAVAILABLE;
}

static ferry_status drain(ferry_trajectory_writer *writer, int64_t deadline_ns,
                          ferry_error *error) {
    ferry_opening *open = &writer->open;
    // An attempt that cannot wait says nothing about the shard.
    bool may_leave = writer->shard != &writer->replay->service && deadline_ns != 0;
    int64_t began_ns = may_leave ? ferry_now_ns() : 0;
    ferry_status status =
        pack_runs(writer, error) ?: ferry_sender_drain(&open->sender, deadline_ns, error);
    if (may_leave && gives_up_shard(writer, status, began_ns)) {
        ferry_writer_leave_shard(writer);
        return ferry_fail_steps_lost("the writer's shard is away", error);
    }
    if (status == FERRY_DATA_LOSS) {
        ferry_writer_forget_opening(writer);
    }
    return status;
}

static ferry_status check_process(const ferry_trajectory_writer *writer, ferry_error *error) {
    return writer->fork_generation == ferry_fork_generation()
               ? FERRY_OK
               : ferry_fail(error, FERRY_FAILED_PRECONDITION,
                            "this writer is the parent process's; make a new one after a fork");
}

// The windows that an episode has once it has `step_count` steps.
static int64_t count_windows(const ferry_windowing *windowing, int64_t step_count, bool has_ended) {
    int64_t stride = (int64_t)windowing->stride;
    return (has_ended ? step_count + stride - 1 : ferry_next_window(windowing, step_count)) /
           stride;
}

// Whole windows wait for their runs to fill, unless a sample could come to wait for just those:
// they are much of what `min_size` lacks, or of the limiter's slack. So one thread can both append
// and sample. Returns how many windows the next step makes whole.
static int64_t hurry_windows(ferry_trajectory_writer *writer) {
    ferry_opening *open = &writer->open;
    const ferry_windowing *windowing = &open->form->windowing;
    int64_t new_count = 0;
    int64_t held_count = 0;
    for (size_t env = 0; env < writer->env_count; env++) {
        ferry_run_head head = open->runs[env].head;
        ferry_remark *own = &writer->remarks[env];
        int64_t step_count = head.first_step + head.step_count;
        int64_t count = count_windows(windowing, step_count + 1, own->is_last);
        int64_t unsent_count = count - count_windows(windowing, head.first_step, false);
        new_count += count - count_windows(windowing, step_count, false);
        held_count += own->is_due ? 0 : unsent_count;
        own->has_windows = unsent_count > 0;
    }
    int64_t lacking = open->ready_count - writer->replay->window_count - new_count;
    int64_t allowance = open->ready_count > 0 ? FERRY_MAX(lacking, 0) / 2 : open->sender.allowance;
    bool is_urgent = held_count > allowance / writer->replay->writer_count;
    for (size_t env = 0; is_urgent && env < writer->env_count; env++) {
        writer->remarks[env].is_due |= writer->remarks[env].has_windows;
    }
    return new_count;
}

// Says which runs the next step makes due, and returns whether any.
static bool plan_runs(ferry_trajectory_writer *writer, int64_t *out_window_count) {
    ferry_opening *open = &writer->open;
    for (size_t env = 0; env < writer->env_count; env++) {
        ferry_remark *own = &writer->remarks[env];
        own->is_due =
            own->is_last || open->runs[env].head.step_count + 1 >= open->runs[env].capacity;
    }
    bool may_hurry = open->ready_count > 0 || open->sender.allowance != FERRY_ANY_ALLOWANCE;
    *out_window_count = may_hurry ? hurry_windows(writer) : 0;
    bool has_due_runs = false;
    for (size_t env = 0; env < writer->env_count; env++) {
        has_due_runs |= writer->remarks[env].is_due;
    }
    return has_due_runs;
}

ferry_status ferry_trajectory_writer_append(ferry_trajectory_writer *writer,
                                            const ferry_value *step, const ferry_value *last,
                                            const ferry_value *priority, int64_t deadline_ns,
                                            ferry_error *error) {
    ferry_opening *open = &writer->open;
    FERRY_TRY(check_process(writer, error));
    if (writer->is_closed) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "this writer is closed");
    }
    FERRY_TRY(read_remarks(writer, last, priority, error));
    FERRY_TRY(open->form ? FERRY_OK : ferry_writer_open(writer, step, deadline_ns, error));
    FERRY_TRY(ferry_writer_match(writer, open->form->layout, step, error));
    // All that can fail comes before the step is taken.
    if (open->has_due_runs || (open->sender.waiting.first && !open->sender.future)) {
        FERRY_TRY(drain(writer, deadline_ns, error));
    }
    int64_t window_count = 0;
    bool sends = plan_runs(writer, &window_count);
    if (sends) {
        FERRY_TRY(drain(writer, deadline_ns, error));
        FERRY_TRY(ferry_sender_await_room(&open->sender, deadline_ns, error));
    }
    for (size_t env = 0; env < writer->env_count; env++) {
        write_step(&open->runs[env], open->form->layout, env, writer->remarks[env]);
    }
    if (window_count > 0 || open->ready_count > 0) {
        window_count += atomic_fetch_add(&writer->replay->window_count, window_count);
        open->ready_count = window_count < open->ready_count ? open->ready_count : 0;
    }
    open->has_due_runs = sends;
    if (sends) {
        pack_runs(writer, NULL);
        ferry_sender_start(&open->sender, deadline_ns);
    }
    return FERRY_OK;
}

ferry_status ferry_trajectory_writer_flush(ferry_trajectory_writer *writer, int64_t deadline_ns,
                                           ferry_error *error) {
    ferry_opening *open = &writer->open;
    FERRY_TRY(check_process(writer, error));
    if (!open->form) {
        return FERRY_OK;
    }
    for (size_t env = 0; env < writer->env_count; env++) {
        ferry_open_run *run = &open->runs[env];
        run->is_due = run->head.step_count > 0 || run->head.flags & FERRY_RUN_ENDS_EPISODE;
    }
    open->has_due_runs = true;
    return drain(writer, FERRY_MAX(deadline_ns, 1), error);
}

ferry_status ferry_trajectory_writer_close(ferry_trajectory_writer *writer, int64_t deadline_ns,
                                           ferry_error *error) {
    ferry_opening *open = &writer->open;
    FERRY_TRY(check_process(writer, error));
    writer->is_closed = true;
    for (size_t env = 0; open->form && env < writer->env_count; env++) {
        ferry_run_head *head = &open->runs[env].head;
        head->flags |= head->first_step + head->step_count > 0 ? FERRY_RUN_ENDS_EPISODE : 0;
    }
    ferry_sender_close(&open->sender);
    FERRY_TRY(ferry_trajectory_writer_flush(writer, deadline_ns, error));
    ferry_writer_leave_shard(writer);
    return FERRY_OK;
}

void ferry_trajectory_writer_destroy(ferry_trajectory_writer *writer) {
    if (!writer) {
        return;
    }
    ferry_opening *open = &writer->open;
    size_t step_count = ferry_sender_count_steps(&open->sender);
    for (size_t env = 0; open->form && env < writer->env_count; env++) {
        step_count += open->runs[env].head.step_count;
    }
    if (step_count > 0 && writer->fork_generation == ferry_fork_generation()) {
        ferry_log(FERRY_LOG_WARNING,
                  "a writer was dropped with %zu steps that may not have arrived", step_count);
    }
    ferry_writer_leave_shard(writer);
    free(writer);
}

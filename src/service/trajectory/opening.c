// A writer's first step, at which it agrees with its buffer on how steps are packed.
#include "service/trajectory/writer.h"

#include "service/replay/shards.h"

void ferry_writer_forget_opening(ferry_trajectory_writer *writer) {
    ferry_opening *open = &writer->open;
    writer->replay->writer_count -= open->form != NULL;
    ferry_sender_clear(&open->sender);
    if (open->runs) {
        free(open->runs->columns);
        free(open->runs->priorities);
        free(open->runs->has_floats);
    }
    free(open->runs);
    free(open->scratch);
    ferry_form_destroy(open->form);
    *open = (ferry_opening){0};
}

void ferry_writer_leave_shard(ferry_trajectory_writer *writer) {
    ferry_writer_forget_opening(writer);
    ferry_service_release(writer->shard);
    writer->shard = NULL;
}

static ferry_status create_runs(ferry_opening *open, size_t env_count, size_t capacity,
                                ferry_error *error) {
    const ferry_layout *layout = open->form->layout;
    uint64_t first_stream = 0;
    FERRY_TRY(ferry_random_fill(&first_stream, sizeof first_stream, error));
    open->scratch = malloc(ferry_run_bound(layout, capacity));
    open->sender.tails = calloc(env_count, sizeof(ferry_tail));
    ferry_open_run *runs = open->runs = calloc(env_count, sizeof *runs);
    if (runs) {
        runs->columns = malloc(env_count * capacity * layout->record_bytes);
        runs->priorities = malloc(env_count * capacity * sizeof(double));
        runs->has_floats = calloc(env_count, layout->field_count * sizeof(bool));
    }
    if (!open->scratch || !open->sender.tails || !runs || !runs->columns || !runs->priorities ||
        !runs->has_floats) {
        return ferry_fail_memory(error, "a writer's steps");
    }
    for (size_t env = 0; env < env_count; env++) {
        runs[env] =
            (ferry_open_run){.head.stream = first_stream + env,
                             .capacity = capacity,
                             .columns = runs->columns + env * capacity * layout->record_bytes,
                             .priorities = runs->priorities + env * capacity,
                             .has_floats = runs->has_floats + env * layout->field_count};
    }
    return FERRY_OK;
}

static ferry_status fail_reply(const ferry_trajectory_writer *writer, const ferry_value *reply,
                               ferry_error *error) {
    return ferry_service_fail_reply(writer->shard, FERRY_TRAJECTORY_OPEN, ferry_value_retain(reply),
                                    error);
}

static ferry_status adopt(ferry_trajectory_writer *writer, const ferry_value *reply,
                          ferry_error *error) {
    ferry_opening *open = &writer->open;
    if (!ferry_is_tuple_of(reply, FERRY_OPENED_LENGTH)) {
        return fail_reply(writer, reply, error);
    }
    FERRY_TRY(ferry_form_parse(reply->items[FERRY_OPENED_FORM], &open->form, error));
    writer->replay->writer_count++;
    size_t run_steps = (size_t)ferry_int_get(reply->items[FERRY_OPENED_RUN_STEPS]);
    size_t trait_count = 0;
    const uint8_t *traits = ferry_bytes_get(reply->items[FERRY_OPENED_TRAITS], &trait_count);
    if (trait_count == 0 || trait_count != open->form->layout->field_count || run_steps == 0 ||
        run_steps > ferry_max_run_steps(open->form->layout)) {
        return fail_reply(writer, reply, error);
    }
    for (size_t index = 0; index < trait_count; index++) {
        ferry_field *field = &open->form->layout->fields[index];
        field->floats_from = traits[index] & FERRY_HAS_FLOATS ? 0 : FERRY_NEVER;
        field->long_ints_until = traits[index] & FERRY_HAS_INTS_BEYOND_FLOAT64 ? 1 : 0;
    }
    int64_t lacking = FERRY_MIN(ferry_int_get(reply->items[FERRY_OPENED_LACKING]),
                                (int64_t)FERRY_REPLAY_MAX_CAPACITY);
    open->ready_count = lacking > 0 ? writer->replay->window_count + lacking : 0;
    open->compresses = ferry_bool_get(reply->items[FERRY_OPENED_COMPRESSES]);
    open->sender =
        (ferry_sender){.service = writer->shard,
                       .windowing = &open->form->windowing,
                       .incarnation = ferry_int_get(reply->items[FERRY_OPENED_INCARNATION]),
                       .allowance = ferry_int_get(reply->items[FERRY_OPENED_ALLOWANCE]),
                       .env_count = writer->env_count};
    return create_runs(open, writer->env_count, run_steps, error);
}

ferry_status ferry_writer_match(const ferry_trajectory_writer *writer, ferry_layout *layout,
                                const ferry_value *step, ferry_error *error) {
    size_t rows = 0;
    FERRY_TRY(ferry_layout_match(layout, step, writer->is_stacked, 0, &rows, error));
    return rows == writer->env_count
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "step must have a row for each of %zu environments, not %zu rows",
                            writer->env_count, rows);
}

ferry_status ferry_writer_open(ferry_trajectory_writer *writer, const ferry_value *step,
                               int64_t deadline_ns, ferry_error *error) {
    if (deadline_ns == 0 && writer->replay->service.client) {
        return ferry_fail_wait(error, FERRY_DEADLINE_EXCEEDED, "the replay buffer");
    }
    ferry_layout *layout = NULL;
    ferry_value *reply = NULL;
    ferry_status status =
        ferry_layout_create_for(step, writer->is_stacked, FERRY_OF_STEPS, &layout, error)
            ?: ferry_writer_match(writer, layout, step, error);
    if (status == FERRY_OK && !writer->shard) {
        status = ferry_shards_choose(&writer->replay->service, FERRY_TRAJECTORY_TURN, deadline_ns,
                                     &writer->shard, error);
    }
    status = status
                 ?: ferry_service_call(writer->shard, FERRY_TRAJECTORY_OPEN,
                                       FERRY_ARGS(ferry_value_retain(layout->model)), deadline_ns,
                                       &reply, error);
    status = status ?: adopt(writer, reply, error);
    ferry_layout_destroy(layout);
    ferry_value_release(reply);
    if (status != FERRY_OK) {
        ferry_writer_leave_shard(writer);
    }
    return status;
}

// A server can rewrite a draw that came through shared memory. So each number in it is read once,
// and checked where it is used.
#include "service/trajectory/draw.h"

#include "service/trajectory/compression.h"

// How many runs ahead of its copy a run is fetched into the cache.
#define PREFETCHED_RUNS 4
#define PREFETCHED_BYTES ((size_t)1024)

typedef struct unpacker {
    const ferry_form *form;
    size_t rows;
    const uint8_t *traits;
    uint8_t **outputs;   // For each field, the data of its tensor in the sample.
    bool *holds_floats;  // For each field, whether that tensor does where the model has a number.
    size_t output_count; // So far.
    // Made when they are first needed:
    ferry_buffer *column; // A run's, of which only a part is wanted.
    ferry_buffer *frames; // A window's, before they are stacked.
    ferry_error *error;
} unpacker;

// A window, and the runs that it lies in.
typedef struct window {
    ferry_draw_row row;
    ferry_value *const *runs;
} window;

static ferry_status fail_damaged(ferry_error *error) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a sample's windows do not fit their runs");
}

static ferry_value *create_output(const ferry_value *model, const void *context) {
    unpacker *self = *(unpacker *const *)context;
    if (!ferry_is_field(model)) {
        return ferry_value_retain(model);
    }
    size_t index = self->output_count++;
    uint8_t traits = self->traits[index];
    int64_t shape[FERRY_MAX_RANK] = {(int64_t)self->rows, (int64_t)self->form->windowing.length,
                                     (int64_t)self->form->frames[index]};
    size_t rank = self->form->frames[index] > 0 ? 3 : 2;
    for (size_t axis = 1; axis < ferry_tensor_rank(model); axis++) {
        shape[rank++] = model->shape[axis];
    }
    bool holds_floats = ferry_is_number(model) && traits & FERRY_HAS_FLOATS;
    ferry_dtype dtype = model->kind == FERRY_KIND_TENSOR ? model->dtype
                        : model->kind == FERRY_KIND_BOOL ? FERRY_DTYPE_BOOL
                        : holds_floats                   ? FERRY_DTYPE_FLOAT64
                                                         : FERRY_DTYPE_INT64;
    ferry_value *output = ferry_tensor_create(dtype, rank, shape, NULL);
    if (output) {
        output->is_from_numbers = model->kind != FERRY_KIND_TENSOR &&
                                  !(holds_floats && traits & FERRY_HAS_INTS_BEYOND_FLOAT32);
        self->outputs[index] = output->data;
        self->holds_floats[index] = holds_floats;
    }
    return output;
}

// A decoder may read its input twice, so it gets none that a peer can rewrite.
static ferry_status decompress(const ferry_value *run, ferry_column column, uint8_t *out,
                               size_t out_bytes, ferry_error *error) {
    const uint8_t *data = run->data + column.offset;
    if (!run->buffer || !run->buffer->is_shared) {
        return ferry_decompress(data, column.size_bytes, out, out_bytes, error);
    }
    ferry_value *copy = ferry_bytes_create(data, column.size_bytes);
    ferry_status status = copy ? ferry_decompress(copy->data, copy->size, out, out_bytes, error)
                               : ferry_fail_memory(error, "a sample");
    ferry_value_release(copy);
    return status;
}

// Copies `count` of the `step_count` steps of a run's field, from `first` on.
static ferry_status read_run(unpacker *self, const ferry_value *run, size_t step_count,
                             size_t index, size_t first, size_t count, uint8_t *out) {
    const ferry_layout *layout = self->form->layout;
    size_t step_bytes = layout->fields[index].size_bytes;
    size_t raw_bytes = step_count * step_bytes;
    ferry_column column = ferry_run_column(run, index);
    if (!ferry_column_fits(column, run, raw_bytes)) {
        return fail_damaged(self->error);
    }
    const uint8_t *raw = run->data + column.offset;
    if (column.flags & FERRY_COLUMN_IS_COMPRESSED) {
        if (count == step_count) {
            return decompress(run, column, out, raw_bytes, self->error);
        }
        self->column =
            self->column ?: ferry_buffer_create(ferry_max_run_steps(layout) * layout->record_bytes);
        FERRY_TRY(self->column ? decompress(run, column, self->column->data, raw_bytes, self->error)
                               : ferry_fail_memory(self->error, "a sample"));
        raw = self->column->data;
    }
    memcpy(out, raw + first * step_bytes, count * step_bytes);
    if (self->holds_floats[index] && !(column.flags & FERRY_COLUMN_HAS_FLOATS)) {
        for (size_t step = 0; step < count; step++) {
            ferry_widen_int(out + step * step_bytes);
        }
    }
    return FERRY_OK;
}

// Copies a field of the window's steps, and of the `history` before them.
static ferry_status read_steps(unpacker *self, const window *drawn, size_t index, size_t history,
                               size_t max_run_steps, uint8_t *out) {
    size_t step_bytes = self->form->layout->fields[index].size_bytes;
    size_t skipped = (size_t)drawn->row.skipped + drawn->row.history - history;
    size_t left = history + drawn->row.step_count;
    for (size_t place = 0; place < drawn->row.run_count && left > 0; place++) {
        size_t step_count = ferry_run_head_of(drawn->runs[place]).step_count;
        if (step_count > max_run_steps) {
            return fail_damaged(self->error);
        }
        size_t first = FERRY_MIN(skipped, step_count);
        size_t count = FERRY_MIN(left, step_count - first);
        if (count > 0) {
            FERRY_TRY(read_run(self, drawn->runs[place], step_count, index, first, count, out));
        }
        skipped -= first;
        left -= count;
        out += count * step_bytes;
    }
    return left == 0 ? FERRY_OK : fail_damaged(self->error);
}

// The frames are laid out in a row, behind copies of the episode's first where it has too few. Each
// stack is then one piece of that row.
static ferry_status stack_steps(unpacker *self, const window *drawn, size_t index,
                                size_t max_run_steps, uint8_t *out) {
    const ferry_form *form = self->form;
    size_t step_bytes = form->layout->fields[index].size_bytes;
    size_t frames = form->frames[index];
    size_t history = FERRY_MIN(drawn->row.history, frames - 1);
    size_t missing = frames - 1 - history;
    // No field has more frames in a row than the sample has of it in one window.
    self->frames =
        self->frames ?: ferry_buffer_create(form->windowing.length * form->sampled_step_bytes);
    if (!self->frames) {
        return ferry_fail_memory(self->error, "a sample");
    }
    uint8_t *row = self->frames->data;
    FERRY_TRY(read_steps(self, drawn, index, history, max_run_steps, row + missing * step_bytes));
    for (size_t frame = 0; frame < missing; frame++) {
        memcpy(row + frame * step_bytes, row + missing * step_bytes, step_bytes);
    }
    for (size_t step = 0; step < drawn->row.step_count; step++) {
        memcpy(out + step * frames * step_bytes, row + step * step_bytes, frames * step_bytes);
    }
    return FERRY_OK;
}

static ferry_status unpack_window(unpacker *self, const window *drawn, size_t row,
                                  size_t max_run_steps) {
    const ferry_form *form = self->form;
    size_t length = form->windowing.length;
    size_t step_count = drawn->row.step_count;
    for (size_t index = 0; index < form->layout->field_count; index++) {
        size_t frames = form->frames[index] ?: 1;
        size_t step_bytes = form->layout->fields[index].size_bytes * frames;
        uint8_t *out = self->outputs[index] + row * length * step_bytes;
        FERRY_TRY(frames > 1 ? stack_steps(self, drawn, index, max_run_steps, out)
                             : read_steps(self, drawn, index, 0, max_run_steps, out));
        if (step_count < length) {
            memset(out + step_count * step_bytes, 0, (length - step_count) * step_bytes);
        }
    }
    return FERRY_OK;
}

static void prefetch(const ferry_value *run) {
    for (size_t offset = 0; offset < FERRY_MIN(run->size, PREFETCHED_BYTES); offset += 64) {
        __builtin_prefetch(run->data + offset);
    }
}

static ferry_status unpack_rows(unpacker *self, const ferry_value *draw, uint8_t *mask) {
    const ferry_value *runs = draw->items[FERRY_DRAW_RUNS];
    size_t length = self->form->windowing.length;
    size_t max_run_steps = ferry_max_run_steps(self->form->layout);
    size_t used_count = 0;
    size_t fetched_count = 0;
    for (size_t row = 0; row < self->rows; row++) {
        window drawn = {.runs = runs->items + used_count};
        memcpy(&drawn.row, draw->items[FERRY_DRAW_ROWS]->data + row * sizeof drawn.row,
               sizeof drawn.row);
        __asm__ volatile("" : : "r"(&drawn) : "memory"); // No second read of the bytes.
        used_count += drawn.row.run_count;
        if (used_count > runs->size || drawn.row.step_count == 0 || drawn.row.step_count > length) {
            return fail_damaged(self->error);
        }
        while (fetched_count < FERRY_MIN(used_count + PREFETCHED_RUNS, runs->size)) {
            prefetch(runs->items[fetched_count++]);
        }
        FERRY_TRY(unpack_window(self, &drawn, row, max_run_steps));
        memset(mask + row * length, true, drawn.row.step_count);
        memset(mask + row * length + drawn.row.step_count, false, length - drawn.row.step_count);
    }
    return FERRY_OK;
}

static bool is_bytes(const ferry_value *value, size_t size_bytes) {
    return value->kind == FERRY_KIND_BYTES && value->size == size_bytes;
}

static bool is_vector(const ferry_value *value, ferry_dtype dtype, size_t rows) {
    return value->kind == FERRY_KIND_TENSOR && value->dtype == dtype && value->rank == 1 &&
           (size_t)value->shape[0] == rows;
}

static bool has_parts(const ferry_value *draw, const ferry_layout *layout, size_t rows) {
    const ferry_value *runs = draw->items[FERRY_DRAW_RUNS];
    bool fits = is_bytes(draw->items[FERRY_DRAW_TRAITS], layout->field_count) &&
                is_bytes(draw->items[FERRY_DRAW_ROWS], rows * sizeof(ferry_draw_row)) &&
                is_vector(draw->items[FERRY_DRAW_IDS], FERRY_DTYPE_INT64, rows) &&
                is_vector(draw->items[FERRY_DRAW_WEIGHTS], FERRY_DTYPE_FLOAT32, rows) &&
                runs->kind == FERRY_KIND_LIST;
    for (size_t index = 0; fits && index < runs->size; index++) {
        fits = runs->items[index]->kind == FERRY_KIND_BYTES &&
               runs->items[index]->size >= ferry_run_table_end(layout);
    }
    return fits;
}

static ferry_status unpack(const ferry_value *draw, const ferry_form *form,
                           ferry_value **out_sample, ferry_error *error) {
    size_t rows = ferry_element_count(draw->items[FERRY_DRAW_IDS]);
    FERRY_TRY(ferry_form_check_sample(form, rows, error));
    if (!has_parts(draw, form->layout, rows)) {
        return fail_damaged(error);
    }
    size_t field_count = form->layout->field_count;
    unpacker self = {.form = form,
                     .rows = rows,
                     .traits = draw->items[FERRY_DRAW_TRAITS]->data,
                     .outputs = malloc(field_count * (sizeof(uint8_t *) + sizeof(bool))),
                     .error = error};
    if (!self.outputs) {
        return ferry_fail_memory(error, "a sample");
    }
    self.holds_floats = (bool *)(self.outputs + field_count);
    int64_t shape[] = {(int64_t)rows, (int64_t)form->windowing.length};
    ferry_value *sample =
        FERRY_TUPLE(ferry_value_map(form->layout->model, create_output, &(unpacker *){&self}),
                    ferry_tensor_create(FERRY_DTYPE_BOOL, 2, shape, NULL),
                    ferry_value_own(draw->items[FERRY_DRAW_IDS]),
                    ferry_value_own(draw->items[FERRY_DRAW_WEIGHTS]));
    ferry_status status = sample ? unpack_rows(&self, draw, sample->items[1]->data)
                                 : ferry_fail_memory(error, "a sample");
    ferry_buffer_release(self.column);
    ferry_buffer_release(self.frames);
    free(self.outputs);
    if (status != FERRY_OK) {
        ferry_value_release(sample);
        return status;
    }
    *out_sample = sample;
    return FERRY_OK;
}

ferry_status ferry_draw_unpack(const ferry_value *draw, const ferry_form *form,
                               ferry_value **out_sample, ferry_error *error) {
    if (draw->kind != FERRY_KIND_TUPLE || draw->size != FERRY_DRAW_LENGTH) {
        return fail_damaged(error);
    }
    ferry_form *parsed = NULL;
    FERRY_TRY(form ? FERRY_OK : ferry_form_parse(draw->items[FERRY_DRAW_FORM], &parsed, error));
    ferry_status status = unpack(draw, form ?: parsed, out_sample, error);
    ferry_form_destroy(parsed);
    return status;
}

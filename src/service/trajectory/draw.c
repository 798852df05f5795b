// A server can rewrite a draw that came through shared memory. So each number in it is read once,
// and checked where it is used.
#include "service/trajectory/draw.h"

#include "base/workers.h"
#include "service/trajectory/compression.h"

// How much of a run is fetched into the cache while the window before it is copied.
#define PREFETCHED_BYTES ((size_t)1024)

// A thread takes about so much of a sample at a time.
#define PIECE_BYTES (128 * FERRY_KIB)

// A sample gets a helper for each so many bytes, which take far longer than waking it.
#define HELPED_BYTES (2 * FERRY_MIB)
#define MAX_HELPERS ((size_t)3)

// A window, and the runs that it lies in.
typedef struct window {
    ferry_draw_row row;
    ferry_value *const *runs;
} window;

// A field's tensor in the sample.
typedef struct output {
    uint8_t *data;
    bool holds_floats; // Where the model has a number.
} output;

// A sample that is being filled.
typedef struct filling {
    const ferry_form *form;
    size_t max_run_steps;
    size_t rows;
    window *windows;
    const uint8_t *traits;
    output *outputs;
    size_t output_count; // So far.
    uint8_t *mask;
    size_t piece_rows;
    atomic_size_t next_row;
    atomic_bool has_failed;
    ferry_error cause; // The first thread's that failed.
} filling;

// One thread's part in that.
typedef struct unpacker {
    const filling *sample;
    // Made when they are first needed:
    ferry_buffer *column; // A run's, of which only a part is wanted.
    ferry_buffer *frames; // A window's, before they are stacked.
    ferry_error *error;
} unpacker;

static ferry_status fail_damaged(ferry_error *error) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a sample's windows do not fit their runs");
}

static ferry_value *create_output(const ferry_value *model, const void *context) {
    filling *self = *(filling *const *)context;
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
    ferry_value *tensor = ferry_tensor_create(dtype, rank, shape, NULL);
    if (tensor) {
        tensor->is_from_numbers = model->kind != FERRY_KIND_TENSOR &&
                                  !(holds_floats && traits & FERRY_HAS_INTS_BEYOND_FLOAT32);
        self->outputs[index] = (output){tensor->data, holds_floats};
    }
    return tensor;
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
    const ferry_layout *layout = self->sample->form->layout;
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
            self->column ?: ferry_buffer_create(self->sample->max_run_steps * layout->record_bytes);
        FERRY_TRY(self->column ? decompress(run, column, self->column->data, raw_bytes, self->error)
                               : ferry_fail_memory(self->error, "a sample"));
        raw = self->column->data;
    }
    memcpy(out, raw + first * step_bytes, count * step_bytes);
    if (self->sample->outputs[index].holds_floats && !(column.flags & FERRY_COLUMN_HAS_FLOATS)) {
        for (size_t step = 0; step < count; step++) {
            ferry_widen_int(out + step * step_bytes);
        }
    }
    return FERRY_OK;
}

// Copies a field of the window's steps, and of the `history` before them.
static ferry_status read_steps(unpacker *self, const window *drawn, size_t index, size_t history,
                               uint8_t *out) {
    size_t step_bytes = self->sample->form->layout->fields[index].size_bytes;
    size_t skipped = (size_t)drawn->row.skipped + drawn->row.history - history;
    size_t left = history + drawn->row.step_count;
    for (size_t place = 0; place < drawn->row.run_count && left > 0; place++) {
        size_t step_count = ferry_run_head_of(drawn->runs[place]).step_count;
        if (step_count > self->sample->max_run_steps) {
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
static ferry_status stack_steps(unpacker *self, const window *drawn, size_t index, uint8_t *out) {
    const ferry_form *form = self->sample->form;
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
    FERRY_TRY(read_steps(self, drawn, index, history, row + missing * step_bytes));
    for (size_t frame = 0; frame < missing; frame++) {
        memcpy(row + frame * step_bytes, row + missing * step_bytes, step_bytes);
    }
    for (size_t step = 0; step < drawn->row.step_count; step++) {
        memcpy(out + step * frames * step_bytes, row + step * step_bytes, frames * step_bytes);
    }
    return FERRY_OK;
}

static ferry_status unpack_window(unpacker *self, const window *drawn, size_t row) {
    const ferry_form *form = self->sample->form;
    size_t length = form->windowing.length;
    size_t step_count = drawn->row.step_count;
    for (size_t index = 0; index < form->layout->field_count; index++) {
        size_t frames = form->frames[index] ?: 1;
        size_t step_bytes = form->layout->fields[index].size_bytes * frames;
        uint8_t *out = self->sample->outputs[index].data + row * length * step_bytes;
        FERRY_TRY(frames > 1 ? stack_steps(self, drawn, index, out)
                             : read_steps(self, drawn, index, 0, out));
        if (step_count < length) {
            memset(out + step_count * step_bytes, 0, (length - step_count) * step_bytes);
        }
    }
    memset(self->sample->mask + row * length, true, step_count);
    memset(self->sample->mask + row * length + step_count, false, length - step_count);
    return FERRY_OK;
}

static void prefetch(const window *drawn) {
    for (size_t place = 0; place < FERRY_MIN(drawn->row.run_count, 2); place++) {
        const ferry_value *run = drawn->runs[place];
        for (size_t offset = 0; offset < FERRY_MIN(run->size, PREFETCHED_BYTES); offset += 64) {
            __builtin_prefetch(run->data + offset);
        }
    }
}

static void unpack_pieces(void *context) {
    filling *sample = context;
    ferry_error cause;
    unpacker self = {.sample = sample, .error = &cause};
    ferry_status status = FERRY_OK;
    for (size_t row;
         status == FERRY_OK &&
         (row = atomic_fetch_add(&sample->next_row, sample->piece_rows)) < sample->rows;) {
        size_t end = FERRY_MIN(row + sample->piece_rows, sample->rows);
        for (; status == FERRY_OK && row < end; row++) {
            prefetch(&sample->windows[FERRY_MIN(row + 2, end - 1)]);
            status = unpack_window(&self, &sample->windows[row], row);
        }
    }
    if (status != FERRY_OK && !atomic_exchange(&sample->has_failed, true)) {
        sample->cause = cause;
    }
    ferry_buffer_release(self.column);
    ferry_buffer_release(self.frames);
}

static ferry_status fill(filling *sample, const ferry_value *draw, ferry_error *error) {
    const ferry_value *runs = draw->items[FERRY_DRAW_RUNS];
    size_t length = sample->form->windowing.length;
    size_t used_count = 0;
    for (size_t row = 0; row < sample->rows; row++) {
        window *drawn = &sample->windows[row];
        drawn->runs = runs->items + used_count;
        memcpy(&drawn->row, draw->items[FERRY_DRAW_ROWS]->data + row * sizeof drawn->row,
               sizeof drawn->row);
        __asm__ volatile("" : : "r"(drawn) : "memory"); // No second read of the bytes.
        used_count += drawn->row.run_count;
        if (used_count > runs->size || drawn->row.step_count == 0 ||
            drawn->row.step_count > length) {
            return fail_damaged(error);
        }
    }
    size_t window_bytes = length * sample->form->sampled_step_bytes;
    sample->piece_rows = PIECE_BYTES / window_bytes + 1;
    ferry_work_share(unpack_pieces, sample,
                     FERRY_MIN(sample->rows * window_bytes / HELPED_BYTES, MAX_HELPERS));
    return sample->has_failed ? ferry_fail_with(error, &sample->cause) : FERRY_OK;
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
    filling self = {.form = form,
                    .max_run_steps = ferry_max_run_steps(form->layout),
                    .rows = rows,
                    .windows =
                        malloc(rows * sizeof(window) + form->layout->field_count * sizeof(output)),
                    .traits = draw->items[FERRY_DRAW_TRAITS]->data};
    if (!self.windows) {
        return ferry_fail_memory(error, "a sample");
    }
    self.outputs = (output *)(self.windows + rows);
    int64_t shape[] = {(int64_t)rows, (int64_t)form->windowing.length};
    ferry_value *sample =
        FERRY_TUPLE(ferry_value_map(form->layout->model, create_output, &(filling *){&self}),
                    ferry_tensor_create(FERRY_DTYPE_BOOL, 2, shape, NULL),
                    ferry_value_own(draw->items[FERRY_DRAW_IDS]),
                    ferry_value_own(draw->items[FERRY_DRAW_WEIGHTS]));
    self.mask = sample ? sample->items[1]->data : NULL;
    ferry_status status = sample ? fill(&self, draw, error) : ferry_fail_memory(error, "a sample");
    free(self.windows);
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

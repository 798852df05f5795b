// Counts a batch of scores and targets. The meter changes only once all of it has been read.
#include "service/meter/meter.h"
#include "service/meter/place.h"
#include "service/meter/reals.h"

#include <math.h>

// Up to so many positive targets in a row, a pass for each costs less than finding its best
// classes.
#define MAX_PLACED 8

// A target is a probability. Mixing two in bfloat16 can give this much, which counts as 1.
#define MAX_TARGET 1.01

// A sample is one row, or the clips of one video.
typedef struct batch {
    const ferry_meter_settings *settings;
    const ferry_value *scores;
    const ferry_value *target;
    const ferry_value *mask;
    size_t rows;
    size_t classes;
    size_t clips;
    bool has_indices;
    bool is_read_in_place;
    ferry_instructions instructions;
    // Each has room for a row, unless the batch has indices and is read in place.
    double *sample_scores;
    double *sample_target;
    double *clip;
    size_t *best;
    ferry_tally tally;
} batch;

static size_t largest_k(const ferry_meter_settings *settings) {
    return (size_t)settings->topk[settings->topk_count - 1];
}

static ferry_status check_ranks(const ferry_meter *meter, size_t scores_rank, size_t target_rank,
                                ferry_error *error) {
    if (meter->settings.kind == FERRY_METER_MEAN) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a mean takes no scores");
    }
    if (scores_rank != 2) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "scores must have rank 2, (rows, classes), not rank %zu", scores_rank);
    }
    if (target_rank != 1 && target_rank != 2) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "target must have rank 1 or 2, not rank %zu", target_rank);
    }
    return FERRY_OK;
}

ferry_status ferry_meter_validate(const ferry_meter *meter, size_t scores_rank,
                                  const int64_t *scores_shape, size_t target_rank,
                                  ferry_error *error) {
    ferry_status status = check_ranks(meter, scores_rank, target_rank, error);
    if (status == FERRY_OK && (int64_t)largest_k(&meter->settings) >= scores_shape[1]) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "every k must be below the %" PRId64 " classes, but topk has %zu",
                          scores_shape[1], largest_k(&meter->settings));
    }
    return status;
}

static ferry_status check_shapes(batch *self, ferry_error *error) {
    const ferry_value *target = self->target;
    self->rows = (size_t)self->scores->shape[0];
    self->classes = (size_t)self->scores->shape[1];
    self->has_indices = target->rank == 1 || target->shape[1] == 1;
    if ((size_t)target->shape[0] != self->rows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "scores have %zu rows, but target has %" PRId64, self->rows,
                          target->shape[0]);
    }
    if (!self->has_indices && (size_t)target->shape[1] != self->classes) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "scores have %zu classes, but target has %" PRId64, self->classes,
                          target->shape[1]);
    }
    if (self->classes == 1) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "scores have only 1 class, which would always be the best; for a binary "
                          "classifier's logits, put a column of zeros before them");
    }
    if (largest_k(self->settings) > self->classes) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "scores have only %zu classes, but topk has %zu", self->classes,
                          largest_k(self->settings));
    }
    return ferry_mask_check(self->mask, self->rows, error);
}

static ferry_status check_whole_videos(const batch *self, ferry_error *error) {
    size_t kept = 0;
    for (size_t row = 0; self->clips > 1 && row < self->rows; row++) {
        kept += ferry_mask_keeps(self->mask, row);
    }
    if (kept % self->clips != 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the batch splits a video: its %zu %srows are no multiple of %zu clips",
                          kept, self->mask ? "unmasked " : "", self->clips);
    }
    return FERRY_OK;
}

static ferry_status make_room(batch *self, ferry_error *error) {
    if (self->has_indices && self->is_read_in_place) {
        return FERRY_OK;
    }
    self->sample_scores = calloc(self->classes, 3 * sizeof(double) + sizeof(size_t));
    if (!self->sample_scores) {
        return ferry_fail_memory(error, "a row of scores");
    }
    self->sample_target = self->sample_scores + self->classes;
    self->clip = self->sample_target + self->classes;
    self->best = (size_t *)(self->clip + self->classes);
    return FERRY_OK;
}

static void read_row(const batch *self, const ferry_value *tensor, size_t row, double *out_row) {
    ferry_reals_read(tensor, row * self->classes, self->classes, out_row);
}

// The first row from `row` on that counts, or the count of rows.
static size_t next_kept(const batch *self, size_t row) {
    while (row < self->rows && !ferry_mask_keeps(self->mask, row)) {
        row++;
    }
    return row;
}

static ferry_status refuse_nan(const batch *self, size_t row, ferry_error *error) {
    for (size_t index = 0; index < self->classes; index++) {
        if (isnan(ferry_real_at(self->scores, row * self->classes + index))) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT, "scores[%zu, %zu] is NaN", row, index);
        }
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                      "the mean score of the video at row %zu is NaN", row);
}

static bool has_same_target(const batch *self, size_t first, size_t row) {
    if (self->has_indices) {
        return ferry_real_at(self->target, first) == ferry_real_at(self->target, row);
    }
    read_row(self, self->target, row, self->clip);
    bool is_same = true;
    for (size_t index = 0; index < self->classes; index++) {
        is_same &= self->clip[index] == self->sample_target[index];
    }
    return is_same;
}

// Sums the clips that begin at `first`, which orders the classes as their mean does.
static ferry_status read_clips(batch *self, size_t first, size_t *out_last, ferry_error *error) {
    read_row(self, self->scores, first, self->sample_scores);
    size_t row = first;
    for (size_t clip = 1; clip < self->clips; clip++) {
        row = next_kept(self, row + 1);
        // Only a mask that another thread changes meanwhile runs out.
        if (row == self->rows || !has_same_target(self, first, row)) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "rows %zu and %zu are clips of one video, but their labels differ",
                              first, row);
        }
        read_row(self, self->scores, row, self->clip);
        for (size_t index = 0; index < self->classes; index++) {
            self->sample_scores[index] += self->clip[index];
        }
    }
    *out_last = row;
    return FERRY_OK;
}

// The classes of a sample whose target is above 0.
typedef struct positives {
    size_t count;
    size_t labels[MAX_PLACED]; // The first of them.
} positives;

static ferry_status read_index(batch *self, size_t row, positives *out, ferry_error *error) {
    double label = ferry_real_at(self->target, row);
    if (!(label >= 0 && label < (double)self->classes) || label != (double)(size_t)label) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "target[%zu] must be a label in the range 0 to %zu, not %.17g", row,
                          self->classes - 1, label);
    }
    out->labels[out->count++] = (size_t)label;
    self->tally.weight += 1;
    return FERRY_OK;
}

static ferry_status read_weights(batch *self, size_t row, positives *out, ferry_error *error) {
    read_row(self, self->target, row, self->sample_target);
    double sum = 0;
    for (size_t index = 0; index < self->classes; index++) {
        double weight = self->sample_target[index];
        if (weight == 0) {
            continue;
        }
        if (!(weight > 0 && weight <= MAX_TARGET)) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "target[%zu, %zu] must be from 0 to 1, not %g", row, index, weight);
        }
        if (out->count < MAX_PLACED) {
            out->labels[out->count] = index;
        }
        out->count++;
        sum += FERRY_MIN(weight, 1);
    }
    self->tally.weight += sum;
    return FERRY_OK;
}

// Adds a class's target to the sample's share for each k that reaches `place`.
static void credit(const ferry_meter_settings *settings, size_t place, double weight,
                   double *shares) {
    bool takes_largest =
        settings->kind == FERRY_METER_ACCURACY || settings->kind == FERRY_METER_VIDEO_ACCURACY;
    weight = FERRY_MIN(weight, 1);
    for (int64_t index = 0; index < settings->topk_count; index++) {
        if (place < (size_t)settings->topk[index]) {
            shares[index] =
                takes_largest ? FERRY_MAX(shares[index], weight) : shares[index] + weight;
        }
    }
}

// Returns false if a score is NaN.
static bool score_sample(batch *self, size_t row, const positives *found, double *shares) {
    ferry_score_row scores = {(const unsigned char *)self->sample_scores, self->classes,
                              FERRY_DTYPE_FLOAT64, self->instructions};
    if (self->is_read_in_place) {
        scores.dtype = self->scores->dtype;
        scores.data = self->scores->data + row * self->classes * ferry_dtype_size(scores.dtype);
    }
    if (found->count == 0 || found->count > MAX_PLACED) {
        if (ferry_place_of(&scores, 0) < 0) {
            return false;
        }
    }
    if (found->count > MAX_PLACED) {
        if (self->is_read_in_place) {
            read_row(self, self->scores, row, self->sample_scores);
        }
        size_t count = largest_k(self->settings);
        ferry_place_best(self->sample_scores, self->classes, count, self->best);
        for (size_t place = 0; place < count; place++) {
            credit(self->settings, place, self->sample_target[self->best[place]], shares);
        }
        return true;
    }
    for (size_t index = 0; index < found->count; index++) {
        size_t label = found->labels[index];
        int64_t place = ferry_place_of(&scores, label);
        if (place < 0) {
            return false;
        }
        credit(self->settings, (size_t)place, self->has_indices ? 1 : self->sample_target[label],
               shares);
    }
    return true;
}

static ferry_status count_samples(batch *self, ferry_error *error) {
    size_t sum_count = ferry_meter_sum_count(self->settings);
    size_t last = 0;
    for (size_t row = next_kept(self, 0); row < self->rows; row = next_kept(self, last + 1)) {
        last = row;
        positives found = {0};
        ferry_status status = self->has_indices ? read_index(self, row, &found, error)
                                                : read_weights(self, row, &found, error);
        if (status == FERRY_OK && !self->is_read_in_place) {
            status = read_clips(self, row, &last, error);
        }
        if (status != FERRY_OK) {
            return status;
        }
        double shares[FERRY_METER_MAX_TOPK];
        memset(shares, 0, sum_count * sizeof *shares);
        if (!score_sample(self, row, &found, shares)) {
            return refuse_nan(self, row, error);
        }
        for (size_t index = 0; index < sum_count; index++) {
            self->tally.sums[index] += shares[index];
        }
        self->tally.rows += 1;
    }
    return FERRY_OK;
}

static ferry_status check_batch(const ferry_meter *meter, batch *self, ferry_error *error) {
    ferry_status status = ferry_reals_check(self->scores, "scores", error);
    if (status == FERRY_OK) {
        status = ferry_reals_check(self->target, "target", error);
    }
    if (status == FERRY_OK) {
        status = check_ranks(meter, self->scores->rank, self->target->rank, error);
    }
    if (status == FERRY_OK) {
        status = check_shapes(self, error);
    }
    return status == FERRY_OK ? check_whole_videos(self, error) : status;
}

ferry_status ferry_meter_update(ferry_meter *meter, const ferry_value *scores,
                                const ferry_value *target,
                                const ferry_meter_update_options *options, ferry_error *error) {
    const ferry_meter_settings *settings = &meter->settings;
    int64_t clips = options && options->is_train ? settings->clips_train : settings->clips_test;
    batch self = {
        .settings = settings,
        .scores = scores,
        .target = target,
        .mask = options ? options->mask : NULL,
        .clips = (size_t)FERRY_MAX(clips, 1),
        .is_read_in_place = clips <= 1 && ferry_tensor_dtype(scores) >= FERRY_DTYPE_FLOAT16,
        .instructions = ferry_instructions_detect(),
    };
    ferry_status status = check_batch(meter, &self, error);
    if (status != FERRY_OK || self.rows == 0) {
        return status;
    }
    status = make_room(&self, error);
    if (status == FERRY_OK) {
        status = count_samples(&self, error);
    }
    free(self.sample_scores);
    return status == FERRY_OK ? ferry_meter_add(meter, &self.tally, error) : status;
}

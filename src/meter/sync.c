// Sums a meter over its ranks, in one all-gather.
//
// A collective can succeed on some ranks and fail on others, and those cannot tell. So a rank keeps
// two anchors: the total that its last sync gave and the total that this built on, each with what
// the rank has offered on top of it. Whoever missed a result still has the total that it built on.
// A sync gathers both anchors of every rank, finds a total that all have, and adds what each has
// offered since. Every rank does the same sums in the same order, and so gets the same bits.
//
// Ranks that synced apart may have equal totals by chance, so a total also has a random origin.
#include "base/fork.h"
#include "meter/meter.h"

#define PART_VERSION 1

// What a rank sends.
typedef struct part {
    bool is_newcomer; // Has no total, and nobody has counted its offers: it can build on any.
    double origin;    // For the total that this sync makes. Rank 0's is used.
    ferry_anchor latest;
    ferry_anchor previous;
} part;

// A part travels as doubles: these, each k, and then its four tallies without their unused sums.
enum {
    AT_VERSION,
    AT_NEWCOMER,
    AT_ORIGIN,
    AT_LATEST_ORIGIN,
    AT_PREVIOUS_ORIGIN,
    AT_KIND,
    AT_CLIPS_TRAIN,
    AT_CLIPS_TEST,
    AT_TOPK_COUNT,
    AT_TOPK,
    TALLIES = 4,
    MAX_LENGTH = AT_TOPK + FERRY_METER_MAX_TOPK + TALLIES * sizeof(ferry_tally) / sizeof(double)
};

static ferry_status take_turn(ferry_meter *meter, int64_t deadline_ns, ferry_error *error) {
    while (meter->is_syncing && meter->sync_generation == ferry_fork_generation()) {
        ferry_status status = ferry_wait(&meter->sync_ended, NULL, deadline_ns);
        if (status != FERRY_OK) {
            return ferry_fail_wait(error, status, "another sync of this meter");
        }
    }
    meter->is_syncing = true;
    meter->sync_generation = ferry_fork_generation();
    return FERRY_OK;
}

static part offer(ferry_meter *meter, uint64_t random) {
    ferry_meter_counts *counts = &meter->counts;
    ferry_tally_add(&counts->latest.offered, &counts->fresh);
    ferry_tally_add(&counts->previous.offered, &counts->fresh);
    counts->fresh = (ferry_tally){0};
    part mine = {
        .is_newcomer = counts->latest.total.rows == 0 && !counts->is_in_doubt,
        .origin = (double)(random % FERRY_MAX_EXACT + 1),
        .latest = counts->latest,
        .previous = counts->previous,
    };
    counts->is_in_doubt = counts->latest.offered.rows > 0;
    return mine;
}

static ferry_tally *tally_of(part *self, size_t index) {
    ferry_anchor *anchor = index < 2 ? &self->latest : &self->previous;
    return index % 2 ? &anchor->offered : &anchor->total;
}

static size_t tally_length(const ferry_meter_settings *settings) {
    return offsetof(ferry_tally, sums) / sizeof(double) + ferry_meter_sum_count(settings);
}

// Where a tally begins, or with TALLIES where the part ends.
static size_t tally_offset(const ferry_meter_settings *settings, size_t index) {
    return AT_TOPK + (size_t)settings->topk_count + index * tally_length(settings);
}

static ferry_value *pack(const ferry_meter_settings *settings, part *mine) {
    double numbers[MAX_LENGTH] = {
        [AT_VERSION] = PART_VERSION,
        [AT_NEWCOMER] = mine->is_newcomer,
        [AT_ORIGIN] = mine->origin,
        [AT_LATEST_ORIGIN] = mine->latest.origin,
        [AT_PREVIOUS_ORIGIN] = mine->previous.origin,
        [AT_KIND] = (double)settings->kind,
        [AT_CLIPS_TRAIN] = (double)settings->clips_train,
        [AT_CLIPS_TEST] = (double)settings->clips_test,
        [AT_TOPK_COUNT] = (double)settings->topk_count,
    };
    for (int64_t index = 0; index < settings->topk_count; index++) {
        numbers[AT_TOPK + index] = (double)settings->topk[index];
    }
    for (size_t index = 0; index < TALLIES; index++) {
        memcpy(numbers + tally_offset(settings, index), tally_of(mine, index),
               tally_length(settings) * sizeof(double));
    }
    int64_t length = (int64_t)tally_offset(settings, TALLIES);
    return ferry_tensor_create(FERRY_DTYPE_FLOAT64, 1, &length, numbers);
}

static int64_t setting_of(double number) {
    return number >= 0 && number <= INT32_MAX ? (int64_t)number : -1;
}

static ferry_status unpack(const ferry_meter_settings *ours, const ferry_value *tensor, size_t rank,
                           part *out_part, ferry_error *error) {
    double numbers[MAX_LENGTH] = {0};
    size_t size_bytes = ferry_tensor_size_bytes(tensor);
    if (ferry_tensor_dtype(tensor) == FERRY_DTYPE_FLOAT64 && size_bytes > 0) {
        memcpy(numbers, ferry_tensor_data(tensor), FERRY_MIN(size_bytes, sizeof numbers));
    }
    ferry_meter_settings theirs = {
        .kind = setting_of(numbers[AT_KIND]),
        .clips_train = setting_of(numbers[AT_CLIPS_TRAIN]),
        .clips_test = setting_of(numbers[AT_CLIPS_TEST]),
        .topk_count = setting_of(numbers[AT_TOPK_COUNT]),
    };
    for (int64_t index = 0; index < FERRY_MIN(theirs.topk_count, FERRY_METER_MAX_TOPK); index++) {
        theirs.topk[index] = setting_of(numbers[AT_TOPK + index]);
    }
    if (numbers[AT_VERSION] != PART_VERSION ||
        size_bytes != tally_offset(&theirs, TALLIES) * sizeof(double)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "rank %zu is not syncing a meter of this version", rank);
    }
    if (memcmp(&theirs, ours, sizeof theirs) != 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "rank %zu syncs %s, but this rank %s",
                          rank, ferry_meter_describe(&theirs).text,
                          ferry_meter_describe(ours).text);
    }
    out_part->is_newcomer = numbers[AT_NEWCOMER] != 0;
    out_part->origin = numbers[AT_ORIGIN];
    out_part->latest.origin = numbers[AT_LATEST_ORIGIN];
    out_part->previous.origin = numbers[AT_PREVIOUS_ORIGIN];
    for (size_t index = 0; index < TALLIES; index++) {
        memcpy(tally_of(out_part, index), numbers + tally_offset(ours, index),
               tally_length(ours) * sizeof(double));
        if (!ferry_tally_is_valid(ours, tally_of(out_part, index))) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT, "rank %zu sent impossible counts",
                              rank);
        }
    }
    return FERRY_OK;
}

static bool has_same_total(const ferry_anchor *left, const ferry_anchor *right) {
    bool is_equal = (left->origin == right->origin || left->origin == 0 || right->origin == 0) &&
                    left->total.rows == right->total.rows &&
                    left->total.weight == right->total.weight;
    for (size_t index = 0; index < FERRY_METER_MAX_TOPK; index++) {
        is_equal &= left->total.sums[index] == right->total.sums[index];
    }
    return is_equal;
}

// What a rank has offered on top of `base`, or NULL if it does not have that total.
static const ferry_tally *offered_since(const part *sent, const ferry_anchor *base) {
    if (sent->is_newcomer || has_same_total(&sent->latest, base)) {
        return &sent->latest.offered;
    }
    return has_same_total(&sent->previous, base) ? &sent->previous.offered : NULL;
}

// Returns the first rank that does not have `base`, or else `count`.
static size_t sum_on(const ferry_anchor *base, const part *parts, size_t count,
                     ferry_tally *out_total) {
    *out_total = base->total;
    for (size_t rank = 0; rank < count; rank++) {
        const ferry_tally *offered = offered_since(&parts[rank], base);
        if (!offered) {
            return rank;
        }
        ferry_tally_add(out_total, offered);
    }
    return count;
}

// Replaces the anchors of `mine` with those after the sync.
static ferry_status combine(const ferry_meter_settings *settings, const part *parts, size_t count,
                            part *mine, ferry_error *error) {
    size_t guide = 0;
    while (guide + 1 < count && parts[guide].is_newcomer) {
        guide++;
    }
    ferry_tally total;
    const ferry_anchor *base = &parts[guide].latest;
    size_t stranger = sum_on(base, parts, count, &total);
    if (stranger < count) {
        base = &parts[guide].previous;
        if (sum_on(base, parts, count, &total) < count) {
            return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                              "ranks %zu and %zu go on from different synced counts (%.0f and %.0f "
                              "rows); load the same state on every rank, or reset them all",
                              guide, stranger, parts[guide].latest.total.rows,
                              parts[stranger].latest.total.rows);
        }
    }
    const ferry_tally *offered = offered_since(mine, base);
    if (!offered || !ferry_tally_is_valid(settings, &total)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the ranks' counts overflow, or leave out this rank's");
    }
    ferry_anchor previous = {base->total, *offered, base->origin};
    mine->previous = previous;
    mine->latest = (ferry_anchor){
        .total = total, .origin = total.rows == base->total.rows ? base->origin : parts[0].origin};
    return FERRY_OK;
}

static ferry_status absorb(const ferry_meter *meter, const ferry_value *gathered, part *mine,
                           ferry_error *error) {
    size_t count = ferry_value_count(gathered);
    if (count == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the all-gather gave no list of parts");
    }
    part *parts = calloc(count, sizeof *parts);
    if (!parts) {
        return ferry_fail_memory(error, "the ranks' counts");
    }
    ferry_status status = FERRY_OK;
    for (size_t rank = 0; status == FERRY_OK && rank < count; rank++) {
        status =
            unpack(&meter->settings, ferry_value_item(gathered, rank), rank, &parts[rank], error);
    }
    if (status == FERRY_OK) {
        status = combine(&meter->settings, parts, count, mine, error);
    }
    free(parts);
    return status;
}

static ferry_status gather_in_group(void *group, const ferry_value *sent, int64_t deadline_ns,
                                    ferry_value **out_parts, ferry_error *error) {
    return ferry_group_all_gather(group, sent, deadline_ns, out_parts, error);
}

// Whether a sync over a group is known to have failed on every rank.
static bool is_void(const ferry_error *cause) {
    return !cause->may_have_run &&
           (cause->code == FERRY_DEADLINE_EXCEEDED || cause->code == FERRY_INVALID_ARGUMENT);
}

ferry_status ferry_meter_sync_through(ferry_meter *meter, ferry_meter_gather_fn gather,
                                      void *context, int64_t deadline_ns, ferry_error *error) {
    uint64_t random = 0;
    ferry_status status = ferry_random_fill(&random, sizeof random, error);
    if (status != FERRY_OK) {
        return status;
    }
    ferry_lock();
    status = take_turn(meter, deadline_ns, error);
    if (status != FERRY_OK) {
        ferry_unlock();
        return status;
    }
    bool was_in_doubt = meter->counts.is_in_doubt;
    part mine = offer(meter, random);
    uint64_t replacements = meter->replacements;
    ferry_unlock();

    ferry_value *sent = pack(&meter->settings, &mine);
    ferry_value *gathered = NULL;
    status = sent ? gather(context, sent, deadline_ns, &gathered, error)
                  : ferry_fail_memory(error, "a meter's counts");
    if (status == FERRY_OK) {
        status = absorb(meter, gathered, &mine, error);
        ferry_value_release(gathered);
    }
    ferry_value_release(sent);

    ferry_lock();
    // A reset that came meanwhile counts as having come after.
    bool is_current = replacements == meter->replacements;
    if (is_current && status == FERRY_OK) {
        meter->counts.latest = mine.latest;
        meter->counts.previous = mine.previous;
        meter->counts.is_in_doubt = false;
    } else if (is_current && gather == gather_in_group && is_void(error)) {
        meter->counts.is_in_doubt = was_in_doubt;
    }
    meter->is_syncing = false;
    ferry_condition_broadcast(&meter->sync_ended);
    ferry_unlock();
    return status;
}

static ferry_status gather_alone(void *context, const ferry_value *sent, int64_t deadline_ns,
                                 ferry_value **out_parts, ferry_error *error) {
    *out_parts = FERRY_LIST(ferry_value_retain(sent));
    return *out_parts ? FERRY_OK : ferry_fail_memory(error, "a meter's counts");
}

ferry_status ferry_meter_sync(ferry_meter *meter, ferry_group *group, int64_t deadline_ns,
                              ferry_error *error) {
    return ferry_meter_sync_through(meter, group ? gather_in_group : gather_alone, group,
                                    deadline_ns, error ?: &(ferry_error){0});
}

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
#include "service/meter/part.h"

typedef ferry_meter_part part;

FERRY_LETS_GO static ferry_status take_turn(ferry_meter *meter, int64_t deadline_ns,
                                            ferry_error *error) {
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

static part offer(ferry_meter_counts *counts, double origin) {
    ferry_tally_add(&counts->latest.offered, &counts->fresh);
    ferry_tally_add(&counts->previous.offered, &counts->fresh);
    counts->fresh = (ferry_tally){0};
    part mine = {
        .is_newcomer =
            counts->latest.total.rows == 0 && !counts->is_in_doubt && !counts->latest.has_loaded,
        .origin = origin,
        .id = counts->id,
        .latest = counts->latest,
        .previous = counts->previous,
        .loaded = counts->loaded,
    };
    counts->is_in_doubt = counts->latest.offered.rows > 0 || counts->latest.has_loaded;
    return mine;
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

// The anchor with what a rank has on top of `base`, or NULL if it does not have that total.
static const ferry_anchor *anchor_on(const part *sent, const ferry_anchor *base) {
    if (sent->is_newcomer || has_same_total(&sent->latest, base)) {
        return &sent->latest;
    }
    return has_same_total(&sent->previous, base) ? &sent->previous : NULL;
}

// The first rank that does not have `base`, or else `count`.
static size_t find_rank_without(const ferry_anchor *base, const part *parts, size_t count) {
    size_t rank = 0;
    while (rank < count && anchor_on(&parts[rank], base)) {
        rank++;
    }
    return rank;
}

// Every rank has `base`.
static ferry_status sum_on(const ferry_anchor *base, const part *parts, size_t count,
                           ferry_tally *out_total, ferry_error *error) {
    ferry_meter_offer *offers = calloc(count, (FERRY_METER_MAX_LOADED + 1) * sizeof *offers);
    if (!offers) {
        return ferry_fail_memory(error, "the ranks' counts");
    }
    size_t used = 0;
    for (size_t rank = 0; rank < count; rank++) {
        const part *sent = &parts[rank];
        const ferry_anchor *anchor = anchor_on(sent, base);
        for (size_t index = 0; anchor->has_loaded && index < sent->loaded.count; index++) {
            const ferry_meter_source *source = &sent->loaded.items[index];
            offers[used++] = (ferry_meter_offer){
                .id = source->id, .digest = source->digest, .tally = &source->tally, .rank = rank};
        }
        offers[used++] =
            (ferry_meter_offer){.id = sent->id, .tally = &anchor->offered, .rank = rank};
    }
    *out_total = base->total;
    ferry_status status = ferry_meter_offers_add(offers, used, out_total, error);
    free(offers);
    return status;
}

// Replaces the anchors of `mine` with those after the sync.
static ferry_status combine(const ferry_meter_settings *settings, const part *parts, size_t count,
                            part *mine, ferry_error *error) {
    size_t reference = 0;
    while (reference + 1 < count && parts[reference].is_newcomer) {
        reference++;
    }
    const ferry_anchor *base = &parts[reference].latest;
    size_t lacking = find_rank_without(base, parts, count);
    if (lacking < count) {
        base = &parts[reference].previous;
        if (find_rank_without(base, parts, count) < count) {
            return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                              "ranks %zu and %zu go on from different synced counts (%.0f and %.0f "
                              "rows); load the same state on every rank, or reset them all",
                              reference, lacking, parts[reference].latest.total.rows,
                              parts[lacking].latest.total.rows);
        }
    }
    ferry_tally total;
    FERRY_TRY(sum_on(base, parts, count, &total, error));
    const ferry_anchor *own = anchor_on(mine, base);
    if (!own || !ferry_tally_is_valid(settings, &total)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the ranks' counts overflow, or leave out this rank's");
    }
    ferry_anchor previous = {base->total, own->offered, base->origin, own->has_loaded};
    mine->previous = previous;
    mine->latest = (ferry_anchor){
        .total = total, .origin = total.rows == base->total.rows ? base->origin : parts[0].origin};
    return FERRY_OK;
}

static ferry_status add_gathered(const ferry_meter *meter, const ferry_value *gathered, part *mine,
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
        status = ferry_meter_part_unpack(&meter->settings, ferry_value_item(gathered, rank), rank,
                                         &parts[rank], error);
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
static bool failed_everywhere(const ferry_error *cause) {
    return !cause->may_have_run &&
           (cause->code == FERRY_DEADLINE_EXCEEDED || cause->code == FERRY_INVALID_ARGUMENT);
}

ferry_status ferry_meter_sync_through(ferry_meter *meter, ferry_meter_gather_fn gather,
                                      void *context, int64_t deadline_ns, ferry_error *error) {
    double origin = 0;
    FERRY_TRY(ferry_meter_draw_id(&origin, error));
    ferry_lock();
    ferry_status status = ferry_meter_counts_take_id(&meter->counts, error);
    if (status == FERRY_OK) {
        status = take_turn(meter, deadline_ns, error);
    }
    if (status != FERRY_OK) {
        ferry_unlock();
        return status;
    }
    bool was_in_doubt = meter->counts.is_in_doubt;
    part mine = offer(&meter->counts, origin);
    uint64_t replacements = meter->replacements;
    ferry_unlock();

    ferry_value *sent = ferry_meter_part_pack(&meter->settings, &mine);
    ferry_value *gathered = NULL;
    status = sent ? gather(context, sent, deadline_ns, &gathered, error)
                  : ferry_fail_memory(error, "a meter's counts");
    if (status == FERRY_OK) {
        status = add_gathered(meter, gathered, &mine, error);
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
    } else if (is_current && gather == gather_in_group && failed_everywhere(error)) {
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

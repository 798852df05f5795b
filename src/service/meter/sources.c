// Tells a copy of unsynced counts from other counts that happen to be equal.
//
// A meter counts under a random id, which no other meter ever adds to: one that loads its state
// keeps those counts as a source of their own, and counts on under a new id. So of two sources with
// one id, on top of one total, the one with fewer rows is an earlier copy of the other.
#include "base/fork.h"
#include "base/system.h"
#include "base/table.h"
#include "service/meter/meter.h"

static double id_of(uint64_t bits) {
    return (double)(bits % FERRY_MAX_EXACT + 1);
}

ferry_status ferry_meter_draw_id(double *out_id, ferry_error *error) {
    uint64_t random = 0;
    ferry_status status = ferry_random_fill(&random, sizeof random, error);
    *out_id = status == FERRY_OK ? id_of(random) : 0;
    return status;
}

ferry_status ferry_meter_source_of_unknown(const ferry_tally *tally, ferry_meter_source *out_source,
                                           ferry_error *error) {
    out_source->id = id_of(ferry_hash_bytes(0, tally, sizeof *tally));
    out_source->tally = *tally;
    return ferry_meter_draw_id(&out_source->digest, error);
}

ferry_tally ferry_meter_sources_sum(const ferry_meter_sources *sources) {
    ferry_tally sum = {0};
    for (size_t index = 0; index < sources->count; index++) {
        ferry_tally_add(&sum, &sources->items[index].tally);
    }
    return sum;
}

ferry_meter_sources ferry_meter_counts_unsynced(const ferry_meter_counts *counts) {
    ferry_meter_sources sources =
        counts->latest.has_loaded ? counts->loaded : (ferry_meter_sources){0};
    ferry_meter_source own = {.id = counts->id, .tally = counts->latest.offered};
    ferry_tally_add(&own.tally, &counts->fresh);
    if (own.tally.rows > 0) {
        sources.items[sources.count++] = own;
    }
    return sources;
}

// Whoever merges the same two sources gets the same digest.
static void merge_oldest(ferry_meter_sources *sources) {
    ferry_meter_source *first = &sources->items[0];
    const ferry_meter_source *second = &sources->items[1];
    const double merged[] = {first->digest, first->tally.rows, second->id, second->tally.rows};
    first->digest = id_of(ferry_hash_bytes(0, merged, sizeof merged));
    ferry_tally_add(&first->tally, &second->tally);
    sources->count--;
    memmove(&sources->items[1], &sources->items[2],
            (sources->count - 1) * sizeof(ferry_meter_source));
}

void ferry_meter_counts_load(ferry_meter_counts *counts, const ferry_meter_sources *unsynced) {
    counts->loaded = *unsynced;
    if (counts->loaded.count > FERRY_METER_MAX_LOADED) {
        merge_oldest(&counts->loaded);
    }
    counts->latest.offered = (ferry_tally){0};
    counts->latest.has_loaded = unsynced->count > 0;
    counts->previous = counts->latest;
    counts->fresh = (ferry_tally){0};
    counts->id = 0;
}

ferry_status ferry_meter_counts_take_id(ferry_meter_counts *counts, ferry_error *error) {
    if (counts->id != 0 && counts->generation != ferry_fork_generation()) {
        ferry_meter_sources inherited = ferry_meter_counts_unsynced(counts);
        ferry_meter_counts_load(counts, &inherited);
    }
    counts->generation = ferry_fork_generation();
    return counts->id != 0 ? FERRY_OK : ferry_meter_draw_id(&counts->id, error);
}

static int compare_places(const void *left, const void *right) {
    size_t first = ((const ferry_meter_offer *)left)->place;
    size_t second = ((const ferry_meter_offer *)right)->place;
    return (first > second) - (first < second);
}

// Puts the offers of one source side by side, the latest copy first.
static int compare_sources(const void *left, const void *right) {
    const ferry_meter_offer *first = left;
    const ferry_meter_offer *second = right;
    if (first->id != second->id) {
        return first->id < second->id ? -1 : 1;
    }
    if (first->tally->rows != second->tally->rows) {
        return first->tally->rows > second->tally->rows ? -1 : 1;
    }
    return compare_places(left, right);
}

ferry_status ferry_meter_offers_add(ferry_meter_offer *offers, size_t count, ferry_tally *total,
                                    ferry_error *error) {
    for (size_t index = 0; index < count; index++) {
        offers[index].place = index;
    }
    qsort(offers, count, sizeof *offers, compare_sources);
    size_t kept = 0;
    for (size_t index = 0; index < count; index++) {
        const ferry_meter_offer *last = kept > 0 ? &offers[kept - 1] : NULL;
        if (!last || last->id != offers[index].id) {
            offers[kept++] = offers[index];
        } else if (last->digest != offers[index].digest) {
            return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                              "ranks %zu and %zu cannot tell which counts they share: they loaded "
                              "equal states of version 1, or share counts from more than %d loads "
                              "ago; load that state on one rank only, or see \"States\" in "
                              "docs/meters.md",
                              last->rank, offers[index].rank, FERRY_METER_MAX_LOADED);
        }
    }
    // Back in the order of the ranks, so that every run rounds in the same way.
    qsort(offers, kept, sizeof *offers, compare_places);
    for (size_t index = 0; index < kept; index++) {
        ferry_tally_add(total, offers[index].tally);
    }
    return FERRY_OK;
}

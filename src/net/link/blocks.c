// The sender's side of an arena. The lowest gap that fits is lent, so warm pages are used again.
#include "net/link/region.h"

#include <unistd.h>

// Freeing pages holds the lock, so a large arena is trimmed in steps.
#define TRIM_STEP_BYTES (32 * FERRY_MIB)
#define TRIM_STEP_NS (10 * FERRY_MILLISECOND)

// Messages that come up to this far apart, such as a learner's weights, find warm pages.
#define MAX_TRIM_DELAY_NS (10 * FERRY_SECOND)

static bool is_lent(const ferry_region *region, uint64_t slot) {
    return region->out.slots_in_use[slot / 64] & ferry_slot_bit(slot);
}

static void drop_ended_loans(ferry_region *region) {
    size_t kept = 0;
    for (size_t index = 0; index < region->loan_count; index++) {
        if (is_lent(region, region->loans[index].block.slot)) {
            region->loans[kept++] = region->loans[index];
        }
    }
    region->loan_count = kept;
    region->has_warm_gaps = true;
}

static void reclaim(ferry_region *region) {
    bool has_returns = false;
    for (size_t word = 0; word < FERRY_LENGTH(region->out.slots_in_use); word++) {
        atomic_ullong *returned = &region->out.header->returned_blocks[word];
        if (region->out.slots_in_use[word] &&
            atomic_load_explicit(returned, memory_order_relaxed)) {
            region->out.slots_in_use[word] &=
                ~atomic_exchange_explicit(returned, 0, memory_order_acquire);
            has_returns = true;
        }
    }
    if (has_returns) {
        drop_ended_loans(region);
    }
}

static size_t end_of_loans(const ferry_region *region) {
    return region->loan_count > 0 ? region->loans[region->loan_count - 1].end : 0;
}

static void free_gaps(ferry_region *region) {
    for (size_t index = 0, start = 0; index < region->loan_count; index++) {
        ferry_direction_free_pages(&region->out, start, region->loans[index].block.offset);
        start = region->loans[index].end;
    }
    region->has_warm_gaps = false;
}

// Frees what a whole period has not needed.
static void trim(ferry_timer *timer) {
    ferry_region *region = FERRY_OWNER(timer, ferry_region, trim_timer);
    // A forked child may still have its parent's region, whose pages it must leave alone.
    if (region->generation != ferry_fork_generation()) {
        return;
    }
    reclaim(region);
    size_t needed_end = FERRY_MAX(region->recent_end, end_of_loans(region));
    size_t step_bytes = FERRY_MIN(region->warm_end - needed_end, TRIM_STEP_BYTES);
    ferry_direction_free_pages(&region->out, region->warm_end - step_bytes, region->warm_end);
    region->warm_end -= step_bytes;
    region->was_trimmed |= step_bytes > 0;
    if (region->warm_end > needed_end) {
        ferry_timer_start(timer, ferry_deadline_after(TRIM_STEP_NS), trim);
        return;
    }
    if (region->recent_end == 0 && region->has_warm_gaps) {
        free_gaps(region);
        region->was_trimmed = true;
    }
    region->recent_end = 0;
    if (region->warm_end > 0) {
        ferry_timer_start(timer, ferry_buffer_next_trim_ns() + region->trim_delay_ns, trim);
    }
}

// If a trim came between two loans, later trims wait as long as that pause took.
static void schedule_trim(ferry_region *region) {
    int64_t now_ns = ferry_now_ns();
    if (region->was_trimmed) {
        int64_t pause_ns = (now_ns - region->lent_ns) / FERRY_SECOND * FERRY_SECOND;
        region->trim_delay_ns = pause_ns <= MAX_TRIM_DELAY_NS ? pause_ns : 0;
    }
    if (region->was_trimmed || !ferry_timer_is_running(&region->trim_timer)) {
        ferry_timer_start(&region->trim_timer, ferry_buffer_next_trim_ns() + region->trim_delay_ns,
                          trim);
    }
    region->was_trimmed = false;
    region->lent_ns = now_ns;
}

static uint64_t take_slot(ferry_region *region) {
    size_t word = 0;
    while (region->out.slots_in_use[word] == UINT64_MAX) {
        word++;
    }
    uint64_t slot = 64 * word + (uint64_t)__builtin_ctzll(~region->out.slots_in_use[word]);
    region->out.slots_in_use[word] |= ferry_slot_bit(slot);
    return slot;
}

uint8_t *ferry_region_lend(ferry_region *region, size_t size_bytes, ferry_block *out_block) {
    if (!region->loans) {
        region->loans = malloc(FERRY_MAX_BLOCKS * sizeof *region->loans);
    }
    if (!region->loans) {
        return NULL;
    }
    reclaim(region);
    if (region->loan_count == FERRY_MAX_BLOCKS || size_bytes > FERRY_ARENA_BYTES) {
        return NULL;
    }
    size_t needed = ferry_round_up(size_bytes, (size_t)getpagesize());
    size_t index = 0;
    size_t start = 0;
    while (index < region->loan_count && region->loans[index].block.offset - start < needed) {
        start = region->loans[index++].end;
    }
    if (needed > FERRY_ARENA_BYTES - start) {
        return NULL;
    }
    *out_block = (ferry_block){.offset = start, .slot = take_slot(region)};
    memmove(&region->loans[index + 1], &region->loans[index],
            (region->loan_count++ - index) * sizeof *region->loans);
    region->loans[index] = (ferry_lent_block){*out_block, start + needed};
    region->out.block_bytes += size_bytes;
    region->recent_end = FERRY_MAX(region->recent_end, start + needed);
    region->warm_end = FERRY_MAX(region->warm_end, start + needed);
    schedule_trim(region);
    return region->out.arena + start;
}

void ferry_region_revoke(ferry_region *region, ferry_block block, size_t size_bytes) {
    region->out.slots_in_use[block.slot / 64] &= ~ferry_slot_bit(block.slot);
    region->out.block_bytes -= size_bytes;
    drop_ended_loans(region);
}

size_t ferry_region_unread_bytes(const ferry_region *region) {
    if (region->loan_count == 0) {
        return 0;
    }
    uint64_t received =
        atomic_load_explicit(&region->out.header->received_block_bytes, memory_order_relaxed);
    return FERRY_MIN(region->out.block_bytes - received, FERRY_ARENA_BYTES);
}

void ferry_region_close_loans(ferry_region *region) {
    ferry_timer_stop(&region->trim_timer);
    if (region->generation == ferry_fork_generation() && region->warm_end > 0) {
        reclaim(region);
        free_gaps(region);
        ferry_direction_free_pages(&region->out, end_of_loans(region), region->warm_end);
    }
    free(region->loans);
    region->loans = NULL;
    region->loan_count = 0;
}

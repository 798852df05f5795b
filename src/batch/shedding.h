// Which calls an overloaded queue gives up on, so that it answers the others in time.
//
// Nothing is shed on a guess alone. A queue is overloaded once a call has waited out its deadline
// there, and only for calls that have about as much time as that one had, or less. It stays so
// while it sheds, and only then does it time its batches. It asks calls for time to spare only
// while some are late for certain, or shedding for that margin would keep itself going. The policy
// reads no clock.
#ifndef FERRY_BATCH_SHEDDING_H
#define FERRY_BATCH_SHEDDING_H

#include "base/common.h"

enum {
    FERRY_OVERLOAD_SAMPLES = 8
};

// Zeroed memory is not overloaded.
typedef struct ferry_overload {
    int64_t until_ns;
    int64_t margin_until_ns;
    int64_t timeout_ns;                       // The longest of the calls that were missed.
    int64_t times_ns[FERRY_OVERLOAD_SAMPLES]; // Of the latest batches.
    size_t sample_count;
    size_t max_running; // The most batches that ran at once.
    // Of those times, and 0 while they are few. The last is the second longest.
    int64_t least_ns;
    int64_t median_ns;
    int64_t high_ns;
} ferry_overload;

// A call's times. It may have no deadline.
typedef struct ferry_call_times {
    int64_t arrived_ns;
    int64_t deadline_ns;
} ferry_call_times;

// For a call that has ended while it waited for a handler. It counts if its time was up.
void ferry_overload_note_end(ferry_overload *self, ferry_call_times call, int64_t now_ns);

// For a batch that has ended, of `running_count` that ran with it included.
void ferry_overload_note_batch(ferry_overload *self, int64_t elapsed_ns, size_t running_count,
                               int64_t now_ns);

// Whether to shed a call that arrives behind that many full batches: even at the best recent pace
// it would be late.
bool ferry_overload_sheds_new(ferry_overload *self, ferry_call_times call, size_t batches_ahead,
                              int64_t now_ns);

// Whether to shed a call whose turn has come. With `has_spare` the handler has enough to do without
// it, so it has to be safely in time. Otherwise it runs unless it has no chance left.
bool ferry_overload_sheds_next(ferry_overload *self, ferry_call_times call, bool has_spare,
                               int64_t now_ns);

#endif

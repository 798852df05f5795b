// Lets large messages take turns, so that none holds up what does not have to follow it.
//
// Each message has an order key. Messages of one key arrive in the order in which they were sent,
// and others may pass them. A message in chunks waits here, and so does whatever follows it under
// its key. They move to the outbox a chunk at a time, as the link drains it. The outbox is never
// empty while anything waits here, so whoever watches the outbox need not know of this.
#ifndef FERRY_NET_INTERLEAVER_H
#define FERRY_NET_INTERLEAVER_H

#include "base/table.h"
#include "net/outbox.h"

// Zeroed memory is an empty one.
typedef struct ferry_interleaver {
    ferry_list queues; // One for each key. Only the first FERRY_MAX_OPEN_MESSAGES have begun one.
    ferry_table queues_by_key;
    size_t size_bytes;
    uint64_t large_cost_bytes; // The credit that its large calls have taken.
    uint64_t moved_end_bytes;  // The outbox's `written_bytes` once the last move is written.
} ferry_interleaver;

// The bytes that wait under `key`.
size_t ferry_interleaver_waiting_bytes(ferry_interleaver *self, uint64_t key);

// Takes over `frames`, which are one message in chunks, unless memory runs out. `large_cost_bytes`
// counts in the total of that name until its last frame has moved.
bool ferry_interleaver_add(ferry_interleaver *self, uint64_t key, ferry_outbox *frames,
                           uint64_t large_cost_bytes);

// As `ferry_outbox_append`, behind what waits under `key`, or in `outbox` if nothing does.
uint8_t *ferry_interleaver_append(ferry_interleaver *self, uint64_t key, ferry_outbox *outbox,
                                  size_t size_bytes);

// Moves frames until `outbox` has about `ahead_bytes` of them. Call it after each write and add.
void ferry_interleaver_fill(ferry_interleaver *self, ferry_outbox *outbox, size_t ahead_bytes);

#endif

// A ring as it was at one moment, read while the ring goes on.
//
// Records are read oldest first, which is also the order in which adds overwrite them. An add that
// would overtake the reader first sets the records aside, so only that many are ever held twice.
#ifndef FERRY_SERVICE_REPLAY_SNAPSHOT_H
#define FERRY_SERVICE_REPLAY_SNAPSHOT_H

#include "service/replay/ring.h"

// Records in a row.
typedef struct ferry_piece {
    ferry_node node;
    size_t size_bytes;
    uint8_t records[];
} ferry_piece;

typedef struct ferry_snapshot {
    ferry_ring *ring;
    ferry_selector_state state;
    ferry_value *model;       // None if the ring had no layout.
    ferry_value *floats_from; // An int64 for each field.
    ferry_buffer *entries;    // Oldest first.

    // The ring's mutex guards the rest.
    ferry_node node;
    int64_t next_serial; // Records before it were read or set aside.
    ferry_list pieces;   // Set aside, oldest first.
    bool lacks_memory;
} ferry_snapshot;

// By the thread that may use the ring. NULL without memory.
ferry_snapshot *ferry_snapshot_create(ferry_ring *ring);

// By any thread. Accepts NULL.
void ferry_snapshot_destroy(ferry_snapshot *snapshot);

// By any thread. The caller frees `*out_piece`, which is NULL after the last.
ferry_status ferry_snapshot_read(ferry_snapshot *snapshot, ferry_piece **out_piece,
                                 ferry_error *error);

// With the ring's mutex, when the records before `end_serial` are about to be overwritten.
void ferry_snapshots_set_aside(ferry_ring *ring, int64_t end_serial);

#endif

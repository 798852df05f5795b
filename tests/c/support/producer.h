// An inline method that streams, driven by its hooks alone.
//
// `count(n, size, fails)` sends n items, as `producer_item` makes them, and then ends or fails with
// FERRY_ABORTED and n as the details. A negative n never ends. A size is below 4 MiB.
#ifndef FERRY_TESTS_PRODUCER_H
#define FERRY_TESTS_PRODUCER_H

#include <ferry/ferry.h>

// The library's lock guards it.
typedef struct producer_counts {
    int64_t sent;
    int64_t open;
} producer_counts;

// `options` may be NULL. `counts` outlives the server.
ferry_status producer_bind(ferry_server *server, const char *name, producer_counts *counts,
                           const ferry_method_options *options, ferry_error *error);

// Its arguments.
ferry_value *producer_args(int64_t count, size_t size_bytes, bool fails);

// The int `index` for a size of 0, and otherwise a uint8 vector that is filled with it.
ferry_value *producer_item(int64_t index, size_t size_bytes);

#endif

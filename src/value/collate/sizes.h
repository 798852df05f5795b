// Lists of sizes to round up to: buckets, and allowed batch sizes.
#ifndef FERRY_VALUE_COLLATE_SIZES_H
#define FERRY_VALUE_COLLATE_SIZES_H

#include "value/node.h"

// Makes a rising tuple of ints from an option's list, or None from NULL. With `may_be_map`, a map
// of lists gives a map of such tuples. `*out_sizes` is the caller's on failure too, and may be NULL
// when memory runs out.
ferry_status ferry_sizes_read(const ferry_value *sizes, const char *option, bool may_be_map,
                              ferry_value **out_sizes, ferry_error *error);

// The first of such a tuple that is at least `size`, or else `size`. `sizes` may be NULL.
int64_t ferry_sizes_round_up(const ferry_value *sizes, int64_t size);

#endif

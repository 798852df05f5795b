// Matching and finding the keys of maps, without comparing each with each.
#ifndef FERRY_VALUE_KEYS_H
#define FERRY_VALUE_KEYS_H

#include "value/node.h"

// Whether `map` has the keys of `model`, in the same order. The maps have the same count.
bool ferry_map_has_keys_of(const ferry_value *model, const ferry_value *map);

// Puts `map`'s items in `out_items` in the order of `model`'s keys. FERRY_NOT_FOUND if the keys
// differ. The maps have the same count.
ferry_status ferry_map_align(const ferry_value *model, const ferry_value *map,
                             const ferry_value **out_items, size_t stride);

// A map's keys in order. Its owner frees it with `free`.
typedef struct ferry_key_index ferry_key_index;

// The item of `key`, which is a string or an int, or NULL. `*index` belongs to this one map and
// starts as NULL. It is made when that pays, and memory allows. `index` is NULL for a single use.
const ferry_value *ferry_map_look_up(const ferry_value *map, const ferry_value *key,
                                     ferry_key_index **index);

#endif

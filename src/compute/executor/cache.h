// A bounded cache by content, which drops what was least recently used. An item is claimed before
// it is made, so that jobs that want the same one wait instead of making it again.
#ifndef FERRY_COMPUTE_EXECUTOR_CACHE_H
#define FERRY_COMPUTE_EXECUTOR_CACHE_H

#include "base/list.h"
#include "base/table.h"

typedef struct ferry_cached {
    ferry_node node; // Unlinked while it is being made.
    ferry_slot slot;
    void *payload;      // NULL while it is being made.
    ferry_list waiters; // Parked jobs.
    size_t size_bytes;
    size_t key_bytes;
    uint8_t key[];
} ferry_cached;

// The limits and `release` are set by the owner, and the rest starts as zero.
typedef struct ferry_cache {
    size_t max_count;
    size_t max_bytes; // The newest item stays even if it is larger.
    void (*release)(void *payload);
    ferry_list items; // Least recently used first.
    ferry_table by_key;
    size_t size_bytes;
} ferry_cache;

// Marks what it finds as used. NULL if the key is not there.
ferry_cached *ferry_cache_find(ferry_cache *cache, const void *key, size_t key_bytes);

// Adds an item that the caller then has to fill. NULL when memory runs out.
ferry_cached *ferry_cache_claim(ferry_cache *cache, const void *key, size_t key_bytes);

// Takes over `payload`, or drops the claim if that is NULL. Either way its waiters look again.
void ferry_cache_fill(ferry_cache *cache, ferry_cached *item, void *payload, size_t size_bytes);

// Removes the least recently used item and hands its payload over. NULL if there is none.
void *ferry_cache_evict(ferry_cache *cache);

// Drops the item with this key, if it has that payload.
void ferry_cache_drop(ferry_cache *cache, const void *key, size_t key_bytes, const void *payload);

// Drops every item but the claimed ones.
void ferry_cache_clear(ferry_cache *cache);

#endif

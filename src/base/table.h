// An intrusive hash table with 64-bit keys. Zeroed memory is an empty table.
#ifndef FERRY_BASE_TABLE_H
#define FERRY_BASE_TABLE_H

#include "base/common.h"

typedef struct ferry_slot {
    struct ferry_slot *next;
    uint64_t key;
} ferry_slot;

typedef struct ferry_table {
    ferry_slot **buckets; // NULL while `only_bucket` serves.
    ferry_slot *only_bucket;
    size_t count;
    unsigned bits;
} ferry_table;

// Never fails: without memory to grow, the chains get longer. Keys may repeat.
void ferry_table_insert(ferry_table *table, ferry_slot *slot, uint64_t key);
void ferry_table_remove(ferry_table *table, ferry_slot *slot);

// A slot with `key`, and then the next one with the same key. NULL when there is no more.
ferry_slot *ferry_table_find(ferry_table *table, uint64_t key);
ferry_slot *ferry_table_find_next(const ferry_slot *slot);

// Frees the buckets, not the slots.
void ferry_table_clear(ferry_table *table);

// Folds more into `hash`. Not for security.
static inline uint64_t ferry_hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 29);
}
uint64_t ferry_hash_bytes(uint64_t hash, const void *data, size_t size_bytes);

#endif

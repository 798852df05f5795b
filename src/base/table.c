#include "base/table.h"

enum {
    FIRST_BITS = 4,
    LOAD = 4 // The most slots in a bucket, on average, before the table grows.
};

static ferry_slot **bucket_of(ferry_table *table, uint64_t key) {
    if (!table->buckets) {
        return &table->only_bucket;
    }
    // The address of the buckets is a salt that a peer who picks the keys does not know.
    uint64_t hash = ferry_hash_word(ferry_hash_word((uintptr_t)table->buckets, key), 0);
    return &table->buckets[hash >> (64 - table->bits)];
}

static void link_slot(ferry_table *table, ferry_slot *slot) {
    ferry_slot **bucket = bucket_of(table, slot->key);
    slot->next = *bucket;
    *bucket = slot;
}

__attribute__((cold, noinline)) static void grow(ferry_table *table) {
    ferry_table old = *table;
    unsigned bits = FERRY_MAX(old.bits + 2, FIRST_BITS);
    ferry_slot **buckets = calloc((size_t)1 << bits, sizeof(ferry_slot *));
    if (!buckets) {
        return;
    }
    *table = (ferry_table){.buckets = buckets, .count = old.count, .bits = bits};
    for (size_t index = 0; index < (size_t)1 << old.bits; index++) {
        ferry_slot *slot = old.buckets ? old.buckets[index] : old.only_bucket;
        while (slot) {
            ferry_slot *next = slot->next;
            link_slot(table, slot);
            slot = next;
        }
    }
    free(old.buckets);
}

FERRY_HOT void ferry_table_insert(ferry_table *table, ferry_slot *slot, uint64_t key) {
    if (++table->count > (size_t)LOAD << table->bits) {
        grow(table);
    }
    slot->key = key;
    link_slot(table, slot);
}

FERRY_HOT void ferry_table_remove(ferry_table *table, ferry_slot *slot) {
    ferry_slot **place = bucket_of(table, slot->key);
    while (*place != slot) {
        place = &(*place)->next;
    }
    *place = slot->next;
    table->count--;
}

static ferry_slot *first_with_key(ferry_slot *slot, uint64_t key) {
    while (slot && slot->key != key) {
        slot = slot->next;
    }
    return slot;
}

FERRY_HOT ferry_slot *ferry_table_find(ferry_table *table, uint64_t key) {
    return first_with_key(*bucket_of(table, key), key);
}

ferry_slot *ferry_table_find_next(const ferry_slot *slot) {
    return first_with_key(slot->next, slot->key);
}

void ferry_table_clear(ferry_table *table) {
    free(table->buckets);
    *table = (ferry_table){0};
}

uint64_t ferry_hash_bytes(uint64_t hash, const void *data, size_t size_bytes) {
    const uint8_t *bytes = data;
    uint64_t word = size_bytes;
    for (; size_bytes >= sizeof word; size_bytes -= sizeof word, bytes += sizeof word) {
        hash = ferry_hash_word(hash, word);
        memcpy(&word, bytes, sizeof word);
    }
    hash = ferry_hash_word(hash, word);
    for (word = 0; size_bytes > 0; size_bytes--) {
        word = word << 8 | *bytes++;
    }
    return ferry_hash_word(hash, word);
}

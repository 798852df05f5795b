#include "compute/executor/job.h"

ferry_cached *ferry_cache_find(ferry_cache *cache, const void *key, size_t key_bytes) {
    for (ferry_slot *slot = ferry_table_find(&cache->by_key, ferry_hash_bytes(0, key, key_bytes));
         slot; slot = ferry_table_find_next(slot)) {
        ferry_cached *item = FERRY_OWNER(slot, ferry_cached, slot);
        if (item->key_bytes == key_bytes && memcmp(item->key, key, key_bytes) == 0) {
            if (item->payload) {
                ferry_node_unlink(&item->node);
                ferry_list_append(&cache->items, &item->node);
            }
            return item;
        }
    }
    return NULL;
}

ferry_cached *ferry_cache_claim(ferry_cache *cache, const void *key, size_t key_bytes) {
    ferry_cached *item = calloc(1, sizeof *item + key_bytes);
    if (item) {
        item->key_bytes = key_bytes;
        memcpy(item->key, key, key_bytes);
        ferry_table_insert(&cache->by_key, &item->slot, ferry_hash_bytes(0, key, key_bytes));
    }
    return item;
}

void ferry_cache_fill(ferry_cache *cache, ferry_cached *item, void *payload, size_t size_bytes) {
    ferry_jobs_resume(&item->waiters);
    if (!payload) {
        ferry_table_remove(&cache->by_key, &item->slot);
        free(item);
        return;
    }
    while (cache->items.first && (cache->items.count >= cache->max_count ||
                                  cache->size_bytes + size_bytes > cache->max_bytes)) {
        cache->release(ferry_cache_evict(cache));
    }
    item->payload = payload;
    item->size_bytes = size_bytes;
    cache->size_bytes += size_bytes;
    ferry_list_append(&cache->items, &item->node);
}

void *ferry_cache_evict(ferry_cache *cache) {
    if (!cache->items.first) {
        return NULL;
    }
    ferry_cached *item = FERRY_OWNER(ferry_list_pop(&cache->items), ferry_cached, node);
    void *payload = item->payload;
    cache->size_bytes -= item->size_bytes;
    ferry_table_remove(&cache->by_key, &item->slot);
    free(item);
    return payload;
}

void ferry_cache_drop(ferry_cache *cache, const void *key, size_t key_bytes, const void *payload) {
    ferry_cached *item = ferry_cache_find(cache, key, key_bytes);
    if (item && item->payload == payload) {
        ferry_node_unlink(&item->node);
        ferry_list_prepend(&cache->items, &item->node);
        cache->release(ferry_cache_evict(cache));
    }
}

void ferry_cache_clear(ferry_cache *cache) {
    while (cache->items.first) {
        cache->release(ferry_cache_evict(cache));
    }
}

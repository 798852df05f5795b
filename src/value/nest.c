// Containers, and what applies to a whole nest.
#include "value/node.h"

static bool is_key(const ferry_value *value) {
    return value->kind == FERRY_KIND_STRING || value->kind == FERRY_KIND_INT;
}

FERRY_HOT static ferry_value *create_from(ferry_kind kind, size_t count,
                                          ferry_value *const *items) {
    bool is_map = kind == FERRY_KIND_MAP;
    size_t entries = is_map ? 2 * count : count;
    bool is_valid = true;
    for (size_t index = 0; index < entries; index++) {
        is_valid &= items[index] && (!is_map || index % 2 == 1 || is_key(items[index]));
    }
    ferry_value *container = is_valid ? ferry_container_create(kind, count) : NULL;
    for (size_t index = 0; index < entries; index++) {
        if (container) {
            container->items[index] = items[index];
        } else {
            ferry_value_release(items[index]);
        }
    }
    return container;
}

ferry_value *ferry_list_create(size_t count, ferry_value *const *items) {
    return create_from(FERRY_KIND_LIST, count, items);
}

ferry_value *ferry_tuple_create(size_t count, ferry_value *const *items) {
    return create_from(FERRY_KIND_TUPLE, count, items);
}

ferry_value *ferry_map_create(size_t count, ferry_value *const *pairs) {
    return create_from(FERRY_KIND_MAP, count, pairs);
}

ferry_value *ferry_container_create_like(const ferry_value *model) {
    ferry_value *container = ferry_container_create(model->kind, model->size);
    if (container && model->kind == FERRY_KIND_MAP) {
        for (size_t index = 0; index < model->size; index++) {
            container->items[2 * index] = ferry_value_retain(model->items[2 * index]);
        }
    }
    return container;
}

ferry_value *ferry_container_finish(ferry_value *container) {
    size_t count = container ? container->size * ferry_item_stride(container) : 0;
    for (size_t index = 0; index < count; index++) {
        if (!container->items[index]) {
            ferry_value_release(container);
            return NULL;
        }
    }
    return container;
}

size_t ferry_value_count(const ferry_value *container) {
    return container && ferry_is_container(container) ? container->size : 0;
}

const ferry_value *ferry_value_item(const ferry_value *container, size_t index) {
    return index < ferry_value_count(container) ? *ferry_item_place(container, index) : NULL;
}

const ferry_value *ferry_map_key(const ferry_value *map, size_t index) {
    bool has_key = ferry_value_kind(map) == FERRY_KIND_MAP && index < map->size;
    return has_key ? map->items[2 * index] : NULL;
}

const ferry_value *ferry_map_find(const ferry_value *map, const char *key) {
    size_t key_bytes = strlen(key);
    for (size_t index = 0; index < ferry_value_count(map); index++) {
        size_t size_bytes;
        const char *text = ferry_string_get(ferry_map_key(map, index), &size_bytes);
        if (text && size_bytes == key_bytes && memcmp(text, key, key_bytes) == 0) {
            return ferry_value_item(map, index);
        }
    }
    return NULL;
}

ferry_value *ferry_map_with_metadata(ferry_value *map, ferry_value *metadata) {
    // Owned at once, since no walk would find a borrowed tensor in it later.
    ferry_value *owned = ferry_value_kind(map) == FERRY_KIND_MAP ? ferry_value_own(metadata) : NULL;
    ferry_value *result = owned ? ferry_container_create_like(map) : NULL;
    if (result) {
        for (size_t index = 0; index < map->size; index++) {
            *ferry_item_place(result, index) = ferry_value_retain(*ferry_item_place(map, index));
        }
        result->metadata = ferry_value_retain(owned);
    }
    ferry_value_release(owned);
    ferry_value_release(metadata);
    ferry_value_release(map);
    return result;
}

const ferry_value *ferry_map_metadata(const ferry_value *map) {
    return ferry_value_kind(map) == FERRY_KIND_MAP ? map->metadata : NULL;
}

bool ferry_value_equal(const ferry_value *left, const ferry_value *right) {
    if (!left || !right || left == right) {
        return left == right;
    }
    if (left->kind != right->kind || left->size != right->size) {
        return false;
    }
    if (ferry_is_container(left)) {
        for (size_t index = 0; index < left->size * ferry_item_stride(left); index++) {
            if (!ferry_value_equal(left->items[index], right->items[index])) {
                return false;
            }
        }
        return ferry_value_equal(left->metadata, right->metadata);
    }
    if (ferry_has_data(left)) {
        return left->dtype == right->dtype && left->rank == right->rank &&
               memcmp(left->shape, right->shape, left->rank * sizeof(int64_t)) == 0 &&
               (left->size == 0 || memcmp(left->data, right->data, left->size) == 0);
    }
    if (left->kind == FERRY_KIND_HANDLE) {
        return left->handle.scope == right->handle.scope && left->handle.id == right->handle.id;
    }
    return left->integer == right->integer;
}

ferry_value *ferry_value_map(const ferry_value *value,
                             ferry_value *(*convert)(const ferry_value *leaf, const void *context),
                             const void *context) {
    if (!value || !ferry_is_container(value)) {
        return value ? convert(value, context) : NULL;
    }
    ferry_value *result = ferry_container_create_like(value);
    ferry_container_inherit(result, value);
    for (size_t index = 0; result && index < value->size; index++) {
        ferry_value *item = ferry_value_map(*ferry_item_place(value, index), convert, context);
        if (!item) {
            ferry_value_release(result);
            return NULL;
        }
        *ferry_item_place(result, index) = item;
    }
    return result;
}

static ferry_value *duplicate(const ferry_value *leaf) {
    ferry_value model = {.kind = leaf->kind,
                         .dtype = leaf->dtype,
                         .rank = leaf->rank,
                         .is_scalar = leaf->is_scalar,
                         .size = leaf->size,
                         .data = NULL};
    return ferry_leaf_create(model, leaf->shape, leaf->data);
}

static ferry_value *own_leaf(const ferry_value *leaf, const void *context) {
    if (!leaf->is_borrowed && !(ferry_has_data(leaf) && leaf->buffer && leaf->buffer->is_shared)) {
        return ferry_value_retain(leaf);
    }
    return duplicate(leaf);
}

static ferry_value *copy_leaf(const ferry_value *leaf, const void *context) {
    return leaf->kind == FERRY_KIND_TENSOR ? duplicate(leaf) : own_leaf(leaf, context);
}

ferry_value *ferry_value_own(const ferry_value *value) {
    return ferry_value_map(value, own_leaf, NULL);
}

ferry_value *ferry_value_copy(const ferry_value *value) {
    return ferry_value_map(value, copy_leaf, NULL);
}

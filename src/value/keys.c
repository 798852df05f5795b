#include "value/keys.h"

enum {
    MIN_INDEXED_KEYS = 32
};

struct ferry_key_index {
    size_t count;
    ferry_value **places[]; // Of the keys in the map. Each is followed by its item.
};

static int compare_keys(const ferry_value *left, const ferry_value *right) {
    if (left->kind != right->kind) {
        return left->kind - right->kind;
    }
    if (left->kind == FERRY_KIND_INT) {
        return (left->integer > right->integer) - (left->integer < right->integer);
    }
    if (left->size != right->size) {
        return left->size > right->size ? 1 : -1;
    }
    return memcmp(left->data, right->data, left->size);
}

// Equal keys, which only a peer can make, keep their order.
static int compare_places(const void *left_place, const void *right_place) {
    ferry_value **left = *(ferry_value * *const *)left_place;
    ferry_value **right = *(ferry_value * *const *)right_place;
    return compare_keys(*left, *right) ?: (left > right) - (left < right);
}

static ferry_key_index *create_index(const ferry_value *map) {
    ferry_key_index *index = malloc(sizeof *index + map->size * sizeof *index->places);
    if (index) {
        index->count = map->size;
        for (size_t each = 0; each < map->size; each++) {
            index->places[each] = &map->items[2 * each];
        }
        qsort(index->places, index->count, sizeof *index->places, compare_places);
    }
    return index;
}

bool ferry_map_has_keys_of(const ferry_value *model, const ferry_value *map) {
    for (size_t index = 0; index < model->size; index++) {
        if (!ferry_value_equal(model->items[2 * index], map->items[2 * index])) {
            return false;
        }
    }
    return true;
}

ferry_status ferry_map_align(const ferry_value *model, const ferry_value *map,
                             const ferry_value **out_items, size_t stride) {
    if (ferry_map_has_keys_of(model, map)) {
        for (size_t index = 0; index < model->size; index++) {
            out_items[index * stride] = map->items[2 * index + 1];
        }
        return FERRY_OK;
    }
    ferry_key_index *model_keys = create_index(model);
    ferry_key_index *map_keys = create_index(map);
    ferry_status status = model_keys && map_keys ? FERRY_OK : FERRY_RESOURCE_EXHAUSTED;
    for (size_t rank = 0; status == FERRY_OK && rank < model->size; rank++) {
        ferry_value **wanted = model_keys->places[rank];
        ferry_value **found = map_keys->places[rank];
        out_items[(size_t)(wanted - model->items) / 2 * stride] = found[1];
        status = compare_keys(*wanted, *found) == 0 ? FERRY_OK : FERRY_NOT_FOUND;
    }
    free(model_keys);
    free(map_keys);
    return status;
}

static const ferry_value *search(const ferry_key_index *index, const ferry_value *key) {
    size_t low = 0;
    for (size_t high = index->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (compare_keys(*index->places[middle], key) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    bool is_there = low < index->count && compare_keys(*index->places[low], key) == 0;
    return is_there ? index->places[low][1] : NULL;
}

const ferry_value *ferry_map_look_up(const ferry_value *map, const ferry_value *key,
                                     ferry_key_index **index) {
    if (index && !*index && map->size >= MIN_INDEXED_KEYS) {
        *index = create_index(map);
    }
    if (index && *index) {
        return search(*index, key);
    }
    for (size_t each = 0; each < map->size; each++) {
        if (compare_keys(map->items[2 * each], key) == 0) {
            return map->items[2 * each + 1];
        }
    }
    return NULL;
}

#include "rpc/totals.h"

#define KEY ferry_string_create

// A method's figures that say how things are. All others only grow.
static const char *const momentary_keys[] = {"pending", "streams",  "sequences",
                                             "running", "split_by", "oldest_running_seconds"};

// One of `first` and `second` may be NULL.
typedef ferry_value *item_fn(const char *key, const ferry_value *first, const ferry_value *second);

static size_t count_keys(const ferry_value *map) {
    return ferry_value_kind(map) == FERRY_KIND_MAP ? map->size : 0;
}

static const char *key_at(const ferry_value *map, size_t index) {
    return ferry_string_get(ferry_map_key(map, index), NULL) ?: "";
}

// Two servers mostly have their keys in one order.
static const ferry_value *find(const ferry_value *map, const char *key, size_t likely_index) {
    return likely_index < count_keys(map) && strcmp(key_at(map, likely_index), key) == 0
               ? ferry_value_item(map, likely_index)
               : ferry_map_find(map, key);
}

// A map with the keys of both.
static ferry_value *combine(const ferry_value *first, const ferry_value *second, item_fn *make) {
    ferry_value **pairs =
        calloc(2 * (count_keys(first) + count_keys(second)) + 1, sizeof(ferry_value *));
    if (!pairs) {
        return NULL;
    }
    size_t count = 0;
    for (size_t index = 0; index < count_keys(first); index++) {
        const char *key = key_at(first, index);
        pairs[count++] = ferry_value_retain(ferry_map_key(first, index));
        pairs[count++] = make(key, ferry_value_item(first, index), find(second, key, index));
    }
    for (size_t index = 0; index < count_keys(second); index++) {
        const char *key = key_at(second, index);
        if (*key && !find(first, key, index)) {
            pairs[count++] = ferry_value_retain(ferry_map_key(second, index));
            pairs[count++] = make(key, NULL, ferry_value_item(second, index));
        }
    }
    ferry_value *map = ferry_map_create(count / 2, pairs);
    free(pairs);
    return map;
}

static ferry_value *add_counts(const ferry_value *first, const ferry_value *second) {
    return ferry_int_create(
        (int64_t)((uint64_t)ferry_int_get(first) + (uint64_t)ferry_int_get(second)));
}

static double number_at(const ferry_value *map, const char *key) {
    const ferry_value *item = ferry_map_find(map, key);
    return item && ferry_is_plain_number(item) ? ferry_real_of(item) : 0;
}

static double floor_of(const ferry_value *bucket) {
    return ferry_float_get(ferry_value_item(bucket, 0));
}

// Both rise.
static ferry_value *add_buckets(const ferry_value *first, const ferry_value *second) {
    ferry_value **buckets =
        calloc(ferry_value_count(first) + ferry_value_count(second) + 1, sizeof(ferry_value *));
    if (!buckets) {
        return NULL;
    }
    size_t count = 0;
    for (size_t left_index = 0, right_index = 0;;) {
        const ferry_value *left = ferry_value_item(first, left_index);
        const ferry_value *right = ferry_value_item(second, right_index);
        if (left && right && floor_of(left) != floor_of(right)) {
            *(floor_of(left) < floor_of(right) ? &right : &left) = NULL;
        } else if (!left && !right) {
            break;
        }
        left_index += left != NULL;
        right_index += right != NULL;
        buckets[count++] =
            FERRY_TUPLE(ferry_float_create(floor_of(left ?: right)),
                        add_counts(ferry_value_item(left, 1), ferry_value_item(right, 1)));
    }
    ferry_value *list = ferry_list_create(count, buckets);
    free(buckets);
    return list;
}

static ferry_value *quantile(const ferry_value *buckets, double rank) {
    double seen = 0;
    double floor = 0;
    for (size_t index = 0; index < ferry_value_count(buckets) && seen < rank; index++) {
        floor = floor_of(ferry_value_item(buckets, index));
        seen += (double)ferry_int_get(ferry_value_item(ferry_value_item(buckets, index), 1));
    }
    return ferry_float_create(floor);
}

static ferry_value *add_histograms(const ferry_value *first, const ferry_value *second) {
    double first_count = number_at(first, "count");
    double second_count = number_at(second, "count");
    if (first_count <= 0 || second_count <= 0) {
        return ferry_value_retain(first_count > 0 ? first : second);
    }
    double count = first_count + second_count;
    double sum = number_at(first, "mean") * first_count + number_at(second, "mean") * second_count;
    ferry_value *buckets =
        add_buckets(ferry_map_find(first, "buckets"), ferry_map_find(second, "buckets"));
    // clang-format off
    return FERRY_MAP(
        KEY("count"), add_counts(ferry_map_find(first, "count"), ferry_map_find(second, "count")),
        KEY("mean"), ferry_float_create(sum / count),
        KEY("p50"), quantile(buckets, 0.5 * count),
        KEY("p90"), quantile(buckets, 0.9 * count),
        KEY("p99"), quantile(buckets, 0.99 * count),
        KEY("max"), ferry_float_create(FERRY_MAX(number_at(first, "max"), number_at(second, "max"))),
        KEY("buckets"), buckets);
    // clang-format on
}

static ferry_value *add_figures(const char *key, const ferry_value *first,
                                const ferry_value *second) {
    if (!first || !second || first->kind != second->kind) {
        return ferry_value_retain(ferry_value_kind(first) == FERRY_KIND_NONE ? second ?: first
                                                                             : first);
    }
    switch (first->kind) {
    case FERRY_KIND_INT:
        return add_counts(first, second);
    case FERRY_KIND_FLOAT:
        return ferry_float_create(strcmp(key, "oldest_running_seconds") == 0
                                      ? FERRY_MAX(ferry_float_get(first), ferry_float_get(second))
                                      : ferry_float_get(first) + ferry_float_get(second));
    case FERRY_KIND_MAP:
        return add_histograms(first, second);
    default:
        return ferry_value_retain(first);
    }
}

static ferry_value *add_methods(const char *name, const ferry_value *first,
                                const ferry_value *second) {
    return combine(first, second, add_figures);
}

ferry_value *ferry_stats_add(const ferry_value *first, const ferry_value *second) {
    return FERRY_MAP(
        KEY("connections"),
        add_counts(ferry_map_find(first, "connections"), ferry_map_find(second, "connections")),
        KEY("methods"),
        combine(ferry_map_find(first, "methods"), ferry_map_find(second, "methods"), add_methods));
}

static ferry_value *figure_at_rest(const char *key, const ferry_value *figure,
                                   const ferry_value *unused) {
    for (size_t index = 0; index < FERRY_LENGTH(momentary_keys); index++) {
        if (strcmp(key, momentary_keys[index]) == 0) {
            return figure->kind == FERRY_KIND_INT     ? ferry_int_create(0)
                   : figure->kind == FERRY_KIND_FLOAT ? ferry_float_create(0)
                                                      : ferry_none_create();
        }
    }
    return ferry_value_retain(figure);
}

static ferry_value *method_at_rest(const char *name, const ferry_value *method,
                                   const ferry_value *unused) {
    return combine(method, NULL, figure_at_rest);
}

ferry_value *ferry_stats_at_rest(const ferry_value *stats) {
    return FERRY_MAP(KEY("connections"), ferry_int_create(0), KEY("methods"),
                     combine(ferry_map_find(stats, "methods"), NULL, method_at_rest));
}

// A histogram has its buckets last.
static ferry_value *figure_without_buckets(const char *key, const ferry_value *figure,
                                           const ferry_value *unused) {
    size_t count = count_keys(figure);
    if (count == 0 || strcmp(key_at(figure, count - 1), "buckets") != 0) {
        return ferry_value_retain(figure);
    }
    ferry_value *map = ferry_container_create(FERRY_KIND_MAP, count - 1);
    for (size_t index = 0; map && index < 2 * (count - 1); index++) {
        map->items[index] = ferry_value_retain(figure->items[index]);
    }
    return map;
}

static ferry_value *method_without_buckets(const char *name, const ferry_value *method,
                                           const ferry_value *unused) {
    return combine(method, NULL, figure_without_buckets);
}

static ferry_value *part_without_buckets(const char *name, const ferry_value *part,
                                         const ferry_value *unused) {
    return part->kind == FERRY_KIND_MAP ? ferry_stats_without_buckets(part)
                                        : ferry_value_retain(part);
}

static ferry_value *item_without_buckets(const char *key, const ferry_value *item,
                                         const ferry_value *unused) {
    if (item->kind != FERRY_KIND_MAP) {
        return ferry_value_retain(item);
    }
    return combine(item, NULL,
                   strcmp(key, "methods") == 0 ? method_without_buckets : part_without_buckets);
}

ferry_value *ferry_stats_without_buckets(const ferry_value *stats) {
    return combine(stats, NULL, item_without_buckets);
}

static ferry_value *take_second(const char *key, const ferry_value *first,
                                const ferry_value *second) {
    return ferry_value_retain(second ?: first);
}

ferry_value *ferry_stats_change(const ferry_value *map, ferry_value *changes) {
    ferry_value *changed = map && changes ? combine(map, changes, take_second) : NULL;
    ferry_value_release(changes);
    return changed;
}

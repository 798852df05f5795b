#include "rpc/report.h"

#include "value/node.h"

#define KEY ferry_string_create

static ferry_value *count(uint64_t number) {
    return ferry_int_create((int64_t)number);
}

static ferry_value *quantile(const ferry_histogram *histogram, double fraction, double unit) {
    return ferry_float_create((double)ferry_histogram_quantile(histogram, fraction) / unit);
}

// The floor and the count of each bucket that is not empty.
static ferry_value *list_buckets(const ferry_histogram *histogram, double unit) {
    ferry_value *pairs[FERRY_HISTOGRAM_BUCKETS];
    size_t filled = 0;
    for (size_t bucket = 0; bucket < FERRY_HISTOGRAM_BUCKETS; bucket++) {
        if (histogram->buckets[bucket] > 0) {
            double floor = (double)ferry_histogram_floor(bucket) / unit;
            pairs[filled++] =
                FERRY_TUPLE(ferry_float_create(floor), count(histogram->buckets[bucket]));
        }
    }
    return ferry_list_create(filled, pairs);
}

static ferry_value *summarize(const ferry_histogram *histogram, double unit, bool with_buckets) {
    double mean = histogram->sum / (double)FERRY_MAX(histogram->count, 1);
    // clang-format off
    ferry_value *pairs[] = {KEY("count"), count(histogram->count),
                            KEY("mean"), ferry_float_create(mean / unit),
                            KEY("p50"), quantile(histogram, 0.5, unit),
                            KEY("p90"), quantile(histogram, 0.9, unit),
                            KEY("p99"), quantile(histogram, 0.99, unit),
                            KEY("max"), ferry_float_create((double)histogram->greatest / unit),
                            with_buckets ? KEY("buckets") : NULL,
                            with_buckets ? list_buckets(histogram, unit) : NULL};
    // clang-format on
    return ferry_map_create(FERRY_LENGTH(pairs) / 2 - !with_buckets, pairs);
}

static ferry_value *summarize_method(const ferry_method *method, bool with_buckets) {
    const ferry_method_stats *stats = &method->stats;
    // clang-format off
    return FERRY_MAP(KEY("calls"), count(stats->calls),
                     KEY("errors"), count(stats->errors),
                     KEY("batches"), count(stats->batches),
                     KEY("rows"), count(stats->rows),
                     KEY("pending"), count(stats->pending),
                     KEY("batch_size"), summarize(&stats->batch_size, 1, with_buckets),
                     KEY("queue_time"), summarize(&stats->queue_time_ns, FERRY_SECOND, with_buckets),
                     KEY("handler_time"),
                     summarize(&stats->handler_time_ns, FERRY_SECOND, with_buckets));
    // clang-format on
}

static ferry_value *stats_of(const ferry_method *method) {
    return summarize_method(method, false);
}

static ferry_value *histograms_of(const ferry_method *method) {
    return summarize_method(method, true);
}

static ferry_value *description_of(const ferry_method *method) {
    static const char *const collate_names[] = {"stack", "concat", "list"};
    bool is_batched = method->queue && method->collate != FERRY_COLLATE_NONE;
    ferry_value *none = ferry_none_create();
    // clang-format off
    return FERRY_MAP(
        KEY("parameters"), ferry_value_retain(method->parameters),
        KEY("signature"), ferry_value_retain(method->signature ?: none),
        KEY("returns"), ferry_value_retain(method->returns ?: none),
        KEY("batch_size"), is_batched ? count(ferry_queue_batch_size(method->queue)) : none,
        KEY("collate"), is_batched ? ferry_string_create(collate_names[method->collate]) : none,
        KEY("doc"), ferry_value_retain(method->doc));
    // clang-format on
}

// A map from each name that is not reserved.
static ferry_value *by_name(const ferry_methods *methods,
                            ferry_value *(*describe)(const ferry_method *)) {
    ferry_value **pairs = calloc(2 * methods->list.count + 1, sizeof(ferry_value *));
    if (!pairs) {
        return NULL;
    }
    size_t entries = 0;
    FERRY_LIST_EACH (node, &methods->list) {
        const ferry_method *method = ferry_method_at(node);
        if (!ferry_is_reserved(method->name)) {
            pairs[entries++] = KEY(method->name);
            pairs[entries++] = describe(method);
        }
    }
    ferry_value *map = ferry_map_create(entries / 2, pairs);
    free(pairs);
    return map;
}

ferry_value *ferry_report_stats(const ferry_methods *methods, size_t connections,
                                bool with_buckets) {
    return FERRY_MAP(KEY("connections"), count(connections), KEY("methods"),
                     by_name(methods, with_buckets ? histograms_of : stats_of));
}

ferry_value *ferry_report_methods(const ferry_methods *methods) {
    return by_name(methods, description_of);
}

// Parts of the result of a buffer's "stats".
#include "service/service.h"

#include "value/node.h"

static ferry_value *create_seconds(const ferry_wait_meter *meter) {
    int64_t open_ns = meter->count > 0 ? ferry_now_ns() - meter->since_ns : 0;
    return ferry_float_create((double)(meter->waited_ns + open_ns) / 1e9);
}

ferry_value *ferry_stats_of_waits(const ferry_service *service) {
    const ferry_wait_meter *inserts = &service->waits[FERRY_SIDE_INSERTS];
    const ferry_wait_meter *samples = &service->waits[FERRY_SIDE_SAMPLES];
    const char *side = inserts->count > 0 ? "inserts" : samples->count > 0 ? "samples" : NULL;
    return FERRY_MAP(ferry_string_create("waiting"),
                     side ? ferry_string_create(side) : ferry_none_create(),
                     ferry_string_create("insert_wait_seconds"), create_seconds(inserts),
                     ferry_string_create("sample_wait_seconds"), create_seconds(samples));
}

ferry_value *ferry_stats_join(ferry_value *first, ferry_value *second) {
    ferry_value **pairs =
        first && second ? malloc((2 * (first->size + second->size) + 1) * sizeof *pairs) : NULL;
    size_t count = 0;
    for (size_t index = 0; pairs && index < 2 * first->size; index += 2) {
        if (!ferry_map_find(second, (const char *)first->items[index]->data)) {
            pairs[count++] = ferry_value_retain(first->items[index]);
            pairs[count++] = ferry_value_retain(first->items[index + 1]);
        }
    }
    for (size_t index = 0; pairs && index < 2 * second->size; index++) {
        pairs[count++] = ferry_value_retain(second->items[index]);
    }
    ferry_value *joined = pairs ? ferry_map_create(count / 2, pairs) : NULL;
    free(pairs);
    ferry_value_release(first);
    ferry_value_release(second);
    return joined;
}

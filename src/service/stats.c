// A buffer's "stats": parts of that result, and its place in a server's.
#include "service/service.h"

#include "rpc/totals.h"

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
    ferry_value *joined = ferry_stats_change(first, second);
    ferry_value_release(first);
    return joined;
}

// Without memory the last one stays.
void ferry_service_renew_report(ferry_service *service) {
    ferry_service_job job = {0};
    if (service->type->operations[0].run(service, &job, NULL) == FERRY_OK && job.result) {
        ferry_value_release(service->reported);
        service->reported = job.result;
    }
}

ferry_value *ferry_service_describe(void *context) {
    ferry_service *service = ((ferry_binding *)context)->service;
    service->reported = service->reported ?: ferry_none_create();
    if (!service->is_busy) {
        ferry_service_renew_report(service);
    }
    return ferry_value_retain(service->reported);
}

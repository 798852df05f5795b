// The public functions of a trajectory replay, local or remote.
#include "service/trajectory/trajectory.h"

#include "service/replay/shards.h"
#include "service/trajectory/compression.h"

static void clear(ferry_service *service) {
    ferry_store_clear(ferry_store_of(service));
}

static const ferry_service_type type = {.noun = "trajectory replay",
                                        .size_bytes = sizeof(ferry_trajectory_replay),
                                        .operations = ferry_trajectory_operations,
                                        .operation_count = FERRY_TRAJECTORY_OPERATION_COUNT,
                                        .clear = clear,
                                        .is_buffer = true,
                                        .can_be_sharded = true};

ferry_status ferry_trajectory_replay_create_with(const ferry_selector_state *state, size_t length,
                                                 const ferry_trajectory_options *options,
                                                 ferry_trajectory_replay **out_replay,
                                                 ferry_error *error) {
    ferry_service *service = NULL;
    FERRY_TRY(ferry_service_create(&type, NULL, NULL, &service, error));
    ferry_store *store = ferry_store_of(service);
    store->compresses = !options->no_compression;
    ferry_status status = ferry_windowing_init(&store->windowing, length, options->stride ?: 1,
                                               options->frame_stack ?: ferry_none_create(), error)
                              ?: ferry_store_init(store, state, error);
    if (status != FERRY_OK) {
        ferry_service_release(service);
        return status;
    }
    if (store->compresses && !ferry_can_compress()) {
        ferry_log(FERRY_LOG_WARNING, "this build has no zstd, so steps are stored uncompressed");
    }
    *out_replay = (ferry_trajectory_replay *)service;
    return FERRY_OK;
}

ferry_status ferry_trajectory_replay_create(size_t capacity, size_t length,
                                            const ferry_trajectory_options *options,
                                            ferry_trajectory_replay **out_replay,
                                            ferry_error *error) {
    options = options ?: &(const ferry_trajectory_options){0};
    ferry_selector_state state;
    return ferry_selector_state_for(capacity, &options->replay, &state, error)
               ?: ferry_trajectory_replay_create_with(&state, length, options, out_replay, error);
}

ferry_status ferry_trajectory_replay_connect(ferry_client *client, const char *name,
                                             ferry_trajectory_replay **out_replay,
                                             ferry_error *error) {
    ferry_service *service = NULL;
    ferry_status status = ferry_service_create(&type, client, name, &service, error);
    *out_replay = (ferry_trajectory_replay *)service;
    return status;
}

void ferry_trajectory_replay_destroy(ferry_trajectory_replay *replay) {
    ferry_service_release((ferry_service *)replay);
}

ferry_status ferry_trajectory_replay_mount(ferry_trajectory_replay *replay, ferry_server *server,
                                           const char *name, ferry_error *error) {
    return ferry_service_mount(&replay->service, server, name, error);
}

// Takes over `draw`. A local buffer's form never changes once there is a draw.
static ferry_status open_draw(ferry_service *service, ferry_value *draw, ferry_value **out_sample,
                              ferry_error *error) {
    if (!ferry_is_tuple_of(draw, FERRY_DRAW_LENGTH)) {
        return ferry_service_fail_reply(service, FERRY_REPLAY_SAMPLE, draw, error);
    }
    const ferry_form *form = service->client ? NULL : ferry_store_of(service)->form;
    ferry_status status = ferry_draw_unpack(draw, form, out_sample, error);
    ferry_value_release(draw);
    return status;
}

ferry_status ferry_trajectory_replay_sample(ferry_trajectory_replay *replay, size_t batch_size,
                                            const double *beta, int64_t deadline_ns,
                                            ferry_value **out_sample, ferry_error *error) {
    ferry_service *service = &replay->service;
    ferry_value *draw = NULL;
    FERRY_TRY(ferry_shards_sample(service, batch_size, beta, open_draw, deadline_ns,
                                  service->client ? out_sample : &draw, error));
    return draw ? open_draw(service, draw, out_sample, error) : FERRY_OK;
}

ferry_status ferry_trajectory_replay_update_priorities(ferry_trajectory_replay *replay,
                                                       const ferry_value *ids,
                                                       const ferry_value *priorities,
                                                       int64_t deadline_ns, size_t *out_count,
                                                       ferry_error *error) {
    return ferry_shards_update(&replay->service, ids, priorities, deadline_ns, out_count, error);
}

ferry_status ferry_trajectory_replay_size(ferry_trajectory_replay *replay, int64_t deadline_ns,
                                          size_t *out_size, ferry_error *error) {
    return ferry_shards_size(&replay->service, deadline_ns, out_size, error);
}

ferry_status ferry_trajectory_replay_stats(ferry_trajectory_replay *replay, int64_t deadline_ns,
                                           ferry_value **out_stats, ferry_error *error) {
    return ferry_shards_stats(&replay->service, deadline_ns, out_stats, error);
}

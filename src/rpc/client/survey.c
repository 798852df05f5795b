// The statistics of a client's replicas. Their future is neither in flight nor in the backlog. It
// ends with the questions that stand for it, which have its deadline or an earlier one.
#include "rpc/client/replicas.h"
#include "rpc/totals.h"

typedef struct survey {
    ferry_client *client;
    ferry_future *future;
    bool with_buckets;
    bool has_waited; // For a replica to connect.
} survey;

// Takes over `stats`.
static void finish(survey *self, const ferry_error *cause, ferry_value *stats) {
    if (self->future->client) {
        ferry_future_end(self->future, cause, stats);
    } else {
        ferry_value_release(stats);
    }
    ferry_future_release(self->future);
    ferry_client_release(self->client);
    free(self);
}

FERRY_PINNED static void wait_for_replica(survey *self);

FERRY_PINNED static void on_gathered(void *context, ferry_value *gathered, size_t answer_count) {
    survey *self = context;
    ferry_value *stats = gathered && !self->with_buckets ? ferry_stats_without_buckets(gathered)
                                                         : ferry_value_retain(gathered);
    ferry_value_release(gathered);
    ferry_error cause;
    if (!stats) {
        ferry_fail_memory(&cause, "the replicas' statistics");
        finish(self, &cause, NULL);
    } else if (answer_count > 0) {
        finish(self, NULL, stats);
    } else if (self->has_waited) {
        ferry_value_release(stats);
        ferry_fail(&cause, FERRY_UNAVAILABLE, "none of %s gave its statistics",
                   self->client->address_text);
        finish(self, &cause, NULL);
    } else {
        ferry_value_release(stats);
        wait_for_replica(self);
    }
}

FERRY_PINNED static void gather(survey *self) {
    ferry_replicas *replicas = self->client->replicas;
    ferry_roster_source *sources = calloc(replicas->count + 1, sizeof *sources);
    if (!sources) {
        on_gathered(self, NULL, 0);
        return;
    }
    for (size_t index = 0; index < replicas->count; index++) {
        ferry_subchannel *subchannel = &replicas->members[index]->subchannel;
        sources[index] = (ferry_roster_source){subchannel->address_text, subchannel};
    }
    replicas->has_calls = true;
    replicas->roster.key = "replicas";
    ferry_client_update(self->client);
    ferry_roster_gather(&replicas->roster, sources, replicas->count, self->future->deadline_ns,
                        on_gathered, self);
    free(sources);
}

FERRY_PINNED static void on_connected(void *context, ferry_future *probe) {
    ferry_error cause;
    ferry_status status = ferry_future_result(probe, NULL, NULL, &cause);
    ferry_future_release(probe);
    if (status == FERRY_OK) {
        gather(context);
    } else {
        finish(context, &cause, NULL);
    }
}

// A plain call waits for the first dials, and fails as any other would.
static void wait_for_replica(survey *self) {
    self->has_waited = true;
    ferry_request request = {.method = FERRY_METHOD_METHODS,
                             .deadline_ns = self->future->deadline_ns};
    ferry_future *probe = NULL;
    ferry_error cause;
    if (ferry_client_submit(self->client, &request, &probe, &cause) != FERRY_OK) {
        finish(self, &cause, NULL);
        return;
    }
    probe->is_submitted = false;
    ferry_future_on_done(probe, on_connected, self, NULL);
}

static bool is_call_of(const ferry_outgoing *outgoing, const char *method) {
    return outgoing->frame.name_bytes == strlen(method) &&
           memcmp(outgoing->method, method, strlen(method)) == 0;
}

bool ferry_outgoing_asks_for_stats(const ferry_outgoing *outgoing) {
    return (is_call_of(outgoing, FERRY_METHOD_STATS) ||
            is_call_of(outgoing, FERRY_METHOD_HISTOGRAMS)) &&
           !(outgoing->frame.flags & (FERRY_FLAG_NO_REPLY | FERRY_FLAG_STREAM | FERRY_FLAG_STEP));
}

ferry_status ferry_replicas_ask_for_stats(ferry_future *future, const ferry_outgoing *outgoing,
                                          ferry_error *error) {
    survey *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "the replicas' statistics");
    }
    ferry_client *client = future->client;
    *self = (survey){.client = client,
                     .future = ferry_future_retain(future),
                     .with_buckets = is_call_of(outgoing, FERRY_METHOD_HISTOGRAMS)};
    client->references++;
    ferry_lock_pin();
    if (ferry_client_is_connected(client) && !client->replicas->is_starting) {
        gather(self);
    } else {
        wait_for_replica(self);
    }
    ferry_lock_unpin();
    return FERRY_OK;
}

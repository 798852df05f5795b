// A parent's statistics: the sum of its workers', and each one's.
#include "rpc/forward/forwarder.h"
#include "rpc/totals.h"

#define KEY ferry_string_create

// The deadline of the parent's own questions. Workers get half of it.
#define OWN_TIMEOUT_NS (4 * FERRY_SECOND)

// The parent counts the calls itself, since it sees each once, whatever becomes of its workers.
static ferry_value *count_calls(const ferry_methods *methods, const char *name, int64_t pending) {
    uint64_t calls = 0;
    uint64_t errors = 0;
    FERRY_LIST_EACH (node, &methods->list) {
        const ferry_method *method = ferry_method_at(node);
        if (method->relay && strcmp(method->name, name) == 0) {
            calls += method->stats.calls;
            errors += method->stats.errors;
            pending = ferry_time_add(pending, (int64_t)ferry_mirror_of(method)->waiting_count);
        }
    }
    return FERRY_MAP(KEY("calls"), ferry_int_create((int64_t)calls), KEY("errors"),
                     ferry_int_create((int64_t)errors), KEY("pending"), ferry_int_create(pending));
}

// Its own statistics have the methods that it lists, which no worker need have answered for.
static ferry_value *complete(ferry_server *server, const ferry_value *gathered) {
    ferry_value *own = ferry_server_own_stats(server, true);
    const ferry_value *listed = ferry_map_find(own, "methods");
    size_t count = ferry_value_count(listed);
    ferry_value **pairs = own ? calloc(2 * count + 1, sizeof(ferry_value *)) : NULL;
    for (size_t index = 0; pairs && index < count; index++) {
        const char *name = ferry_string_get(ferry_map_key(listed, index), NULL);
        const ferry_value *sum = ferry_map_find(ferry_map_find(gathered, "methods"), name);
        int64_t pending = FERRY_MAX(ferry_int_get(ferry_map_find(sum, "pending")), 0);
        pairs[2 * index] = KEY(name);
        pairs[2 * index + 1] = ferry_stats_change(sum ?: ferry_value_item(listed, index),
                                                  count_calls(&server->methods, name, pending));
    }
    ferry_value *stats =
        pairs ? ferry_stats_change(gathered,
                                   FERRY_MAP(KEY("connections"),
                                             ferry_value_retain(ferry_map_find(own, "connections")),
                                             KEY("methods"), ferry_map_create(count, pairs)))
              : NULL;
    free(pairs);
    ferry_value_release(own);
    return stats;
}

// Takes over `gathered`.
static ferry_value *finish(ferry_server *server, ferry_value *gathered, bool with_buckets) {
    ferry_value *stats = gathered ? complete(server, gathered) : NULL;
    ferry_value *result =
        stats && !with_buckets ? ferry_stats_without_buckets(stats) : ferry_value_retain(stats);
    ferry_value_release(stats);
    ferry_value_release(gathered);
    return result;
}

static void gather(ferry_forwarder *self, int64_t deadline_ns, ferry_roster_done_fn *on_done,
                   void *context) {
    ferry_roster_source *sources = calloc(self->workers.count + 1, sizeof *sources);
    size_t count = 0;
    for (const ferry_node *node = self->workers.first; sources && node; node = node->next) {
        ferry_worker *worker = ferry_worker_at(node);
        bool can_answer = worker->methods && ferry_worker_state_of(worker) != FERRY_WORKER_LOST;
        sources[count++] =
            (ferry_roster_source){worker->name, can_answer ? &worker->client->subchannel : NULL};
    }
    ferry_lock_pin();
    if (sources) {
        ferry_roster_gather(&self->roster, sources, count, deadline_ns, on_done, context);
    } else {
        on_done(context, NULL, 0);
    }
    ferry_lock_unpin();
    free(sources);
}

static void answer(void *context, ferry_value *gathered, size_t answer_count) {
    ferry_call *call = context;
    const ferry_method *method = FERRY_OWNER(call->stats, ferry_method, stats);
    const ferry_forwarder *self = method->context;
    ferry_value *result =
        finish(self->server, gathered, strcmp(method->name, FERRY_METHOD_HISTOGRAMS) == 0);
    ferry_call_reply(call, result);
    ferry_value_release(result);
    ferry_call_release(call);
}

static void serve(void *self, ferry_call *call) {
    gather(self, call->deadline_ns, answer, ferry_call_retain(call));
}

static void note_end(void *context, ferry_value *gathered, size_t answer_count) {
    ferry_forwarder *self = context;
    ferry_value_release(gathered);
    self->own_question_count--;
    ferry_condition_broadcast(&self->answered);
}

// A thread that cannot wait, or is interrupted, gets what the workers last said.
FERRY_LETS_GO static ferry_value *gather_here(ferry_forwarder *self, bool with_buckets) {
    int64_t deadline_ns = ferry_deadline_after(OWN_TIMEOUT_NS);
    self->own_question_count++;
    gather(self, deadline_ns, note_end, self);
    while (self->own_question_count > 0 &&
           ferry_wait(&self->answered, NULL, deadline_ns) == FERRY_OK) {
    }
    return finish(self->server, ferry_roster_report(&self->roster, &(size_t){0}), with_buckets);
}

static ferry_method *take_over(ferry_forwarder *self, const char *name) {
    ferry_method *method = NULL;
    ferry_methods_find(&self->server->methods, name, strlen(name), &method, NULL);
    method->run_inline = serve;
    method->context = self;
    return method;
}

void ferry_forwarder_serve_reports(ferry_forwarder *self, void (*destroy)(void *context)) {
    self->server->forwarder = self;
    self->server->gather_stats = gather_here;
    take_over(self, FERRY_METHOD_HISTOGRAMS);
    take_over(self, FERRY_METHOD_STATS)->release = destroy;
}

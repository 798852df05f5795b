// An executor's life, its budget and its counts.
#include "compute/executor/job.h"
#include "compute/executor/program/outbound.h"
#include "compute/executor/variable/names.h"
#include "value/codec.h"

#define DEFAULT_MAX_GRAPHS 1024
#define MAX_GRAPH_BYTES FERRY_GIB
#define NODE_BYTES 64

static void release_model(void *model) {
    ferry_model_release(model);
}

static void release_value(void *value) {
    ferry_value_release(value);
}

ferry_status ferry_executor_create(const ferry_executor_options *options,
                                   ferry_executor **out_executor, ferry_error *error) {
    options = options ? options : &(const ferry_executor_options){0};
    ferry_executor *executor = malloc(sizeof *executor);
    if (!executor) {
        return ferry_fail_memory(error, "an executor");
    }
    ferry_lock();
    *executor = (ferry_executor){
        .references = 1,
        .holds = 1,
        .generation = ferry_fork_generation(),
        .engine = ferry_engine_retain(options->engine),
        .trace = options->trace,
        .trace_context = options->trace_context,
        .max_bytes = options->max_bytes ?: ferry_half_of_ram(),
        .graphs = {.max_count = options->max_graphs ?: DEFAULT_MAX_GRAPHS,
                   .max_bytes = MAX_GRAPH_BYTES,
                   .release = release_model},
        .results = {.max_count = SIZE_MAX,
                    .max_bytes = options->cache_bytes,
                    .release = release_value},
        .drain_task.run = ferry_executor_drain_later,
    };
    ferry_unlock();
    ferry_status status =
        ferry_outbound_create(options->client_options, &executor->outbound, error);
    if (status == FERRY_OK && !executor->engine) {
        status =
            ferry_onnxruntime_create(&(ferry_onnxruntime_options){.max_bytes = executor->max_bytes},
                                     &executor->engine, error);
    }
    if (status != FERRY_OK) {
        ferry_executor_release(executor);
        return status;
    }
    *out_executor = executor;
    return FERRY_OK;
}

void ferry_executor_drop_hold(ferry_executor *executor) {
    if (--executor->holds == 0) {
        ferry_node_unlink(&executor->drain_task.node);
        ferry_table_clear(&executor->graphs.by_key);
        ferry_table_clear(&executor->results.by_key);
        ferry_outbound_destroy(executor->outbound);
        free(executor);
    }
}

void ferry_executor_retire(ferry_executor *executor) {
    ferry_engine *engine = executor->engine;
    executor->engine = NULL;
    ferry_cache_clear(&executor->results);
    // Without the lock, so that the engine has closed by the time that this returns.
    while (executor->graphs.items.first) {
        ferry_model *model = ferry_cache_evict(&executor->graphs);
        bool was_suspended = ferry_lock_suspend();
        ferry_model_release(model);
        ferry_lock_resume(was_suspended);
    }
    bool was_suspended = ferry_lock_suspend();
    ferry_engine_release(engine);
    ferry_lock_resume(was_suspended);
}

static void begin_closing(ferry_executor *executor) {
    if (executor->is_closed) {
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the executor was closed");
    executor->is_closed = true;
    while (executor->workspaces.first) {
        ferry_workspace_end(FERRY_OWNER(executor->workspaces.first, ferry_workspace, node), &cause);
    }
    ferry_executor_drain(executor);
    ferry_names_clear(executor);
    executor->trace = NULL;
    if (executor->worker_count == 0) {
        ferry_executor_retire(executor);
    }
}

ferry_status ferry_executor_close(ferry_executor *executor, int64_t deadline_ns,
                                  ferry_error *error) {
    ferry_status status = FERRY_OK;
    ferry_lock();
    if (!ferry_executor_is_inherited(executor)) {
        begin_closing(executor);
        while (executor->worker_count > 0 && status == FERRY_OK) {
            status = ferry_wait(&executor->has_no_workers, NULL, deadline_ns);
        }
    }
    ferry_unlock();
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, "running graphs to stop");
}

ferry_executor *ferry_executor_retain(ferry_executor *executor) {
    if (executor) {
        ferry_lock();
        executor->references++;
        ferry_unlock();
    }
    return executor;
}

void ferry_executor_release(ferry_executor *executor) {
    if (executor) {
        ferry_lock();
        if (--executor->references == 0 && !ferry_executor_is_inherited(executor)) {
            begin_closing(executor);
            ferry_executor_drop_hold(executor);
        }
        ferry_unlock();
    }
}

ferry_status ferry_executor_charge(ferry_executor *executor, size_t size_bytes,
                                   ferry_error *error) {
    if (size_bytes > executor->max_bytes - FERRY_MIN(executor->used_bytes, executor->max_bytes)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "the executor holds %" PRIu64 " of its %" PRIu64
                          " bytes and has no room for %zu more; drop some refs or raise %s",
                          executor->used_bytes, executor->max_bytes, size_bytes,
                          ferry_option("max_bytes"));
    }
    executor->used_bytes += size_bytes;
    return FERRY_OK;
}

static ferry_status weigh(const ferry_value *value, size_t depth, ferry_census *census,
                          size_t *size_bytes, ferry_error *error) {
    ferry_status status = ferry_census_add(census, value->kind, depth, error);
    *size_bytes += NODE_BYTES + (ferry_has_data(value) ? value->size : 0);
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        if (value->kind == FERRY_KIND_MAP) {
            *size_bytes += NODE_BYTES + value->items[2 * index]->size;
        }
        status = weigh(*ferry_item_place(value, index), depth + 1, census, size_bytes, error);
    }
    bool has_metadata = value->kind == FERRY_KIND_MAP && value->metadata;
    return status == FERRY_OK && has_metadata
               ? weigh(value->metadata, depth + 1, census, size_bytes, error)
               : status;
}

ferry_status ferry_value_weigh(const ferry_value *value, size_t *out_bytes, ferry_error *error) {
    *out_bytes = 0;
    return weigh(value, 0, &(ferry_census){0}, out_bytes, error);
}

ferry_value *ferry_executor_stats(ferry_executor *executor) {
    ferry_lock();
    size_t value_count = 0;
    size_t job_count = 0;
    FERRY_LIST_EACH (node, &executor->workspaces) {
        value_count += FERRY_OWNER(node, ferry_workspace, node)->cells.count;
        job_count += FERRY_OWNER(node, ferry_workspace, node)->jobs.count;
    }
#define COUNT(name, number) ferry_string_create(name), ferry_int_create((int64_t)(number))
    ferry_value *stats =
        FERRY_MAP(COUNT("sessions", executor->workspaces.count), COUNT("values", value_count),
                  COUNT("bytes", executor->used_bytes), COUNT("pending", job_count),
                  COUNT("graphs", executor->graphs.items.count),
                  COUNT("cache_bytes", executor->results.size_bytes),
                  COUNT("compiles", executor->compile_count), COUNT("runs", executor->run_count),
                  COUNT("cache_hits", executor->cache_hit_count));
#undef COUNT
    ferry_unlock();
    return stats;
}

// The step that runs a graph, which is compiled once for all who send the same one.
#include "compute/executor/program/program.h"
#include "ferry/graph.h"

#include <sys/stat.h>

ferry_status ferry_compile(ferry_engine *engine, const ferry_value *source, ferry_model **out_model,
                           size_t *out_bytes, ferry_error *error) {
    if (source->kind == FERRY_KIND_BYTES) {
        *out_bytes = source->size;
        return ferry_model_compile(engine, source->data, source->size, out_model, error);
    }
    const char *path = ferry_string_get(source, NULL);
    struct stat facts;
    *out_bytes = stat(path, &facts) == 0 ? (size_t)facts.st_size : 0;
    return ferry_model_load(engine, path, out_model, error);
}

static ferry_status compile(ferry_job *job, ferry_error *error) {
    const ferry_value *operand = job->operand;
    ferry_value *exported = NULL;
    ferry_status status = FERRY_OK;
    if (operand->kind == FERRY_KIND_TUPLE) {
        const ferry_value *attributes = operand->items[2];
        status = ferry_op_export(ferry_string_get(operand->items[0], NULL), job->input,
                                 attributes->kind == FERRY_KIND_NONE ? NULL : attributes, &exported,
                                 error);
    }
    if (status == FERRY_OK) {
        status = ferry_compile(job->executor->engine, exported ?: operand, &job->graph.model,
                               &job->graph.model_bytes, error);
    }
    ferry_value_release(exported);
    return status;
}

static ferry_status run(ferry_job *job, ferry_error *error) {
    ferry_status status =
        ferry_model_run(job->graph.model, job->input, job->cancel, &job->output, error);
    ferry_model_release(job->graph.model);
    job->graph.model = NULL;
    return status;
}

static void end_step(ferry_job *job) {
    ferry_model_release(job->graph.model);
    ferry_value_release(job->graph.key);
    ferry_job_return_output(job);
}

static void start_run(ferry_job *job) {
    job->executor->run_count += !job->failure;
    ferry_job_work(job, FERRY_COST_UNKNOWN, run, end_step);
}

static void end_compile(ferry_job *job) {
    ferry_model *model = job->graph.model;
    job->executor->compile_count += model != NULL;
    ferry_workspace_trace(job->workspace, "compile", ferry_string_get(job->detail, NULL), job->id,
                          model ? FERRY_OK : job->failure->error.code, job->arrived_ns);
    ferry_cache_fill(&job->executor->graphs, job->graph.claim, ferry_model_retain(model),
                     job->graph.model_bytes);
    start_run(job);
}

void ferry_graph_step(ferry_job *job) {
    job->graph.model = NULL;
    job->graph.model_bytes = 0;
    if (job->failure) {
        end_step(job);
        return;
    }
    ferry_cache *cache = &job->executor->graphs;
    const ferry_value *key = job->graph.key;
    ferry_cached *cached = ferry_cache_find(cache, key->data, key->size);
    if (cached && cached->payload) {
        job->graph.model = ferry_model_retain(cached->payload);
        start_run(job);
    } else if (cached) {
        ferry_job_park(job, &cached->waiters, ferry_graph_step);
    } else {
        job->graph.claim = ferry_cache_claim(cache, key->data, key->size);
        if (job->graph.claim) {
            ferry_job_work(job, FERRY_COST_UNKNOWN, compile, end_compile);
        } else {
            end_step(job);
        }
    }
}

#include "compute/engine/engine.h"

#include "base/fork.h"
#include "base/lock.h"

// If the pool refuses the work, these wait for the next teardown.
static ferry_list waiting;

static void run_waiting(void *unused) {
    for (;;) {
        ferry_lock();
        ferry_node *node = ferry_list_pop(&waiting);
        ferry_unlock();
        if (!node) {
            return;
        }
        ferry_teardown *teardown = FERRY_OWNER(node, ferry_teardown, node);
        teardown->run(teardown);
    }
}

void ferry_teardown_start(ferry_teardown *teardown) {
    if (ferry_lock_is_held()) {
        ferry_list_append(&waiting, &teardown->node);
        ferry_work_submit(run_waiting, NULL, NULL);
    } else {
        teardown->run(teardown);
    }
}

static void close_engine(ferry_teardown *teardown) {
    ferry_engine *engine = FERRY_OWNER(teardown, ferry_engine, teardown);
    if (engine->ops.close && engine->generation == ferry_fork_generation()) {
        engine->ops.close(engine->context);
    }
    free(engine);
}

ferry_status ferry_engine_create(const ferry_engine_ops *ops, void *context,
                                 ferry_engine **out_engine, ferry_error *error) {
    if (!ops || !ops->compile || !ops->run) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "an engine needs `compile` and `run`");
    }
    ferry_engine *engine = malloc(sizeof *engine);
    if (!engine) {
        return ferry_fail_memory(error, "an engine");
    }
    ferry_fork_install();
    *engine = (ferry_engine){.ops = *ops,
                             .context = context,
                             .generation = ferry_fork_generation(),
                             .teardown.run = close_engine};
    atomic_init(&engine->references, 1);
    *out_engine = engine;
    return FERRY_OK;
}

ferry_engine *ferry_engine_retain(ferry_engine *engine) {
    if (engine) {
        atomic_fetch_add_explicit(&engine->references, 1, memory_order_relaxed);
    }
    return engine;
}

void ferry_engine_release(ferry_engine *engine) {
    if (engine && atomic_fetch_sub_explicit(&engine->references, 1, memory_order_acq_rel) == 1) {
        ferry_teardown_start(&engine->teardown);
    }
}

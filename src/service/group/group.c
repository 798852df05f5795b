// The collectives, as far as they are the same for every kind of group.
#include "service/group/group.h"

#include "base/fork.h"
#include "base/lock.h"
#include "value/codec.h"

#include <stdio.h>

ferry_status ferry_group_init(ferry_group *group, const ferry_group_ops *ops, size_t rank,
                              size_t world_size, ferry_error *error) {
    group->ops = ops;
    group->rank = rank;
    group->world_size = world_size;
    ferry_lock();
    group->generation = ferry_fork_generation();
    ferry_unlock();
    if (world_size == 0 || world_size > FERRY_MAX_WORLD_SIZE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "world_size must be from 1 to %d, not %zu",
                          FERRY_MAX_WORLD_SIZE, world_size);
    }
    return rank < world_size
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "rank must be below the world_size of %zu, not %zu", world_size, rank);
}

ferry_status ferry_fail_group_closed(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the group is closed");
}

void ferry_group_close(ferry_group *group) {
    if (!atomic_exchange(&group->is_closed, true) && group->ops->close) {
        group->ops->close(group);
    }
}

void ferry_group_destroy(ferry_group *group) {
    if (group) {
        ferry_group_close(group);
        group->ops->destroy(group);
    }
}

size_t ferry_group_rank(const ferry_group *group) {
    return group->rank;
}

size_t ferry_group_world_size(const ferry_group *group) {
    return group->world_size;
}

const char *ferry_collective_name(const ferry_collective *collective) {
    static const char *const names[] = {"barrier", "all_reduce", "broadcast", "all_gather"};
    return collective->kind < FERRY_LENGTH(names) ? names[collective->kind] : "an unknown one";
}

typedef struct description {
    char text[48];
} description;

static description describe(const ferry_collective *collective) {
    description result;
    const char *name = ferry_collective_name(collective);
    if (collective->kind == FERRY_ALL_REDUCE && collective->detail < FERRY_REDUCTION_COUNT) {
        snprintf(result.text, sizeof result.text, "%s(op=\"%s\")", name,
                 ferry_reduction_name(collective->detail));
    } else if (collective->kind == FERRY_BROADCAST) {
        snprintf(result.text, sizeof result.text, "%s(root=%" PRIu32 ")", name, collective->detail);
    } else {
        snprintf(result.text, sizeof result.text, "%s", name);
    }
    return result;
}

ferry_status ferry_collectives_agree(const ferry_collective *first, const ferry_collective *other,
                                     size_t rank, ferry_error *error) {
    if (first->kind == other->kind && first->detail == other->detail) {
        return FERRY_OK;
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "rank 0 called %s, but rank %zu called %s",
                      describe(first).text, rank, describe(other).text);
}

ferry_status ferry_collective_combine(const ferry_collective *collective,
                                      const ferry_value *const *values, size_t count,
                                      ferry_value **out_result, ferry_error *error) {
    if (collective->kind == FERRY_ALL_REDUCE) {
        return ferry_values_reduce(values, count, collective->detail, out_result, error);
    }
    if (collective->kind != FERRY_ALL_GATHER) {
        *out_result = ferry_value_retain(values[collective->detail]);
        return FERRY_OK;
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    if (!list) {
        return ferry_fail_memory(error, "a gathered list");
    }
    for (size_t rank = 0; rank < count; rank++) {
        list->items[rank] = ferry_value_retain(values[rank]);
    }
    *out_result = list;
    return FERRY_OK;
}

static ferry_status check(const ferry_group *group, const ferry_collective *collective,
                          ferry_error *error) {
    if (group->generation != ferry_fork_generation()) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "the group belongs to the process that forked this one");
    }
    if (group->is_closed) {
        return ferry_fail_group_closed(error);
    }
    if (ferry_lock_is_held()) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "a callback must not block in a collective");
    }
    if (!collective->value) {
        return ferry_fail_memory(error, "a value");
    }
    ferry_status status = ferry_value_measure(collective->value, &(ferry_extent){0}, error);
    return status == FERRY_OK && collective->kind == FERRY_ALL_REDUCE
               ? ferry_value_check_reducible(collective->value, collective->detail, error)
               : status;
}

static ferry_status run(ferry_group *group, ferry_collective collective, int64_t deadline_ns,
                        ferry_value **out_result, ferry_error *error) {
    FERRY_TRY(check(group, &collective, error));
    if (atomic_exchange(&group->is_busy, true)) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "another thread is in a collective of this group");
    }
    ferry_error cause = group->failure;
    ferry_status status = cause.code;
    if (status == FERRY_OK) {
        group->number++;
        status = group->ops->run(group, &collective, deadline_ns, out_result, &cause);
    }
    group->is_busy = false;
    return status == FERRY_OK ? status : ferry_fail_with(error, &cause);
}

ferry_status ferry_group_all_reduce(ferry_group *group, const ferry_value *value,
                                    ferry_reduction op, int64_t deadline_ns,
                                    ferry_value **out_result, ferry_error *error) {
    if ((unsigned)op >= FERRY_REDUCTION_COUNT) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "there is no reduction %d", (int)op);
    }
    return run(group, (ferry_collective){FERRY_ALL_REDUCE, op, value}, deadline_ns, out_result,
               error);
}

ferry_status ferry_group_broadcast(ferry_group *group, const ferry_value *value, size_t root,
                                   int64_t deadline_ns, ferry_value **out_result,
                                   ferry_error *error) {
    if (root >= group->world_size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "root must be below the world_size of %zu, not %zu", group->world_size,
                          root);
    }
    const ferry_value *given = root == group->rank ? value : ferry_none_create();
    return run(group, (ferry_collective){FERRY_BROADCAST, (uint32_t)root, given}, deadline_ns,
               out_result, error);
}

ferry_status ferry_group_all_gather(ferry_group *group, const ferry_value *value,
                                    int64_t deadline_ns, ferry_value **out_result,
                                    ferry_error *error) {
    return run(group, (ferry_collective){FERRY_ALL_GATHER, 0, value}, deadline_ns, out_result,
               error);
}

ferry_status ferry_group_barrier(ferry_group *group, int64_t deadline_ns, ferry_error *error) {
    ferry_value *result = NULL;
    ferry_status status = run(group, (ferry_collective){FERRY_BARRIER, 0, ferry_none_create()},
                              deadline_ns, &result, error);
    ferry_value_release(result);
    return status;
}

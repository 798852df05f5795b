// Checkpoints: value files of snapshots by name. docs/files.md has the format.
#include "compute/executor/variable/contents.h"
#include "ferry/cluster.h"
#include "ferry/file.h"
#include "value/keys.h"
#include "value/path.h"

#define MARKER "ferry.checkpoint"
#define VERSION 1

typedef ferry_status reader(ferry_session *session, ferry_handle variable, ferry_handle *out_ref,
                            ferry_error *error);

// A list of what `read` makes of each variable. All are read before any is fetched, so that they
// are close in time. Each is fetched alone, since together they may be too large for a message.
static ferry_status read_all(reader *read, const ferry_remote *variables, size_t count,
                             int64_t deadline_ns, ferry_value **out_list, ferry_error *error) {
    ferry_handle *refs = calloc(count + 1, sizeof *refs);
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    *out_list = list;
    if (!refs || !list) {
        free(refs);
        ferry_fail_memory(error, "a checkpoint");
        return FERRY_RESOURCE_EXHAUSTED;
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        status = read(variables[index].session, variables[index].ref, &refs[index], error);
    }
    for (size_t index = 0; index < count; index++) {
        if (status == FERRY_OK) {
            status = ferry_session_get(variables[index].session, refs[index], deadline_ns,
                                       &list->items[index], NULL, error);
        }
        ferry_session_dispose(variables[index].session, refs[index]);
    }
    free(refs);
    return status;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static ferry_status check_distinct(const char *const *names, size_t count, ferry_error *error) {
    const char **sorted = (const char **)calloc(count + 1, sizeof *sorted);
    if (!sorted) {
        return ferry_fail_memory(error, "a checkpoint");
    }
    for (size_t index = 0; index < count; index++) {
        sorted[index] = names[index];
    }
    qsort((void *)sorted, count, sizeof *sorted, compare_names);
    ferry_status status = FERRY_OK;
    for (size_t index = 1; status == FERRY_OK && index < count; index++) {
        if (strcmp(sorted[index - 1], sorted[index]) == 0) {
            status = ferry_fail(error, FERRY_INVALID_ARGUMENT, "two variables are named \"%.200s\"",
                                sorted[index]);
        }
    }
    free((void *)sorted);
    return status;
}

static ferry_value *assemble(const char *const *names, const ferry_value *snapshots) {
    ferry_value *by_name = ferry_container_create(FERRY_KIND_MAP, snapshots->size);
    for (size_t index = 0; by_name && index < snapshots->size; index++) {
        by_name->items[2 * index] = ferry_string_create(names[index]);
        by_name->items[2 * index + 1] = ferry_value_retain(snapshots->items[index]);
    }
    return FERRY_MAP(ferry_string_create(MARKER), ferry_int_create(VERSION),
                     ferry_string_create("variables"), ferry_container_finish(by_name));
}

ferry_status ferry_checkpoint_save(const char *path, const char *const *names,
                                   const ferry_remote *variables, size_t count, int64_t deadline_ns,
                                   ferry_error *error) {
    deadline_ns = deadline_ns ?: FERRY_FOREVER;
    ferry_value *snapshots = NULL;
    ferry_status status = check_distinct(names, count, error);
    if (status == FERRY_OK) {
        status = read_all(ferry_session_snapshot, variables, count, deadline_ns, &snapshots, error);
    }
    if (status == FERRY_OK) {
        ferry_value *checkpoint = assemble(names, snapshots);
        status = checkpoint ? ferry_value_save(checkpoint, path, deadline_ns, error)
                            : ferry_fail_memory(error, "a checkpoint");
        ferry_value_release(checkpoint);
    }
    ferry_value_release(snapshots);
    return status;
}

// A variable may also start from a bare tensor, but a file has one form.
static ferry_status check_entry(const ferry_value *name, const ferry_value *snapshot,
                                ferry_error *error) {
    if (name->kind != FERRY_KIND_STRING || !ferry_map_find(snapshot, "value") ||
        !ferry_map_find(snapshot, "optimizer")) {
        return ferry_fail(error, FERRY_DATA_LOSS,
                          "each needs a name, and a map of \"value\" and \"optimizer\"");
    }
    return ferry_contents_parse(snapshot, &(ferry_contents){0}, error);
}

static ferry_status check_format(const ferry_value *checkpoint, const char *path,
                                 ferry_error *error) {
    int64_t version = ferry_int_get(ferry_map_find(checkpoint, MARKER));
    const ferry_value *snapshots = ferry_map_find(checkpoint, "variables");
    if (version > VERSION) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "%s is a checkpoint of version %" PRId64 ", and this library reads up to "
                          "version %d; upgrade it",
                          path, version, VERSION);
    }
    if (version != VERSION || ferry_value_kind(snapshots) != FERRY_KIND_MAP) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s holds a value, but no checkpoint of variables", path);
    }
    for (size_t index = 0; index < snapshots->size; index++) {
        ferry_error cause;
        const ferry_value *name = ferry_map_key(snapshots, index);
        if (check_entry(name, ferry_value_item(snapshots, index), &cause) != FERRY_OK) {
            return ferry_fail(error, FERRY_DATA_LOSS, "%s has a malformed variable \"%.100s\": %s",
                              path, ferry_string_get(name, NULL) ?: "", cause.message);
        }
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_load(const char *path, int64_t deadline_ns,
                                   ferry_value **out_snapshots, ferry_error *error) {
    ferry_value *checkpoint = NULL;
    ferry_status status = ferry_value_load(path, deadline_ns ?: FERRY_FOREVER, &checkpoint, error);
    if (status == FERRY_OK) {
        status = check_format(checkpoint, path, error);
    }
    if (status == FERRY_OK) {
        *out_snapshots = ferry_value_retain(ferry_map_find(checkpoint, "variables"));
    }
    ferry_value_release(checkpoint);
    return status;
}

static const ferry_value *find_snapshot(const ferry_value *snapshots, const char *name,
                                        ferry_key_index **keys) {
    ferry_value key = {.kind = FERRY_KIND_STRING, .size = strlen(name), .data = (uint8_t *)name};
    return ferry_map_look_up(snapshots, &key, keys);
}

static ferry_status check_fit(const ferry_value *found, const char *path, const char *name,
                              const ferry_value *spec, ferry_error *error) {
    if (!found) {
        return ferry_fail(error, FERRY_NOT_FOUND, "the checkpoint %s has no variable \"%.200s\"",
                          path, name);
    }
    ferry_contents saved;
    ferry_contents_parse(found, &saved, NULL);
    if (spec->kind != FERRY_KIND_SPEC || !ferry_tensors_match(saved.tensor, spec)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the checkpoint %s has \"%.100s\" as %s, but the variable is %s", path,
                          name, ferry_phrase_of(saved.tensor).text, ferry_phrase_of(spec).text);
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_restore(const char *path, const char *const *names,
                                      const ferry_remote *variables, size_t count,
                                      int64_t deadline_ns, ferry_error *error) {
    ferry_value *snapshots = NULL;
    ferry_value *specs = NULL;
    ferry_key_index *keys = NULL;
    ferry_status status = ferry_checkpoint_load(path, deadline_ns, &snapshots, error);
    if (status == FERRY_OK) {
        status = read_all(ferry_session_describe, variables, count, deadline_ns, &specs, error);
    }
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        status = check_fit(find_snapshot(snapshots, names[index], &keys), path, names[index],
                           specs->items[index], error);
    }
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        status = ferry_session_restore(variables[index].session, variables[index].ref,
                                       find_snapshot(snapshots, names[index], &keys), error);
    }
    free(keys);
    ferry_value_release(specs);
    specs = NULL;
    // Reading them again waits for the updates, and reports their errors and no other variable's.
    if (status == FERRY_OK) {
        status = read_all(ferry_session_describe, variables, count, deadline_ns, &specs, error);
    }
    ferry_value_release(specs);
    ferry_value_release(snapshots);
    return status;
}

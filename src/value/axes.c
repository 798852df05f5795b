// Specs and the names of their axes.
#include "value/pairing.h"
#include "value/path.h"
#include "value/spec.h"
#include "value/text.h"

bool ferry_spec_is_possible(ferry_dtype dtype, size_t rank, const int64_t *shape) {
    bool is_possible = (size_t)dtype < FERRY_DTYPE_COUNT && rank <= FERRY_MAX_RANK;
    for (size_t axis = 0; is_possible && axis < rank; axis++) {
        is_possible = shape[axis] >= FERRY_ANY_LENGTH;
    }
    return is_possible;
}

bool ferry_spec_is_sound(const ferry_value *spec) {
    size_t offset = 0;
    for (size_t axis = 0; axis < spec->rank; axis++) {
        size_t name_bytes = strnlen((const char *)spec->data + offset, spec->size - offset);
        if (name_bytes == spec->size - offset ||
            (name_bytes > 0 && spec->shape[axis] != FERRY_ANY_LENGTH)) {
            return false;
        }
        offset += name_bytes + 1;
    }
    return offset == spec->size && offset > spec->rank &&
           ferry_is_strict_text(spec->data, spec->size);
}

ferry_value *ferry_spec_create(ferry_dtype dtype, size_t rank, const int64_t *shape) {
    return ferry_spec_create_named(dtype, rank, shape, NULL);
}

ferry_value *ferry_spec_create_named(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                     const char *const *names) {
    if (!ferry_spec_is_possible(dtype, rank, shape)) {
        return NULL;
    }
    size_t name_bytes = 0;
    for (size_t axis = 0; names && axis < rank; axis++) {
        name_bytes += strlen(names[axis] ?: "");
    }
    ferry_value model = {.kind = FERRY_KIND_SPEC,
                         .dtype = dtype,
                         .rank = rank,
                         .size = name_bytes > 0 ? name_bytes + rank : 0,
                         .data = NULL};
    ferry_value *spec = ferry_leaf_create(model, shape, NULL);
    if (!spec || name_bytes == 0) {
        return spec;
    }
    char *next = (char *)spec->data;
    for (size_t axis = 0; axis < rank; axis++) {
        const char *name = names[axis] ?: "";
        spec->shape[axis] = *name ? FERRY_ANY_LENGTH : shape[axis];
        next = stpcpy(next, name) + 1;
    }
    if (!ferry_spec_is_sound(spec)) {
        ferry_value_release(spec);
        return NULL;
    }
    return spec;
}

const char *ferry_spec_axis_name(const ferry_value *spec, size_t axis) {
    if (ferry_value_kind(spec) != FERRY_KIND_SPEC || spec->size == 0 || axis >= spec->rank) {
        return NULL;
    }
    const char *name = (const char *)spec->data;
    while (axis-- > 0) {
        name += strlen(name) + 1;
    }
    return *name ? name : NULL;
}

static bool has_strict_names(const ferry_value *spec) {
    return spec->kind == FERRY_KIND_SPEC && spec->size > 0 && !spec->has_loose_axes;
}

static ferry_value *loosen(const ferry_value *spec, const void *context) {
    if (!has_strict_names(spec)) {
        return ferry_value_retain(spec);
    }
    ferry_value model = {.kind = FERRY_KIND_SPEC,
                         .dtype = spec->dtype,
                         .rank = spec->rank,
                         .has_loose_axes = true,
                         .size = spec->size,
                         .data = NULL};
    return ferry_leaf_create(model, spec->shape, spec->data);
}

ferry_value *ferry_specs_loosen(ferry_value *specs) {
    ferry_value *loose = ferry_value_map(specs, loosen, NULL);
    ferry_value_release(specs);
    return loose;
}

size_t ferry_specs_count_names(const ferry_value *specs) {
    size_t count = 0;
    for (size_t axis = 0; has_strict_names(specs) && axis < specs->rank; axis++) {
        count += ferry_spec_axis_name(specs, axis) != NULL;
    }
    for (size_t index = 0; index < ferry_value_count(specs); index++) {
        count += ferry_specs_count_names(*ferry_item_place(specs, index));
    }
    return count;
}

typedef struct named_length {
    const char *name;
    int64_t length;
} named_length;

typedef struct lengths {
    named_length *seen; // One for each name.
    size_t count;
    ferry_error *error;
} lengths;

static ferry_status check_tensor(lengths *self, const ferry_value *tensor, const ferry_value *spec,
                                 const ferry_path *path) {
    for (size_t axis = 0; axis < spec->rank; axis++) {
        const char *name = ferry_spec_axis_name(spec, axis);
        if (!name) {
            continue;
        }
        size_t index = 0;
        while (index < self->count && strcmp(self->seen[index].name, name) != 0) {
            index++;
        }
        if (index == self->count) {
            self->seen[self->count++] = (named_length){name, tensor->shape[axis]};
        } else if (self->seen[index].length != tensor->shape[axis]) {
            return ferry_fail_at(
                self->error, path,
                "has the length %" PRId64
                " on its axis \"%.64s\", but an earlier axis of that name has %" PRId64,
                tensor->shape[axis], name, self->seen[index].length);
        }
    }
    return FERRY_OK;
}

static ferry_status check_nest(lengths *self, const ferry_value *value, const ferry_value *specs,
                               const ferry_path *path) {
    if (has_strict_names(specs) && value->kind == FERRY_KIND_TENSOR) {
        return check_tensor(self, value, specs, path);
    }
    if (!ferry_is_container(specs) || value->kind != specs->kind || value->size != specs->size) {
        return FERRY_OK;
    }
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, value, specs, self->error);
    if (status == FERRY_NOT_FOUND) {
        return FERRY_OK;
    }
    for (size_t index = 0; status == FERRY_OK && index < value->size; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check_nest(self, *ferry_item_place(value, index),
                            ferry_pairing_item(&paired, index), &step);
    }
    ferry_pairing_clear(&paired);
    return status;
}

ferry_status ferry_value_check_names(const ferry_value *value, const ferry_value *specs,
                                     size_t name_count, const char *root, ferry_error *error) {
    named_length few[16];
    bool is_few = name_count <= sizeof few / sizeof *few;
    lengths self = {.seen = is_few ? few : malloc(name_count * sizeof *few), .error = error};
    if (!self.seen) {
        return ferry_fail_memory(error, "the lengths of named axes");
    }
    ferry_status status = check_nest(&self, value, specs, &(ferry_path){.root = root});
    if (!is_few) {
        free(self.seen);
    }
    return status;
}

#include "rpc/server/keywords.h"

#include "call/parameters.h"
#include "value/spec.h"

ferry_status ferry_keywords_validate(const ferry_value *keywords, ferry_error *error) {
    bool fits = keywords->kind == FERRY_KIND_MAP;
    for (size_t index = 0; fits && index < keywords->size; index++) {
        ferry_kind kind = ferry_value_item(keywords, index)->kind;
        fits = ferry_map_key(keywords, index)->kind == FERRY_KIND_STRING &&
               (kind == FERRY_KIND_SPEC || kind == FERRY_KIND_BOOL);
    }
    return fits ? FERRY_OK
                : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                             "a method's keywords must be a map from name to spec");
}

static ferry_status check_names(const ferry_method *method, const ferry_value *kwargs,
                                ferry_error *error) {
    for (size_t index = 0; index < ferry_value_count(kwargs); index++) {
        const char *name = ferry_string_get(ferry_map_key(kwargs, index), NULL);
        if (!ferry_map_find(method->keywords, name)) {
            return ferry_fail(
                error, FERRY_INVALID_ARGUMENT, "\"%s\" cannot take the keyword \"%.64s\"%s",
                method->name, name,
                ferry_parameters_phrase_of(method->parameters, method->keywords).text);
        }
    }
    return FERRY_OK;
}

// Adds the keyword at `index` to `bound`, which has room for it, if the call gives it.
static ferry_status add(const ferry_method *method, const ferry_call *call, size_t least,
                        size_t index, ferry_value *bound, ferry_error *error) {
    const ferry_value *key = ferry_map_key(method->keywords, index);
    const char *name = ferry_string_get(key, NULL);
    const ferry_value *by_position = ferry_value_item(call->args, least + index);
    const ferry_value *by_name = ferry_map_find(call->kwargs, name);
    if (by_position && by_name) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "\"%s\" got its argument \"%s\" both by position and by keyword",
                          method->name, name);
    }
    const ferry_value *given = by_position ?: by_name;
    if (ferry_value_kind(given) == FERRY_KIND_NONE) {
        return FERRY_OK;
    }
    const ferry_value *spec = ferry_value_item(method->keywords, index);
    ferry_value *converted = NULL;
    ferry_error cause;
    if (spec->kind == FERRY_KIND_SPEC &&
        ferry_value_conform_lists(given, spec, "", &converted, &cause) != FERRY_OK) {
        return ferry_fail(error, cause.code, "kwargs[\"%.64s\"]%s%s", name,
                          cause.code == FERRY_INVALID_ARGUMENT ? "" : ": ", cause.message);
    }
    ferry_value **pair = &bound->items[2 * bound->size++];
    pair[0] = ferry_value_retain(key);
    pair[1] = converted ?: ferry_value_retain(given);
    return FERRY_OK;
}

static ferry_status keep_first_arguments(ferry_call *call, size_t count, ferry_error *error) {
    ferry_value *args = ferry_container_create(FERRY_KIND_TUPLE, count);
    if (!args) {
        return ferry_fail_memory(error, "a call's arguments");
    }
    for (size_t index = 0; index < count; index++) {
        args->items[index] = ferry_value_retain(call->args->items[index]);
    }
    ferry_value_release(call->args);
    call->args = args;
    return FERRY_OK;
}

ferry_status ferry_keywords_bind(const ferry_method *method, ferry_call *call, ferry_error *error) {
    size_t least = (method->signature ?: method->parameters)->size;
    size_t extra = call->args->size - FERRY_MIN(call->args->size, least);
    if (extra == 0 && !call->kwargs) {
        return FERRY_OK;
    }
    if (extra > method->keywords->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "\"%s\" takes at most %zu arguments, not %zu%s", method->name,
                          least + method->keywords->size, call->args->size,
                          ferry_parameters_phrase_of(method->parameters, method->keywords).text);
    }
    FERRY_TRY(check_names(method, call->kwargs, error));
    ferry_value *bound =
        ferry_container_create(FERRY_KIND_MAP, extra + ferry_value_count(call->kwargs));
    if (!bound) {
        return ferry_fail_memory(error, "a call's arguments");
    }
    bound->size = 0;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < method->keywords->size; index++) {
        status = add(method, call, least, index, bound, error);
    }
    if (status == FERRY_OK && extra > 0) {
        status = keep_first_arguments(call, least, error);
    }
    if (status == FERRY_OK) {
        ferry_value_release(call->kwargs);
        call->kwargs = bound->size > 0 ? ferry_value_retain(bound) : NULL;
    }
    ferry_value_release(bound);
    return status;
}

// The registers of one call of a program.
#include "compute/executor/program/program.h"
#include "value/pairing.h"
#include "value/path.h"
#include "value/spec.h"

// Writes the leaves of `value`, which fits `specs`, in the order of those.
static ferry_status scatter(ferry_registers *registers, const ferry_value *value,
                            const ferry_value *specs, ferry_error *error) {
    if (!ferry_is_container(specs)) {
        if (specs->kind != FERRY_KIND_NONE) {
            registers->values[registers->count++] = ferry_value_retain(value);
        }
        return FERRY_OK;
    }
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, specs, value, error);
    for (size_t index = 0; status == FERRY_OK && index < specs->size; index++) {
        status = scatter(registers, ferry_pairing_item(&paired, index),
                         *ferry_item_place(specs, index), error);
    }
    ferry_pairing_clear(&paired);
    return status;
}

static ferry_status store(ferry_registers *registers, const ferry_value *value,
                          const ferry_value *specs, const char *root, ferry_error *error) {
    ferry_value *converted = NULL;
    ferry_status status = FERRY_OK;
    if (specs->kind != FERRY_KIND_BOOL) {
        status = ferry_value_conform_lists(value, specs, root, &converted, error);
    } else if (value->kind != FERRY_KIND_TENSOR) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must be a tensor, not %s", root,
                          ferry_phrase_of(value).text);
    }
    if (status == FERRY_OK) {
        status = scatter(registers, converted ?: value, specs, error);
    }
    ferry_value_release(converted);
    return status;
}

static const ferry_value *find_argument(const ferry_program *program, const ferry_value *args,
                                        const ferry_value *kwargs, size_t index) {
    const char *name = ferry_string_get(ferry_value_item(program->parameters, index), NULL);
    return ferry_value_item(args, index) ?: name ? ferry_map_find(kwargs, name) : NULL;
}

static ferry_status check_count(const ferry_program *program, const ferry_value *args,
                                const ferry_value *kwargs, ferry_error *error) {
    size_t wanted = program->signature->size;
    size_t given = args->size + ferry_value_count(kwargs);
    if (given != wanted) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the computation takes %zu argument%s, not %zu", wanted,
                          wanted == 1 ? "" : "s", given);
    }
    for (size_t index = args->size; index < wanted; index++) {
        if (!find_argument(program, args, kwargs, index)) {
            return ferry_fail(
                error, FERRY_INVALID_ARGUMENT, "the computation is missing args[%zu], \"%.64s\"",
                index, ferry_string_get(ferry_value_item(program->parameters, index), NULL) ?: "");
        }
    }
    return FERRY_OK;
}

ferry_status ferry_registers_init(ferry_registers *registers, const ferry_program *program,
                                  const ferry_value *args, const ferry_value *kwargs,
                                  ferry_error *error) {
    *registers = (ferry_registers){0};
    FERRY_TRY(check_count(program, args, kwargs, error));
    registers->values = malloc((program->register_count + 1) * sizeof(ferry_value *));
    if (!registers->values) {
        return ferry_fail_memory(error, "a computation's registers");
    }
    for (size_t index = 0; index < program->signature->size; index++) {
        // The path is printed only for a failure, whose message goes on from the empty root.
        ferry_error cause;
        ferry_status status = store(registers, find_argument(program, args, kwargs, index),
                                    program->signature->items[index], "", &cause);
        if (status != FERRY_OK) {
            return ferry_fail(error, status, "args[%zu]%s%s", index,
                              status == FERRY_INVALID_ARGUMENT ? "" : ": ", cause.message);
        }
    }
    return FERRY_OK;
}

void ferry_registers_clear(ferry_registers *registers) {
    while (registers->count > 0) {
        ferry_value_release(registers->values[--registers->count]);
    }
    free(registers->values);
    registers->values = NULL;
}

static ferry_value *fetch(const ferry_value *leaf, const void *context) {
    const ferry_registers *registers = context;
    return ferry_value_retain(leaf->kind == FERRY_KIND_INT ? registers->values[leaf->integer]
                                                           : leaf);
}

ferry_value *ferry_registers_gather(const ferry_registers *registers, const ferry_value *nest) {
    return ferry_value_map(nest, fetch, registers);
}

ferry_status ferry_registers_store(ferry_registers *registers, const ferry_step *step,
                                   const ferry_value *output, ferry_error *error) {
    if (step->outputs->kind == FERRY_KIND_NONE) {
        return FERRY_OK;
    }
    if (!step->kind->is_graph) {
        ferry_error cause;
        ferry_status status = store(registers, output, step->outputs, "its result", &cause);
        return status == FERRY_OK ? status
                                  : ferry_fail(error, status, "the computation's \"%s\" failed: %s",
                                               step->kind->name, cause.message);
    }
    if (output->size != step->outputs->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the graph has %zu outputs, but its step declares %zu", output->size,
                          step->outputs->size);
    }
    for (size_t index = 0; index < output->size; index++) {
        registers->values[registers->count++] = ferry_value_retain(output->items[index]);
    }
    return FERRY_OK;
}

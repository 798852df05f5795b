// Checking values against nests of specs. `root` names a value in messages.
#ifndef FERRY_VALUE_SPEC_H
#define FERRY_VALUE_SPEC_H

#include "value/node.h"

// Fails unless `specs` is within a value's limits, and each leaf can stand for something.
ferry_status ferry_specs_validate(const ferry_value *specs, const char *root, ferry_error *error);

// Fails unless `value` fits `specs`, whatever their axes are named. If a number stands where a
// scalar is specified, or strings, bytes or lists of them where a text tensor is, the caller owns
// `*out_converted`, which has a tensor there. Otherwise that is NULL.
ferry_status ferry_value_conform(const ferry_value *value, const ferry_value *specs,
                                 const char *root, ferry_value **out_converted, ferry_error *error);

// The same for a value that is joined by its rows, which a scalar would lack: none is made.
ferry_status ferry_value_conform_rows(const ferry_value *value, const ferry_value *specs,
                                      const char *root, ferry_value **out_converted,
                                      ferry_error *error);

// As the first, and it also makes tensors of lists and tuples of numbers.
ferry_status ferry_value_conform_lists(const ferry_value *value, const ferry_value *specs,
                                       const char *root, ferry_value **out_converted,
                                       ferry_error *error);

// Whether data that came from outside names at least one axis of a spec of this shape.
bool ferry_spec_is_sound(const ferry_value *spec);

// Takes over `specs`, which may be NULL, and returns them with names that say what belongs
// together but that the functions below pass over, as ONNX Runtime does. NULL when memory runs out.
ferry_value *ferry_specs_loosen(ferry_value *specs);

// How many axes have a name.
size_t ferry_specs_count_names(const ferry_value *specs);

// Fails if two axes of one name differ in length. `value` fits `specs`, which have `name_count`.
ferry_status ferry_value_check_names(const ferry_value *value, const ferry_value *specs,
                                     size_t name_count, const char *root, ferry_error *error);

#endif

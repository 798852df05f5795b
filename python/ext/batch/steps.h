// Streams that are made in steps.
#ifndef STEPS_H
#define STEPS_H

#include "binding.h"

// `tensorferry.END`.
extern PyObject *end_of_stream;

// The Context of the generator or the coroutine that runs, or no value.
extern PyObject *context_variable;

// Makes the two above.
bool steps_init(void);

// Answers `batch` with a stream, which holds a reference to `state` for its drop to release. Takes
// over `batch`. A failure is the caller's to know, and raises nothing.
void steps_open(ferry_batch *batch, PyObject *state);

// A list of the states of a step's streams.
PyObject *steps_list_states(const ferry_batch *step);

// Gives each stream of `step` its entry: an item, END or an exception. Raises nothing.
void steps_send(ferry_batch *step, PyObject *const *entries);

// The same for what a `step` function returned, which may be anything.
void steps_send_result(ferry_batch *step, PyObject *result);

#endif

// Sequences: calls that run in order, each from the state that the one before it left on the
// server.
#ifndef FERRY_SEQUENCE_H
#define FERRY_SEQUENCE_H

#include "ferry/client.h"

FERRY_BEGIN_DECLS

// The server's side.

// Gives a method a state for each sequence, as `ferry_method_options.state`. Its calls are then the
// steps of sequences, and any other call is FERRY_FAILED_PRECONDITION. Exactly one of `initial`,
// `feedback` and `forget` is set. The server copies the values.
typedef struct ferry_state_options {
    // One row's state at the start. The handler gets the state as one more argument, batched like
    // the others, and returns the tuple (result, new state). The method's `returns` describes the
    // result alone. Under FERRY_COLLATE_CONCAT a state has the rows of its sequence's first call.
    const ferry_value *initial;
    // For a handler that returns a map, as a model does: a map from parameters' names to the keys
    // of the results that are fed back to them. Callers neither send nor get these. They start as
    // zeros, in the shapes that the method's `signature` has for them.
    const ferry_value *feedback;
    // For a handler that keeps its states itself. In place of a state it gets an int, the key, and
    // it returns its result alone. A sequence's start and each reset bring a key that the process
    // has never had. This runs once no call has that key or will get it, under the library's lock.
    // Not with FERRY_COLLATE_CONCAT or `retry_alone`.
    void (*forget)(void *context, int64_t key);
    void *context;
    // The state's parameter. If the method's `parameters` have it, it comes in that position, and
    // otherwise as a keyword. Default: "state".
    const char *parameter;
    size_t max_sequences; // Open ones before more are FERRY_RESOURCE_EXHAUSTED. Default: 65,536.
    uint64_t reserved[6];
} ferry_state_options;

// The client's side.

// The calls that name it in `ferry_request.sequence` are its steps, and all go to one method. It
// has one owner, and any number of threads may call on it.
//
// The state moves on only when a step succeeds. A step that fails ends those that were submitted
// behind it with FERRY_FAILED_PRECONDITION. So do later steps end, until one of these failures has
// been read. After a step that may have run, a lost connection or a fork, they do so until
// `ferry_sequence_reset`.
typedef struct ferry_sequence ferry_sequence;

// Sends nothing: the server learns of a sequence with its first step. On FERRY_OK the caller owns
// `*out_sequence`, which keeps `client` from closing by `ferry_client_destroy`.
FERRY_API ferry_status ferry_sequence_open(ferry_client *client, ferry_sequence **out_sequence,
                                           ferry_error *error);

// Makes the next step start from the initial state. With `rows`, only some rows do: it is a bool
// for each row, or rows' indices, as a tensor or a list. A reset sends nothing, and stays pending
// until a step that carries it succeeds.
FERRY_API ferry_status ferry_sequence_reset(ferry_sequence *sequence, const ferry_value *rows,
                                            ferry_error *error);

// For a step that succeeded, but whose result the program will never get. Later steps fail until
// a whole reset, as after one that may have run.
FERRY_API void ferry_sequence_invalidate(ferry_sequence *sequence);

// Refuses later steps, and frees the state once those that were submitted have ended. It does not
// wait. May be repeated.
FERRY_API void ferry_sequence_close(ferry_sequence *sequence);

// Closes the sequence and gives it up. Futures stay valid. Accepts NULL.
FERRY_API void ferry_sequence_destroy(ferry_sequence *sequence);

FERRY_END_DECLS

#endif

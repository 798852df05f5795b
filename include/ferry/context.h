// The calls behind a batch: whose rows they are, whether anybody still waits, and failing one.
#ifndef FERRY_CONTEXT_H
#define FERRY_CONTEXT_H

#include "ferry/batch.h"

FERRY_BEGIN_DECLS

// A view of a batch's calls. It is counted by reference, and may outlive its batch. Once that is
// answered it holds no call, and keeps saying what it said then.
typedef struct ferry_context ferry_context;

// What does not change about a call in a batch.
typedef struct ferry_call_info {
    size_t first_row; // In the batch. Rows behind the last call's are repeats, and nobody's.
    size_t rows;      // That the batch has of it. A split call has others in other batches.
    uint64_t caller;  // The same for all calls of a connection, and never given to another.
    int64_t deadline_ns;
} ferry_call_info;

// Within a `ferry_handler_fn`, the batch that it runs for, which stays the library's to answer and
// to destroy. NULL on any other thread.
FERRY_API ferry_batch *ferry_handled_batch(void);

// The batch's one context, which the first call makes. On FERRY_OK the caller owns a reference.
// FERRY_FAILED_PRECONDITION once the batch is answered.
FERRY_API ferry_status ferry_batch_context(ferry_batch *batch, ferry_context **out_context,
                                           ferry_error *error);

// Release accepts NULL.
FERRY_API ferry_context *ferry_context_retain(ferry_context *context);
FERRY_API void ferry_context_release(ferry_context *context);

// Calls are numbered in the order of their rows. Below, `index` must be less than this.
FERRY_API size_t ferry_context_call_count(const ferry_context *context);

// It lives as long as the context.
FERRY_API const ferry_call_info *ferry_context_call(const ferry_context *context, size_t index);

// The call's arguments from before any splitting or padding, as in a signature: a pair of a tuple
// and a map of keywords. Tensors and numbers are specs, and strings and bytes empty. A new
// reference, or NULL when memory runs out.
FERRY_API ferry_value *ferry_context_call_specs(const ferry_context *context, size_t index);

// Whether nobody waits for the call's result any more: it was cancelled or has failed, its deadline
// has passed, or its client has gone.
FERRY_API bool ferry_context_call_is_cancelled(const ferry_context *context, size_t index);

// Whether that is so for all of them.
FERRY_API bool ferry_context_is_cancelled(const ferry_context *context);

// Fails one call now, with all of its rows in any batch, as `ferry_batch_fail` would. It is never
// run again. The batch's result still needs its rows, which are dropped. Does nothing to a call
// that is cancelled. FERRY_FAILED_PRECONDITION once the batch is answered.
FERRY_API ferry_status ferry_context_fail_call(ferry_context *context, size_t index,
                                               const ferry_error *cause, const ferry_value *details,
                                               ferry_error *error);

// A leaf for the result of this unanswered batch, usually an entry of a list of rows. A call whose
// part of the result holds it fails with `cause` and `details`, which may be NULL. It is for that
// result alone, and for the thread that owns the batch. NULL when memory runs out.
FERRY_API ferry_value *ferry_batch_failure_create(ferry_batch *batch, const ferry_error *cause,
                                                  const ferry_value *details);

FERRY_END_DECLS

#endif

// How our protocol names the steps of sequences.
#ifndef FERRY_FRONTEND_NATIVE_STEP_H
#define FERRY_FRONTEND_NATIVE_STEP_H

#include "batch/sequence.h"
#include "net/frame.h"

// Parts the value of a call that has FERRY_FLAG_STEP into its name and the value that any other
// call has. Both point into `*value`.
ferry_status ferry_remote_unwrap_step(const ferry_value **value, ferry_step_name *out_name,
                                      ferry_error *error);

// Follows the frame that ends a sequence.
ferry_status ferry_remote_end_sequence(ferry_peer *peer, const ferry_frame *frame,
                                       ferry_error *error);

#endif

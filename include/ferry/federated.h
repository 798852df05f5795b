// Federated rounds: running steps for many clients, and reducing their results as they come.
#ifndef FERRY_FEDERATED_H
#define FERRY_FEDERATED_H

#include "ferry/accumulator.h"
#include "ferry/session.h"

FERRY_BEGIN_DECLS

// Runs a plan for the clients from `first` to before `end`, one after another, and keeps only the
// reduction's state between them. Folds run side by side. `plan` is this map, or a ref to it:
//
//     "steps"      a list of (kind, operand, inputs). Step i writes a client's register i.
//     "reduction"  "sum", "mean", "collect" or "last"
//     "inputs"     a tuple with the register to reduce, and for a mean perhaps that of its weight
//     "merges"     true if that register holds the state of another such fold. Optional.
//     "tolerates"  true to go on without a client whose steps fail. Optional.
//
//     kind     operand                  inputs                    register
//     "all"    any value                None                      that value
//     "each"   a list                   None, or a list of rows   the item at the client's row
//     "state"  the first state          None                      the state of a "last" so far
//     "call"   a computation or method  a tuple of registers      the result
//     "pack"   None                     a nest of registers       the nest of their values
//     "item"   a key or an index        a register                that item of a container
//
// The result is (state, failures, has_stopped). The state of a sum or mean is an accumulator's,
// that of "collect" a list, and that of "last" the last client's register. `failures` lists
// (client, code, message, details), where only the first has details. With `has_stopped` the last
// of them ended the fold: it was not tolerated, or the client's value could not be reduced.
//
// At `deadline_ns` a call of a method expires, and the clients that are left fail without running.
// Disposing of the ref stops the fold.
FERRY_API ferry_status ferry_session_fold(ferry_session *session, const ferry_value *plan,
                                          size_t first, size_t end, int64_t deadline_ns,
                                          ferry_handle *out_ref, ferry_error *error);

FERRY_END_DECLS

#endif

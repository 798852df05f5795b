// Federated rounds: running steps for many clients, and reducing their results as they come.
#ifndef FERRY_FEDERATED_H
#define FERRY_FEDERATED_H

#include "ferry/accumulator.h"
#include "ferry/session.h"

FERRY_BEGIN_DECLS

// Runs a plan for the clients from `first` to before `end`, and keeps only the reduction's state
// between them. Folds run side by side. `plan` is this map, or a ref to it:
//
//     "steps"      a list of (kind, operand, inputs). Step i writes a client's register i.
//     "reduction"  "sum", "mean", "collect" or "last"
//     "inputs"     a tuple with the register to reduce, and for a mean perhaps that of its weight
//     "merges"     true if that register holds the state of another such fold. Optional.
//     "tolerates"  true to go on without a client whose steps fail. Optional.
//     "threads"    how many clients run at once, each thread into a state of its own. Optional.
//     "notes"      a tuple of registers whose small parts are kept for each client. Optional.
//
//     kind     operand                  inputs                    register
//     "all"    any value                None                      that value
//     "each"   a list                   None, or a list of rows   the item at the client's row
//     "state"  the first state          None                      the state of a "last" so far
//     "call"   a computation or method  a tuple of registers      the result
//     "pack"   None                     a nest of registers       the nest of their values
//     "item"   a key or an index        a register                that item of a container
//     "finite" None                     (register[, its weight])  the same, if it is finite
//
// The result is (state, failures, has_stopped). The state of a sum or mean is an accumulator's,
// that of "collect" a list in the clients' order, and that of "last" the last client's register, or
// with "threads" a list of each thread's. `failures` lists (client, code, message, details), where
// only the first has details. With `has_stopped` the last of them ended the fold: it was not
// tolerated, or the client's value could not be reduced.
//
// With "notes" the result has a fourth item: None if there was no room, or else a list with a tuple
// of notes for each client that reported. They get about 4 KiB a client, and 64 MiB in all. A note
// is (None, the register's value) if that fits. Otherwise it is (the length of a list or tuple, or
// 0; a list of (key or index, item) for the items that fit an equal share).
//
// At `deadline_ns` the clients that are in a call fail and are not waited for, and those that are
// left fail without running. A fold that tolerates this gives each client to the next free thread,
// so that a late one holds up no other. Any other gives each thread a fixed share.
// Disposing of the ref stops the fold.
FERRY_API ferry_status ferry_session_fold(ferry_session *session, const ferry_value *plan,
                                          size_t first, size_t end, int64_t deadline_ns,
                                          ferry_handle *out_ref, ferry_error *error);

FERRY_END_DECLS

#endif

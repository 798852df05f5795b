// What a client's calls do for the sequences that they are steps of. All of it is under the lock.
#ifndef FERRY_RPC_CLIENT_SEQUENCE_H
#define FERRY_RPC_CLIENT_SEQUENCE_H

#include "ferry/sequence.h"
#include "rpc/client/client.h"

// Makes a new future the sequence's next step. With `may_wait` it waits for a step that another
// thread is sending. On FERRY_OK, either it has ended the future with a refusal, or `outgoing` is
// the step, the caller owns `*out_owned`, and `ferry_step_leave_sender` must follow.
FERRY_LETS_GO ferry_status ferry_step_begin(ferry_sequence *sequence, ferry_future *future,
                                            bool may_wait, ferry_outgoing *outgoing,
                                            ferry_value **out_owned, ferry_error *error);

// Where the step has to go, since its state is there. NULL if it may go anywhere.
ferry_subchannel *ferry_step_subchannel(const ferry_step *step);

// Whether that is a retired connection, and the steps before it have all left.
bool ferry_step_may_pass(const ferry_step *step);

// The step is about to be sent there.
void ferry_step_note_subchannel(ferry_step *step, ferry_subchannel *subchannel);

// The step that was begun is sent, is in the backlog, or has ended.
void ferry_step_leave_sender(ferry_sequence *sequence);

// The server has answered the step with an error, which is about to end it.
void ferry_step_note_failure(ferry_step *step);

// The future of a step has just got its outcome. This may end those behind it.
void ferry_step_end(ferry_future *future);

// For a step that has failed: somebody has read its future, or nobody can any more.
void ferry_step_forget(ferry_future *future, bool is_read);

#endif

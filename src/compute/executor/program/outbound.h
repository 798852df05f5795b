// Steps that call a method, of the executor's own server or of another.
#ifndef FERRY_COMPUTE_EXECUTOR_PROGRAM_OUTBOUND_H
#define FERRY_COMPUTE_EXECUTOR_PROGRAM_OUTBOUND_H

#include "compute/executor/job.h"

// The executor's clients of other servers, and how it dials new ones.
typedef struct ferry_outbound ferry_outbound;

// Copies `options`, which may be NULL.
ferry_status ferry_outbound_create(const ferry_client_options *options,
                                   ferry_outbound **out_outbound, ferry_error *error);
void ferry_outbound_destroy(ferry_outbound *outbound); // Accepts NULL.

// Takes a call's operands: the method's name, the arguments and the keywords.
void ferry_outbound_call_local(ferry_job *job);

// Calls what the map `job->operand` names, with the arguments `job->input`.
void ferry_outbound_call_remote(ferry_job *job);

// The same with small arguments, on a client of the caller's.
void ferry_outbound_call_on(ferry_job *job, ferry_client *client);

#endif

// An executor's side of transfers. transfer.c is the client's.
//
// An export is a ref that a clear spares. Its handle is the ticket with which an import, on another
// executor, claims the value. The client disposes of the export when the import has ended, however
// that went. A value in the client's own process has no address to be claimed at, so the other
// executor is told to expect it, and the client delivers it.
#ifndef FERRY_COMPUTE_EXECUTOR_TRANSFER_EXCHANGE_H
#define FERRY_COMPUTE_EXECUTOR_TRANSFER_EXCHANGE_H

#include "compute/executor/job.h"

// Answers `call`, whose arguments are a ticket's scope and id, once that export has its value.
void ferry_claim(ferry_executor *executor, ferry_call *call);

// Lets the claims that came before their export look again.
void ferry_claims_retry(ferry_workspace *workspace);

// Fails the claims on a workspace that is ending.
void ferry_claims_refuse(ferry_workspace *workspace);

// The operations.
void ferry_import(ferry_job *job);
void ferry_expect(ferry_job *job);
void ferry_deliver(ferry_workspace *workspace, const ferry_value *operands);

#endif

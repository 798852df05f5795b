#include "compute/executor/variable/loan.h"

struct ferry_loan {
    size_t references; // The variable's until the loan ends, and one for each read.
    ferry_executor *executor;
    size_t lent_bytes;
    size_t charged_bytes;
};

static bool has_reads(const ferry_loan *loan) {
    return loan && loan->references > 1;
}

ferry_loan *ferry_loan_take(ferry_loan **loan, ferry_executor *executor, size_t size_bytes) {
    if (!*loan) {
        *loan = malloc(sizeof **loan);
        if (!*loan) {
            return NULL;
        }
        **loan = (ferry_loan){.references = 1, .executor = executor};
    }
    ferry_loan *self = *loan;
    self->lent_bytes = has_reads(self) ? FERRY_MAX(self->lent_bytes, size_bytes) : size_bytes;
    self->references++;
    return self;
}

void ferry_loan_release(ferry_loan *loan) {
    if (loan && --loan->references == 0) {
        loan->executor->used_bytes -= loan->charged_bytes;
        free(loan);
    }
}

ferry_status ferry_loan_end(ferry_loan **loan, ferry_error *error) {
    ferry_loan *self = *loan;
    if (!has_reads(self)) {
        return FERRY_OK; // It serves the next reads.
    }
    FERRY_TRY(ferry_executor_charge(self->executor, self->lent_bytes, error));
    self->charged_bytes = self->lent_bytes;
    self->references--;
    *loan = NULL;
    return FERRY_OK;
}

void ferry_loan_abandon(ferry_loan *loan) {
    if (has_reads(loan)) {
        loan->charged_bytes = loan->lent_bytes;
        loan->executor->used_bytes += loan->charged_bytes;
    }
    ferry_loan_release(loan);
}

// The sequences that a connection's requests name. A request may be a call for each of its rows, so
// one of these stands for as many of the method's own, and makes them fail and end together.
//
// A step that fails in its method stops those behind it there. One that fails anywhere, also before
// it is a call, closes the sequence to those that come later. Steps before it run to their end.
#include "frontend/grpc/http2/request.h"
#include "value/collate/collate.h"

// It is in the session's table while it is open or has a request.
typedef struct ferry_grpc_sequence {
    ferry_slot slot;
    ferry_node in_session;
    const ferry_method *method;
    ferry_value *id;
    bool is_open;
    uint64_t start_count; // So that a failure spares what has started over behind it.
    size_t request_count;
    size_t rows;
    ferry_value **row_ids; // More than `rows` while the steps before a restart still run.
    size_t row_id_count;
} sequence;

static sequence *find(const ferry_grpc_request *request) {
    const ferry_grpc_exchange *exchange = &request->exchange;
    ferry_slot *slot = ferry_table_find(&request->stream->session->sequences_by_id,
                                        ferry_leaf_hash(exchange->sequence_id));
    for (; slot; slot = ferry_table_find_next(slot)) {
        sequence *found = FERRY_OWNER(slot, sequence, slot);
        if (found->method == exchange->method &&
            ferry_value_equal(found->id, exchange->sequence_id)) {
            return found;
        }
    }
    return NULL;
}

static void destroy(ferry_grpc_session *session, sequence *self) {
    ferry_table_remove(&session->sequences_by_id, &self->slot);
    ferry_node_unlink(&self->in_session);
    while (self->row_id_count > 0) {
        ferry_value_release(self->row_ids[--self->row_id_count]);
    }
    free(self->row_ids);
    ferry_value_release(self->id);
    free(self);
}

// Once no step runs, frees the states that none can continue from.
static void tidy(ferry_grpc_session *session, sequence *self) {
    if (self->request_count > 0) {
        return;
    }
    while (self->row_id_count > (self->is_open ? self->rows : 0)) {
        ferry_value *id = self->row_ids[--self->row_id_count];
        ferry_sequences_end(&session->peer, id);
        ferry_value_release(id);
    }
    if (!self->is_open) {
        destroy(session, self);
    }
}

static sequence *create(const ferry_grpc_request *request) {
    ferry_grpc_session *session = request->stream->session;
    sequence *self = malloc(sizeof *self);
    if (self) {
        *self = (sequence){.method = request->exchange.method,
                           .id = ferry_value_retain(request->exchange.sequence_id)};
        ferry_list_append(&session->sequences, &self->in_session);
        ferry_table_insert(&session->sequences_by_id, &self->slot, ferry_leaf_hash(self->id));
    }
    return self;
}

static bool name_rows(sequence *self, size_t rows) {
    static int64_t id_count;
    if (rows <= self->row_id_count) {
        return true;
    }
    ferry_value **ids = realloc(self->row_ids, rows * sizeof(ferry_value *));
    self->row_ids = ids ?: self->row_ids;
    while (ids && self->row_id_count < rows &&
           (ids[self->row_id_count] = ferry_int_create(++id_count))) {
        self->row_id_count++;
    }
    return self->row_id_count == rows;
}

static ferry_status check_step(const sequence *self, const ferry_method *method, size_t rows,
                               ferry_error *error) {
    if (!self || !self->is_open) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "\"%s\" has no open sequence of this id on this connection: it never "
                          "started there, has ended, or had a step that failed; start it with "
                          "sequence_start",
                          method->name);
    }
    if (rows != self->rows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the sequence started with %zu row%s, and this step has %zu", self->rows,
                          self->rows == 1 ? "" : "s", rows);
    }
    return FERRY_OK;
}

ferry_status ferry_grpc_step_begin(ferry_grpc_request *request, size_t rows, ferry_error *error) {
    const ferry_grpc_exchange *exchange = &request->exchange;
    sequence *self = find(request);
    if (exchange->starts_sequence) {
        self = self ?: create(request);
        if (!self || !name_rows(self, rows)) {
            return ferry_fail_memory(error, "a sequence");
        }
        self->start_count++;
        self->rows = rows;
    } else {
        FERRY_TRY(check_step(self, exchange->method, rows, error));
    }
    self->is_open = !exchange->ends_sequence;
    self->request_count++;
    request->sequence = self;
    request->sequence_start_count = self->start_count;
    return FERRY_OK;
}

void ferry_grpc_step_dispatch(const ferry_grpc_request *request, size_t row, ferry_call *call) {
    // The step may fail at once, and take the sequence with it.
    ferry_value *id = ferry_value_retain(request->sequence->row_ids[row]);
    ferry_step_name name = {.id = id,
                            .is_first = request->exchange.starts_sequence,
                            .is_last = request->exchange.ends_sequence};
    ferry_method_dispatch_step(request->exchange.method, call, &name);
    ferry_value_release(id);
}

void ferry_grpc_step_end(ferry_grpc_request *request, bool has_succeeded) {
    sequence *self = request->sequence;
    request->sequence = NULL;
    self->request_count--;
    self->is_open &= has_succeeded || request->sequence_start_count != self->start_count;
    tidy(request->stream->session, self);
}

void ferry_grpc_step_skip(const ferry_grpc_request *request) {
    sequence *self = request->exchange.sequence_id ? find(request) : NULL;
    if (self) {
        self->is_open = false;
        tidy(request->stream->session, self);
    }
}

void ferry_grpc_sequences_clear(ferry_grpc_session *session) {
    while (session->sequences.first) {
        destroy(session, FERRY_OWNER(session->sequences.first, sequence, in_session));
    }
    ferry_table_clear(&session->sequences_by_id);
}

// MPI as a group's engine, over the public headers alone.
#include "ferry/group_mpi.h"
#include "ferry/runtime.h"

#include <stdlib.h>
#include <time.h>

// MPI makes progress only while it is asked, so a wait spins before it naps.
#define SPIN_NS (5 * FERRY_MILLISECOND)
#define NAP_NS (FERRY_MILLISECOND / 10)

typedef struct engine {
    MPI_Comm comm;
} engine;

static ferry_status check(int code, ferry_error *error) {
    if (code == MPI_SUCCESS) {
        return FERRY_OK;
    }
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(code, text, &(int){0});
    return ferry_fail(error, FERRY_UNAVAILABLE, "a collective through MPI failed: %s", text);
}

// The default `max_call_bytes` keeps it within an int.
static int count_of(const ferry_value *tensor) {
    return (int)ferry_tensor_shape(tensor)[0];
}

// `code` is what starting the request returned. The tensors may be NULL.
static ferry_status await(int code, MPI_Request *request, const ferry_value *input,
                          const ferry_value *output, int64_t deadline_ns, ferry_error *error) {
    int64_t start_ns = ferry_now_ns();
    int is_done = 0;
    while (code == MPI_SUCCESS &&
           (code = MPI_Test(request, &is_done, MPI_STATUS_IGNORE)) == MPI_SUCCESS && !is_done) {
        int64_t now_ns = ferry_now_ns();
        if (now_ns >= deadline_ns) {
            // For good, since MPI may use them whenever the missing ranks come.
            ferry_value_retain(input);
            ferry_value_retain(output);
            return ferry_fail(error, FERRY_DEADLINE_EXCEEDED,
                              "time ran out while waiting for the other ranks through MPI");
        }
        if (now_ns - start_ns > SPIN_NS) {
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        }
    }
    return check(code, error);
}

static ferry_status all_gather(void *context, const ferry_value *input, ferry_value *output,
                               int64_t deadline_ns, ferry_error *error) {
    const engine *self = context;
    int count = count_of(input);
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Iallgather(ferry_tensor_data(input), count, MPI_BYTE, ferry_tensor_data(output),
                              count, MPI_BYTE, self->comm, &request);
    return await(code, &request, input, output, deadline_ns, error);
}

static ferry_status broadcast(void *context, ferry_value *buffer, size_t root, int64_t deadline_ns,
                              ferry_error *error) {
    const engine *self = context;
    int count = count_of(buffer);
    MPI_Request request = MPI_REQUEST_NULL;
    int code =
        MPI_Ibcast(ferry_tensor_data(buffer), count, MPI_BYTE, (int)root, self->comm, &request);
    return await(code, &request, NULL, buffer, deadline_ns, error);
}

static MPI_Datatype datatype_of(ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_INT32     ? MPI_INT32_T
           : dtype == FERRY_DTYPE_INT64   ? MPI_INT64_T
           : dtype == FERRY_DTYPE_FLOAT32 ? MPI_FLOAT
                                          : MPI_DOUBLE;
}

static MPI_Op op_of(ferry_reduction op) {
    return op == FERRY_REDUCE_MIN    ? MPI_MIN
           : op == FERRY_REDUCE_MAX  ? MPI_MAX
           : op == FERRY_REDUCE_PROD ? MPI_PROD
                                     : MPI_SUM;
}

static ferry_status all_reduce(void *context, const ferry_value *input, ferry_value *output,
                               ferry_reduction op, int64_t deadline_ns, ferry_error *error) {
    const engine *self = context;
    // The blocking form is the tuned one. The barrier keeps a rank out of it if another gave up.
    MPI_Request request = MPI_REQUEST_NULL;
    ferry_status status =
        await(MPI_Ibarrier(self->comm, &request), &request, NULL, NULL, deadline_ns, error);
    if (status != FERRY_OK) {
        return status;
    }
    return check(MPI_Allreduce(input == output ? MPI_IN_PLACE : ferry_tensor_data(input),
                               ferry_tensor_data(output), count_of(input),
                               datatype_of(ferry_tensor_dtype(input)), op_of(op), self->comm),
                 error);
}

ferry_status ferry_group_create_mpi(MPI_Comm comm, ferry_group **out_group, ferry_error *error) {
    static const ferry_group_engine table = {.all_gather = all_gather,
                                             .broadcast = broadcast,
                                             .all_reduce = all_reduce,
                                             .destroy = free};
    int has_started = 0;
    int has_ended = 0;
    MPI_Initialized(&has_started);
    MPI_Finalized(&has_ended);
    if (!has_started || has_ended) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "a group on MPI is made between MPI_Init and MPI_Finalize");
    }
    if (comm == MPI_COMM_NULL) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "this process is not in that communicator");
    }
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    engine *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for a group");
    }
    self->comm = comm;
    ferry_status status =
        ferry_group_create_on(&table, self, (size_t)rank, (size_t)size, out_group, error);
    if (status != FERRY_OK) {
        free(self);
    }
    return status;
}

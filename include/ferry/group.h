// Process groups: collectives on nests, among ranks that count from 0.
//
// Every rank makes the same collectives in the same order, and each one waits for all ranks. One
// that is refused for its own arguments sends nothing and does not count. A group runs one at a
// time, and none in a forked child: that is FERRY_FAILED_PRECONDITION. Inputs are never changed.
//
// If the ranks differ in their collective, its op or root, or the form of what they reduce, all get
// FERRY_INVALID_ARGUMENT and the group goes on. After FERRY_UNAVAILABLE for a lost rank it stays
// failed. An error with `may_have_run` means that other ranks may have got the result, so build on
// collectives that can be repeated: reduce totals, not what is new since the last time.
#ifndef FERRY_GROUP_H
#define FERRY_GROUP_H

#include "ferry/tls.h"
#include "ferry/value.h"

FERRY_BEGIN_DECLS

// The most ranks in a group.
#define FERRY_MAX_WORLD_SIZE 65536

// One rank's membership of a group. It has one owner.
typedef struct ferry_group ferry_group;

// Results keep their dtype, and integer tensors wrap, with two exceptions: the sum of bools is an
// int64 count, and the mean of bools or integers is float64. Complex numbers have no min or max.
#define FERRY_REDUCTIONS(X)                                                                        \
    X(SUM, "sum")                                                                                  \
    X(MEAN, "mean")                                                                                \
    X(MIN, "min")                                                                                  \
    X(MAX, "max")                                                                                  \
    X(PROD, "prod")

// FERRY_REDUCE_SUM and so on, one for each row above.
typedef enum ferry_reduction {
#define FERRY_REDUCTION_ENUMERATOR(id, name) FERRY_REDUCE_##id,
    FERRY_REDUCTIONS(FERRY_REDUCTION_ENUMERATOR)
#undef FERRY_REDUCTION_ENUMERATOR
    FERRY_REDUCTION_COUNT
} ferry_reduction;

// For the embedded group: who may join it, and how the ranks reach rank 0.
typedef struct ferry_group_options {
    const char *token; // As for a server and its clients. Default: $FERRY_TOKEN. "" is none.
    const ferry_tls_options *tls; // Rank 0 is the server, and the others are clients.
    bool insecure;                // Allows rank 0 to listen beyond loopback for anybody.
    const char *listen;    // Where rank 0 listens. Default: `address`, or 127.0.0.1:0 for a file.
    bool no_shared_memory; // As for a client.
    uint64_t reserved[11];
} ferry_group_options;

// The embedded group, which is a service on rank 0. `address` is "file:///path", where rank 0 says
// where it listens, or a server's address, such as "tcp://host:port". Waits for nobody: a rank
// joins in its first collective, and is refused there if its rank is taken (FERRY_ALREADY_EXISTS)
// or its `world_size` is not rank 0's (FERRY_INVALID_ARGUMENT).
//
// Rank 0 decides each collective for all. When one rank's deadline passes or it is interrupted, the
// collective fails on every rank, on those that come to it later too, and the error names who was
// missing. The next one starts afresh. If rank 0 is silent, a rank waits one second more.
FERRY_API ferry_status ferry_group_create(const char *address, size_t rank, size_t world_size,
                                          const ferry_group_options *options,
                                          ferry_group **out_group, ferry_error *error);

// What another library, such as MPI, does for a group. The functions run on the caller's thread
// with no lock held, and get tensors of one axis. One that gives up while its library still uses
// them retains them. After any failure the group stays failed.
typedef struct ferry_group_engine {
    // Fills `output` with each rank's `input` in turn. Both are uint8.
    ferry_status (*all_gather)(void *context, const ferry_value *input, ferry_value *output,
                               int64_t deadline_ns, ferry_error *error);
    // Fills `buffer`, which is uint8, with `root`'s.
    ferry_status (*broadcast)(void *context, ferry_value *buffer, size_t root, int64_t deadline_ns,
                              ferry_error *error);
    // Never for the mean. `input` is `output`, or else must not be used once this returns.
    ferry_status (*all_reduce)(void *context, const ferry_value *input, ferry_value *output,
                               ferry_reduction op, int64_t deadline_ns, ferry_error *error);
    void (*destroy)(void *context); // May be NULL.
    // Bit `1 << dtype` for what `all_reduce` takes besides int32, int64, float32 and float64.
    uint32_t dtypes;
    // The most that one call's `output` or `buffer` holds; a larger collective takes several calls.
    // The same on every rank, and at least 64 KiB. Default: 1 GiB, so that counts fit an int.
    uint64_t max_call_bytes;
    uint64_t reserved[6];
} ferry_group_engine;

// Each collective begins with one `all_gather` of this many bytes a rank, which shows whether the
// ranks agree. A value that fits travels in it, and needs no second one. A process that is
// exiting may send all zeros instead, which the others take as FERRY_UNAVAILABLE.
#define FERRY_GROUP_ENVELOPE_BYTES 2048

// A group on a copy of `engine`. On FERRY_OK it owns `context`.
FERRY_API ferry_status ferry_group_create_on(const ferry_group_engine *engine, void *context,
                                             size_t rank, size_t world_size,
                                             ferry_group **out_group, ferry_error *error);

// Leaves the group, and makes later collectives FERRY_FAILED_PRECONDITION. In the embedded group
// it ends one that another thread waits in, and rank 0 first delivers the results that it owes.
// May be repeated.
FERRY_API void ferry_group_close(ferry_group *group);

// Closes it too. Not while another thread uses it. Accepts NULL.
FERRY_API void ferry_group_destroy(ferry_group *group);

// This process's place in the group, and the number of ranks.
FERRY_API size_t ferry_group_rank(const ferry_group *group);
FERRY_API size_t ferry_group_world_size(const ferry_group *group);

// In the next three, the caller owns `*out_result` on FERRY_OK.

// Combines the ranks' nests leaf by leaf. Leaves are tensors, numbers and None; a spec only has to
// agree. Ints join floats, and the order of a map's keys is rank 0's. The embedded group reduces in
// rank order, so every rank and every run gets the same bits.
FERRY_API ferry_status ferry_group_all_reduce(ferry_group *group, const ferry_value *value,
                                              ferry_reduction op, int64_t deadline_ns,
                                              ferry_value **out_result, ferry_error *error);

// A copy of `root`'s value. The others' `value` is not read, and may be NULL.
FERRY_API ferry_status ferry_group_broadcast(ferry_group *group, const ferry_value *value,
                                             size_t root, int64_t deadline_ns,
                                             ferry_value **out_result, ferry_error *error);

// A list of the ranks' values, which may differ in any way.
FERRY_API ferry_status ferry_group_all_gather(ferry_group *group, const ferry_value *value,
                                              int64_t deadline_ns, ferry_value **out_result,
                                              ferry_error *error);

// Waits until every rank has called it.
FERRY_API ferry_status ferry_group_barrier(ferry_group *group, int64_t deadline_ns,
                                           ferry_error *error);

FERRY_END_DECLS

#endif

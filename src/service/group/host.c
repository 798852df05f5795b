// Rank 0 of the embedded group. Its methods only admit members and park calls; the thread that
// makes rank 0's own collective does the arithmetic, without the lock.
#include "base/fork.h"
#include "base/loop.h"
#include "ferry/server.h"
#include "net/advertise.h"
#include "service/group/embedded.h"

#include <stdio.h>

// How long closing waits for the last results to leave.
#define GRACE_NS (5 * FERRY_SECOND)
#define MAX_NAMED_RANKS 16

typedef struct host host;

// A rank's state at the host.
typedef struct slot {
    host *host;
    bool has_joined;
    bool is_present;  // In the open collective.
    ferry_call *call; // Retained while a member is present.
} slot;

struct host {
    ferry_group group;
    ferry_server *server;
    ferry_advertisement advertisement;
    int64_t run;
    ferry_wait_list *collecting;
    ferry_wait_list *watching;
    ferry_condition changed;
    slot *slots;
    size_t present_count;
    uint64_t open_number;
    ferry_error *own_error; // Where rank 0 learns of a failure, while it is present.
    ferry_error given_up;   // Why the latest collective that was given up failed.
    uint64_t given_up_number;
    ferry_error end; // Why no collective can follow.
    // Rank 0's thread alone uses these, for the collective that it answers.
    ferry_call **calls;
    const ferry_value **values;
};

static int64_t int_argument(const ferry_call *call, size_t index) {
    return ferry_int_get(ferry_value_item(ferry_call_args(call), index));
}

static ferry_collective collective_of(const ferry_call *call) {
    return (ferry_collective){(uint32_t)int_argument(call, 1), (uint32_t)int_argument(call, 2),
                              ferry_value_item(ferry_call_args(call), 3)};
}

static void refuse(ferry_call *call, const ferry_error *cause) {
    ferry_value *mark = ferry_bool_create(true);
    ferry_call_fail(call, cause, mark);
    ferry_value_release(mark);
}

static bool refuse_parked(void *cause, ferry_call *call) {
    refuse(call, cause);
    return true;
}

// Opens the next collective. The caller gets the calls of this one, or else they are released.
static void clear_slots(host *self, ferry_call **out_calls) {
    for (size_t rank = 0; rank < self->group.world_size; rank++) {
        if (out_calls) {
            out_calls[rank] = self->slots[rank].call;
        } else {
            ferry_call_release(self->slots[rank].call);
        }
        self->slots[rank].call = NULL;
        self->slots[rank].is_present = false;
    }
    self->present_count = 0;
    self->own_error = NULL;
    self->open_number++;
}

static void fail_open(host *self, const ferry_error *cause) {
    ferry_lock_pin();
    for (size_t rank = 1; rank < self->group.world_size; rank++) {
        if (self->slots[rank].call) {
            refuse(self->slots[rank].call, cause);
        }
    }
    if (self->own_error) {
        *self->own_error = *cause;
    }
    clear_slots(self, NULL);
    ferry_condition_broadcast(&self->changed);
    ferry_lock_unpin();
}

// Such as "rank 2" or "ranks 0, 2 and 5 more".
static void name_absent(const host *self, char *text, size_t capacity) {
    size_t absent = self->group.world_size - self->present_count;
    size_t size = (size_t)snprintf(text, capacity, absent == 1 ? "rank" : "ranks");
    size_t named = 0;
    for (size_t rank = 0; rank < self->group.world_size && named < MAX_NAMED_RANKS; rank++) {
        if (!self->slots[rank].is_present) {
            size += (size_t)snprintf(text + size, capacity - size, "%s %zu%s", named++ ? "," : "",
                                     rank, self->slots[rank].has_joined ? "" : " (never joined)");
        }
    }
    if (named < absent) {
        snprintf(text + size, capacity - size, " and %zu more", absent - named);
    }
}

static void give_up(host *self, size_t rank, bool is_interrupted) {
    if (self->present_count == self->group.world_size) {
        return; // Rank 0's thread is on its way to answer.
    }
    char absent[MAX_NAMED_RANKS * sizeof ", 65535 (never joined)" + 32];
    name_absent(self, absent, sizeof absent);
    ferry_fail(&self->given_up, is_interrupted ? FERRY_CANCELLED : FERRY_DEADLINE_EXCEEDED,
               "%s did not come to collective %" PRIu64 " before rank %zu %s", absent,
               self->open_number, rank, is_interrupted ? "was interrupted" : "ran out of time");
    self->given_up_number = self->open_number;
    fail_open(self, &self->given_up);
}

// Makes `rank` present in collective `number`, unless that has failed.
static ferry_status arrive(host *self, size_t rank, uint64_t number, ferry_error *error) {
    if (self->end.code != FERRY_OK) {
        return ferry_fail_with(error, &self->end);
    }
    if (number > self->open_number) {
        ferry_fail(&self->given_up, FERRY_DEADLINE_EXCEEDED,
                   "rank %zu gave up on collective %" PRIu64 " before it reached rank 0", rank,
                   self->open_number);
        self->given_up_number = self->open_number;
        fail_open(self, &self->given_up);
        self->open_number = number;
    }
    if (number < self->open_number) {
        return number == self->given_up_number
                   ? ferry_fail_with(error, &self->given_up)
                   : ferry_fail(error, FERRY_DEADLINE_EXCEEDED,
                                "rank %zu came to collective %" PRIu64
                                " after another rank had given up on it",
                                rank, number);
    }
    if (self->slots[rank].is_present) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "rank %zu is in this collective already",
                          rank);
    }
    self->slots[rank].is_present = true;
    if (++self->present_count == self->group.world_size) {
        ferry_condition_broadcast(&self->changed);
    }
    return FERRY_OK;
}

static void on_gone(void *state) {
    const slot *left = state;
    host *self = left->host;
    if (self->end.code == FERRY_OK) {
        ferry_fail(&self->end, FERRY_UNAVAILABLE, "rank %td has left the group: it closed or died",
                   left - self->slots);
        fail_open(self, &self->end);
    }
}

static ferry_status admit(host *self, ferry_call *call, ferry_error *error) {
    int64_t world_size = int_argument(call, 1);
    int64_t rank = int_argument(call, 2);
    if (int_argument(call, 0) != 0 && int_argument(call, 0) != self->run) {
        return ferry_fail(error, FERRY_NOT_FOUND, "another group has that address now");
    }
    if (self->end.code != FERRY_OK) {
        return ferry_fail_with(error, &self->end);
    }
    if (world_size != (int64_t)self->group.world_size || rank < 0 || rank >= world_size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "rank %" PRId64 " has a world_size of %" PRId64 ", but rank 0 has %zu",
                          rank, world_size, self->group.world_size);
    }
    slot *wanted = &self->slots[rank];
    if (ferry_peer_state(ferry_call_peer(call), self) == wanted) {
        return FERRY_OK; // It missed the first answer.
    }
    if (wanted->has_joined) {
        return ferry_fail(error, FERRY_ALREADY_EXISTS, "the group has a rank %" PRId64 " already",
                          rank);
    }
    ferry_status status = ferry_peer_set_state(ferry_call_peer(call), self, wanted, on_gone, error);
    wanted->has_joined = status == FERRY_OK;
    return status;
}

static void serve_join(void *context, ferry_call *call) {
    ferry_error cause;
    if (admit(context, call, &cause) == FERRY_OK) {
        ferry_call_reply(call, ferry_none_create());
    } else {
        refuse(call, &cause);
    }
}

// The caller's rank, or 0 after refusing a caller that has not joined, or another number of
// arguments.
static size_t identify(host *self, ferry_call *call, size_t argument_count) {
    const slot *found = ferry_peer_state(ferry_call_peer(call), self);
    ferry_error cause;
    if (!found) {
        ferry_fail(&cause, FERRY_UNAVAILABLE, "rank 0 does not know this connection");
    } else if (ferry_value_count(ferry_call_args(call)) != argument_count) {
        ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "the method takes %zu arguments",
                   argument_count);
    } else {
        return (size_t)(found - self->slots);
    }
    refuse(call, &cause);
    return 0;
}

static void serve_watch(void *context, ferry_call *call) {
    host *self = context;
    if (identify(self, call, 0) > 0) {
        ferry_wait_list_park(self->watching, call);
    }
}

static void serve_collect(void *context, ferry_call *call) {
    host *self = context;
    size_t rank = identify(self, call, 4);
    ferry_error cause;
    if (rank > 0 && arrive(self, rank, (uint64_t)int_argument(call, 0), &cause) != FERRY_OK) {
        refuse(call, &cause);
    } else if (rank > 0) {
        self->slots[rank].call = ferry_call_retain(call);
        ferry_wait_list_park(self->collecting, call);
    }
}

static void serve_give_up(void *context, ferry_call *call) {
    host *self = context;
    size_t rank = identify(self, call, 2);
    if (rank > 0 && (uint64_t)int_argument(call, 0) == self->open_number) {
        give_up(self, rank, int_argument(call, 1) != 0);
    }
    ferry_call_reply(call, ferry_none_create());
}

// Waits until every rank is present, and takes their calls.
FERRY_LETS_GO static ferry_status assemble(host *self, int64_t deadline_ns, ferry_error *error) {
    ferry_status status = arrive(self, 0, self->group.number, error);
    if (status != FERRY_OK) {
        return status;
    }
    self->own_error = error;
    if (self->present_count < self->group.world_size) {
        ferry_loop_arrive(false);
        while (self->open_number == self->group.number &&
               self->present_count < self->group.world_size) {
            if (status == FERRY_OK) {
                status = ferry_wait(&self->changed, ferry_loop_source(), deadline_ns);
            } else {
                give_up(self, 0, status != FERRY_DEADLINE_EXCEEDED);
            }
        }
        ferry_loop_leave(&self->changed);
    }
    if (self->open_number != self->group.number) {
        return error->code;
    }
    clear_slots(self, self->calls);
    return FERRY_OK;
}

static ferry_status combine(host *self, const ferry_collective *own, ferry_value **out_result,
                            ferry_error *error) {
    self->values[0] = own->value;
    for (size_t rank = 1; rank < self->group.world_size; rank++) {
        ferry_collective other = collective_of(self->calls[rank]);
        FERRY_TRY(ferry_collectives_agree(own, &other, rank, error));
        self->values[rank] = other.value;
    }
    ferry_value *result = NULL;
    ferry_status status =
        ferry_collective_combine(own, self->values, self->group.world_size, &result, error);
    if (status != FERRY_OK || own->kind == FERRY_ALL_REDUCE) {
        *out_result = result;
        return status;
    }
    *out_result = ferry_value_copy(result);
    ferry_value_release(result);
    return *out_result ? FERRY_OK : ferry_fail_memory(error, "a collective's result");
}

static ferry_status run(ferry_group *group, const ferry_collective *collective, int64_t deadline_ns,
                        ferry_value **out_result, ferry_error *error) {
    host *self = FERRY_OWNER(group, host, group);
    ferry_lock();
    ferry_status status = assemble(self, deadline_ns, error);
    ferry_unlock();
    if (status != FERRY_OK) {
        return group->is_closed ? ferry_fail_group_closed(error) : status;
    }
    status = combine(self, collective, out_result, error);
    ferry_lock(); // Once for all, so that the members are woken together.
    for (size_t rank = 1; rank < group->world_size; rank++) {
        if (status == FERRY_OK) {
            ferry_call_reply(self->calls[rank], *out_result);
        } else {
            refuse(self->calls[rank], error);
        }
        ferry_call_release(self->calls[rank]);
    }
    ferry_unlock();
    return status;
}

static void close_host(ferry_group *group) {
    host *self = FERRY_OWNER(group, host, group);
    if (!self->server) {
        return;
    }
    ferry_lock();
    bool is_inherited = group->generation != ferry_fork_generation();
    if (self->end.code == FERRY_OK) {
        ferry_fail(&self->end, FERRY_UNAVAILABLE, "rank 0 has closed the group");
    }
    self->own_error = is_inherited ? NULL : self->own_error;
    fail_open(self, &self->end);
    ferry_wait_list_visit(self->watching, refuse_parked, &self->end);
    ferry_unlock();
    if (!is_inherited) {
        ferry_advertisement_withdraw(&self->advertisement);
    }
    ferry_server_stop(self->server, GRACE_NS);
}

static void destroy(ferry_group *group) {
    host *self = FERRY_OWNER(group, host, group);
    ferry_server_destroy(self->server);
    ferry_wait_list_destroy(self->collecting);
    ferry_wait_list_destroy(self->watching);
    free(self->slots);
    free(self->calls);
    free(self->values);
    free(self);
}

static ferry_status allocate(host *self, ferry_error *error) {
    size_t world_size = self->group.world_size;
    self->slots = calloc(world_size, sizeof *self->slots);
    self->calls = calloc(world_size, sizeof(ferry_call *));
    self->values = calloc(world_size, sizeof(ferry_value *));
    if (!self->slots || !self->calls || !self->values) {
        return ferry_fail_memory(error, "a group's ranks");
    }
    for (size_t rank = 0; rank < world_size; rank++) {
        self->slots[rank] = (slot){.host = self, .has_joined = rank == 0};
    }
    self->open_number = 1;
    ferry_status status = ferry_wait_list_create(&self->collecting, error);
    return status == FERRY_OK ? ferry_wait_list_create(&self->watching, error) : status;
}

static ferry_status serve(host *self, const char *address, const ferry_group_options *options,
                          ferry_error *error) {
    static const struct {
        const char *name;
        ferry_inline_fn run;
    } methods[] = {{FERRY_GROUP_JOIN, serve_join},
                   {FERRY_GROUP_WATCH, serve_watch},
                   {FERRY_GROUP_COLLECT, serve_collect},
                   {FERRY_GROUP_GIVE_UP, serve_give_up}};
    ferry_server_options server_options = {
        .token = options->token, .insecure = options->insecure, .tls = options->tls};
    ferry_status status = ferry_server_create(address, &server_options, &self->server, error);
    for (size_t index = 0; status == FERRY_OK && index < FERRY_LENGTH(methods); index++) {
        status = ferry_server_bind_inline(self->server, methods[index].name, methods[index].run,
                                          self, NULL, error);
    }
    return status == FERRY_OK ? ferry_server_start(self->server, error) : status;
}

// Like a server's advertisement, with a second line that tells this run from any other.
static ferry_status post(host *self, const ferry_address *file, ferry_error *error) {
    char run_line[32];
    snprintf(run_line, sizeof run_line, "%" PRId64 "\n", self->run);
    self->advertisement.file = *file;
    ferry_address address;
    return ferry_address_parse(ferry_server_address(self->server), &address, error)
               ?: ferry_advertisement_post(&self->advertisement, address, run_line, error);
}

static ferry_status open_to_members(host *self, const ferry_address *address,
                                    const ferry_group_options *options, ferry_error *error) {
    if (address->scheme != FERRY_SCHEME_FILE) {
        char text[FERRY_MAX_ADDRESS_BYTES];
        ferry_address_print(address, text);
        return serve(self, options->listen ?: text, options, error);
    }
    ferry_status status = ferry_random_fill(&self->run, sizeof self->run, error);
    self->run = (self->run & INT64_MAX) | 1;
    if (status == FERRY_OK) {
        status = serve(self, options->listen ?: "127.0.0.1:0", options, error);
    }
    return status == FERRY_OK ? post(self, address, error) : status;
}

ferry_status ferry_host_create(const ferry_address *address, size_t world_size,
                               const ferry_group_options *options, ferry_group **out_group,
                               ferry_error *error) {
    static const ferry_group_ops ops = {run, close_host, destroy};
    host *self = calloc(1, sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a group");
    }
    ferry_status status = ferry_group_init(&self->group, &ops, 0, world_size, error);
    if (status == FERRY_OK) {
        status = allocate(self, error);
    }
    if (status == FERRY_OK && world_size > 1) {
        status = open_to_members(self, address, options, error);
    }
    if (status != FERRY_OK) {
        ferry_group_destroy(&self->group);
        return status;
    }
    *out_group = &self->group;
    return FERRY_OK;
}

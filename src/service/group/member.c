// A rank of the embedded group other than 0.
//
// A file may be an earlier run's, and its address may be anybody's by now. So until a collective
// has succeeded, a member watches the file and follows it when it changes.
#include "base/wait.h"
#include "rpc/client/client.h"
#include "service/group/embedded.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

// Between looks at the file and at whether the host is still there.
#define SLICE_NS (20 * FERRY_MILLISECOND)

// How long the host gets to answer once a member has given up.
#define ANSWER_GRACE_NS FERRY_SECOND

// How long a refusal may be put down to an earlier run, whose successor is still to come.
#define REFUSAL_GRACE_NS (60 * FERRY_SECOND)

typedef struct place {
    char address[FERRY_MAX_ADDRESS_BYTES];
    int64_t run;
} place;

typedef struct member {
    ferry_group group;
    ferry_address address;
    ferry_client_options *options;
    place place;
    ferry_client *client; // Replaced under the lock, since any thread may close it.
    ferry_future *joining;
    ferry_future *watch; // Once it has joined.
    ferry_error refusal; // Of the latest attempt to join at `place`.
    int64_t refused_since_ns;
    bool follows_file;
} member;

// Whether the file names another place than the one in use.
static bool read_new_place(const member *self, place *out_place) {
    if (!self->follows_file) {
        return false;
    }
    char content[2 * FERRY_MAX_ADDRESS_BYTES] = "";
    int fd = open(self->address.name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, content, sizeof content - 1);
    ferry_close(&fd);
    char *line_end = size > 0 ? strchr(content, '\n') : NULL;
    if (!line_end) {
        return false;
    }
    *line_end = '\0';
    out_place->run = strtoll(line_end + 1, NULL, 10);
    ferry_address address;
    if (out_place->run <= 0 || out_place->run == self->place.run ||
        ferry_address_parse(content, &address, NULL) != FERRY_OK) {
        return false;
    }
    ferry_address_print(&address, out_place->address);
    return true;
}

static void disconnect(member *self) {
    ferry_lock();
    ferry_client *client = self->client;
    self->client = NULL;
    ferry_unlock();
    if (client) {
        ferry_client_close(client);
    }
    ferry_client_destroy(client);
    ferry_future_release(self->joining);
    ferry_future_release(self->watch);
    self->joining = NULL;
    self->watch = NULL;
}

static ferry_status move_to(member *self, const place *next, ferry_error *error) {
    ferry_client *client = NULL;
    FERRY_TRY(ferry_client_create_internal(next->address, self->options, &client, error));
    disconnect(self);
    self->place = *next;
    self->refusal.code = FERRY_OK;
    self->refused_since_ns = 0;
    ferry_lock();
    self->client = client;
    ferry_unlock();
    return FERRY_OK;
}

// Takes over `args`.
static ferry_status submit(member *self, const char *method, ferry_value *args,
                           ferry_future **out_future, ferry_error *error) {
    ferry_request request = {.method = method, .args = args, .no_wait = true};
    ferry_status status = args ? ferry_client_submit(self->client, &request, out_future, error)
                               : ferry_fail_memory(error, "a collective");
    ferry_value_release(args);
    return status;
}

// Waits one slice. FERRY_OK unless the deadline has passed, or an interrupt or a close came.
static ferry_status wait_slice(member *self, ferry_future *future, int64_t deadline_ns) {
    int64_t until_ns = FERRY_MIN(deadline_ns, ferry_deadline_after(SLICE_NS));
    ferry_status status = FERRY_OK;
    if (future) {
        status = ferry_future_wait(future, until_ns, NULL);
    } else {
        ferry_lock();
        status = ferry_wait(&(ferry_condition){0}, NULL, until_ns);
        ferry_unlock();
    }
    if (self->group.is_closed) {
        return FERRY_FAILED_PRECONDITION;
    }
    return status == FERRY_DEADLINE_EXCEEDED && until_ns < deadline_ns ? FERRY_OK : status;
}

// Takes the answer to a join. A refusal fails it only if no later run can cure that.
static ferry_status settle_join(member *self, ferry_error *error) {
    ferry_error cause;
    ferry_status status = ferry_future_result(self->joining, NULL, NULL, &cause);
    ferry_future_release(self->joining);
    self->joining = NULL;
    if (status == FERRY_OK) {
        return submit(self, FERRY_GROUP_WATCH, ferry_tuple_create(0, NULL), &self->watch, error);
    }
    ferry_fail(&self->refusal, status, "rank %zu cannot join rank 0 at %s: %s", self->group.rank,
               self->place.address, cause.message);
    if (!self->follows_file && status != FERRY_UNAVAILABLE) {
        return ferry_fail_with(error, &self->refusal);
    }
    if (self->refused_since_ns == 0 && !self->group.is_closed) {
        self->refused_since_ns = ferry_now_ns();
        ferry_log(FERRY_LOG_WARNING, "%s; waiting in case that is an earlier run",
                  self->refusal.message);
    }
    return FERRY_OK;
}

static ferry_status fail_to_join(member *self, ferry_status status, ferry_error *error) {
    if (status != FERRY_DEADLINE_EXCEEDED) {
        return ferry_fail_wait(error, status, "rank 0");
    }
    if (self->refusal.code != FERRY_OK) {
        return ferry_fail_with(error, &self->refusal);
    }
    if (!self->client) {
        return ferry_fail(error, status, "rank 0 did not come: it has written no address to %s",
                          self->address.name);
    }
    return ferry_fail(error, status, "rank 0 did not come: no group answers at %s%s",
                      self->place.address,
                      self->follows_file ? ", the address in the file (for several machines, "
                                           "give it listen=)"
                                         : "");
}

// One step towards joining: follows the file, and asks unless the answer is known.
static ferry_status try_to_join(member *self, ferry_error *error) {
    place next;
    ferry_status status = read_new_place(self, &next) ? move_to(self, &next, error) : FERRY_OK;
    ferry_status known = self->refusal.code;
    bool may_pass = known == FERRY_RESOURCE_EXHAUSTED || known == FERRY_UNAVAILABLE;
    if (status != FERRY_OK || !self->client || self->joining || self->watch ||
        (self->follows_file && known != FERRY_OK && !may_pass)) {
        return status;
    }
    ferry_value *args = FERRY_TUPLE(ferry_int_create(self->place.run),
                                    ferry_int_create((int64_t)self->group.world_size),
                                    ferry_int_create((int64_t)self->group.rank));
    return submit(self, FERRY_GROUP_JOIN, args, &self->joining, error);
}

static ferry_status join(member *self, int64_t deadline_ns, ferry_error *error) {
    ferry_status status = try_to_join(self, error);
    while (status == FERRY_OK && !self->watch) {
        int64_t until_ns = self->refused_since_ns
                               ? FERRY_MIN(deadline_ns, self->refused_since_ns + REFUSAL_GRACE_NS)
                               : deadline_ns;
        status = wait_slice(self, self->joining, until_ns);
        if (self->joining && ferry_future_is_done(self->joining) && status == FERRY_OK) {
            status = settle_join(self, error);
        } else {
            status =
                status == FERRY_OK ? try_to_join(self, error) : fail_to_join(self, status, error);
        }
    }
    return status;
}

// How a call ended. Unless the host itself failed it, the other ranks may have a result.
static ferry_status take_outcome(member *self, ferry_future *future, ferry_value **out_result,
                                 ferry_error *error) {
    ferry_value *mark = NULL;
    ferry_error cause;
    ferry_status status = ferry_future_result(future, out_result, &mark, &cause);
    if (status == FERRY_OK) {
        self->follows_file = false;
        return status;
    }
    ferry_fail(error, status, "%s%s",
               !mark && status == FERRY_UNAVAILABLE ? "rank 0 is gone: " : "", cause.message);
    if (status == FERRY_UNAVAILABLE) {
        self->group.failure = *error;
    }
    error->may_have_run = !mark && future != self->watch;
    ferry_value_release(mark);
    return status;
}

// Has the host decide the collective, after a wait that ended with `status`.
static ferry_status give_up(member *self, ferry_future *future, ferry_status status,
                            ferry_value **out_result, ferry_error *error) {
    bool is_late = status == FERRY_DEADLINE_EXCEEDED;
    ferry_future *request = NULL;
    submit(self, FERRY_GROUP_GIVE_UP,
           FERRY_TUPLE(ferry_int_create((int64_t)self->group.number), ferry_int_create(!is_late)),
           &request, NULL);
    if (is_late &&
        ferry_future_wait(future, ferry_deadline_after(ANSWER_GRACE_NS), NULL) == FERRY_OK) {
        status = take_outcome(self, future, out_result, error);
    } else {
        ferry_fail_wait(error, status, is_late ? "rank 0, which does not answer" : "the group");
        error->may_have_run = true;
    }
    ferry_future_release(request);
    return status;
}

// Sets `*out_has_moved` in place of an outcome if the collective belongs elsewhere.
static ferry_status await(member *self, ferry_future *future, int64_t deadline_ns,
                          bool *out_has_moved, ferry_value **out_result, ferry_error *error) {
    // A new place counts only after one more slice, since the host may have answered and then moved
    // on.
    place next;
    for (bool has_new_place = false;; has_new_place = read_new_place(self, &next)) {
        ferry_status status = wait_slice(self, future, deadline_ns);
        bool has_lost_host = ferry_future_is_done(self->watch);
        if (ferry_future_is_done(future)) {
            return take_outcome(self, future, out_result, error);
        }
        if (has_new_place && status == FERRY_OK) {
            *out_has_moved = true;
            return FERRY_OK;
        }
        if (has_lost_host) {
            ferry_future_cancel(future);
            status = take_outcome(self, self->watch, out_result, error);
            error->may_have_run = true; // The call has gone out, and got no answer.
            return status;
        }
        if (status != FERRY_OK) {
            return give_up(self, future, status, out_result, error);
        }
    }
}

static ferry_status attempt(member *self, const ferry_collective *collective, int64_t deadline_ns,
                            bool *out_has_moved, ferry_value **out_result, ferry_error *error) {
    FERRY_TRY(join(self, deadline_ns, error));
    if (ferry_future_is_done(self->watch)) {
        return take_outcome(self, self->watch, out_result, error);
    }
    ferry_value *args = FERRY_TUPLE(
        ferry_int_create((int64_t)self->group.number), ferry_int_create(collective->kind),
        ferry_int_create(collective->detail), ferry_value_retain(collective->value));
    ferry_future *future = NULL;
    ferry_status status = submit(self, FERRY_GROUP_COLLECT, args, &future, error);
    if (status == FERRY_OK) {
        status = await(self, future, deadline_ns, out_has_moved, out_result, error);
    }
    ferry_future_release(future);
    return status;
}

static ferry_status run(ferry_group *group, const ferry_collective *collective, int64_t deadline_ns,
                        ferry_value **out_result, ferry_error *error) {
    member *self = FERRY_OWNER(group, member, group);
    ferry_status status = FERRY_OK;
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        status = attempt(self, collective, deadline_ns, &has_moved, out_result, error);
    }
    if (status != FERRY_OK && group->is_closed) {
        disconnect(self);
        bool may_have_run = error->may_have_run;
        status = ferry_fail_group_closed(error);
        error->may_have_run = may_have_run;
    }
    return status;
}

static void close_member(ferry_group *group) {
    member *self = FERRY_OWNER(group, member, group);
    ferry_lock_pin(); // Another thread may replace the client.
    if (self->client) {
        ferry_client_close(self->client);
    }
    ferry_lock_unpin();
}

static void destroy(ferry_group *group) {
    member *self = FERRY_OWNER(group, member, group);
    disconnect(self);
    free(self->options);
    free(self);
}

// Each place needs a client of its own, so the options have to last.
static ferry_status keep_options(member *self, const ferry_group_options *options,
                                 ferry_error *error) {
    ferry_client_options dialing = {.token = options->token ?: getenv("FERRY_TOKEN") ?: "",
        .no_shared_memory = options->no_shared_memory,
        .connect_timeout_ns = FERRY_FOREVER,
        .tls = options->tls};
    self->options = ferry_client_options_copy(&dialing);
    return self->options ? FERRY_OK : ferry_fail_memory(error, "a group's options");
}

ferry_status ferry_member_create(const ferry_address *address, size_t rank, size_t world_size,
                                 const ferry_group_options *options, ferry_group **out_group,
                                 ferry_error *error) {
    static const ferry_group_ops ops = {run, close_member, destroy};
    member *self = calloc(1, sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a group");
    }
    self->address = *address;
    self->follows_file = address->scheme == FERRY_SCHEME_FILE;
    ferry_status status = ferry_group_init(&self->group, &ops, rank, world_size, error);
    if (status == FERRY_OK) {
        status = keep_options(self, options, error);
    }
    if (status == FERRY_OK) {
        // For a file this client is never used, but a mistake in the options shows now.
        place first = {0};
        ferry_address_print(address, first.address);
        status = move_to(self, &first, error);
    }
    if (status != FERRY_OK) {
        ferry_group_destroy(&self->group);
        return status;
    }
    if (self->follows_file) {
        disconnect(self);
    }
    *out_group = &self->group;
    return FERRY_OK;
}

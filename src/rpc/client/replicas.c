#include "rpc/client/replicas.h"

#include "base/loop.h"
#include "net/advertise.h"

#include <stdio.h>

// For so long after the first dials, calls do not pile up on the replica that answered first.
#define START_NS (100 * FERRY_MILLISECOND)

#define FOLDER_PERIOD_NS (250 * FERRY_MILLISECOND)
#define URGENT_FOLDER_PERIOD_NS (20 * FERRY_MILLISECOND) // While no replica is connected.

static ferry_status add(ferry_client *client, const ferry_address *address, bool is_advertised,
                        ferry_error *error) {
    ferry_replicas *self = client->replicas;
    ferry_replica **members =
        (ferry_replica **)realloc((void *)self->members, (self->count + 1) * sizeof *members);
    self->members = members ?: self->members;
    ferry_replica *replica = members ? calloc(1, sizeof *replica) : NULL;
    if (!replica) {
        return ferry_fail_memory(error, "a replica");
    }
    replica->is_advertised = is_advertised;
    ferry_subchannel_init(&replica->subchannel, client, &client->party, address);
    replica->subchannel.is_replica = true;
    ferry_list_append(&client->subchannels, &replica->subchannel.in_client);
    self->members[self->count++] = replica;
    self->version++;
    return FERRY_OK;
}

static void destroy_replica(ferry_replica *replica) {
    ferry_subchannel_clear(&replica->subchannel);
    ferry_lock_pin();
    ferry_client_destroy(replica->direct);
    ferry_lock_unpin();
    free(replica);
}

// Its calls and sequences go on, over the connection that it leaves behind.
static void remove_at(ferry_client *client, size_t index) {
    ferry_replicas *self = client->replicas;
    ferry_replica *replica = self->members[index];
    memmove((void *)&self->members[index], (void *)&self->members[index + 1],
            (--self->count - index) * sizeof *self->members);
    self->version++;
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "it is no longer advertised");
    ferry_subchannel_retire(&replica->subchannel);
    ferry_subchannel_close(&replica->subchannel, &cause);
    destroy_replica(replica);
}

static bool has_member(const ferry_replicas *self, const ferry_address *address) {
    for (size_t index = 0; index < self->count; index++) {
        if (ferry_address_equal(&self->members[index]->subchannel.address, address)) {
            return true;
        }
    }
    return false;
}

ferry_status ferry_replicas_follow(ferry_client *client, const ferry_address_list *addresses,
                                   ferry_error *error) {
    ferry_replicas *self = client->replicas;
    for (size_t index = self->count; index-- > 0;) {
        const ferry_replica *replica = self->members[index];
        if (replica->is_advertised &&
            !ferry_address_list_has(addresses, &replica->subchannel.address)) {
            remove_at(client, index);
        }
    }
    for (size_t index = 0; index < addresses->count; index++) {
        if (!has_member(self, &addresses->items[index])) {
            FERRY_TRY(add(client, &addresses->items[index], true, error));
        }
    }
    return FERRY_OK;
}

// Names as many as fit, and counts the others.
static void describe(const ferry_address_list *addresses, char text[FERRY_MAX_ADDRESS_BYTES]) {
    enum {
        ROOM = FERRY_MAX_ADDRESS_BYTES / 2
    };
    ferry_address_print(&addresses->items[0], text);
    for (size_t index = 1; index < addresses->count; index++) {
        char next[FERRY_MAX_ADDRESS_BYTES];
        ferry_address_print(&addresses->items[index], next);
        size_t size = strlen(text);
        if (size + strlen(next) > ROOM) {
            snprintf(text + size, FERRY_MAX_ADDRESS_BYTES - size, " and %zu more",
                     addresses->count - index);
            return;
        }
        snprintf(text + size, FERRY_MAX_ADDRESS_BYTES - size, ", %.*s", ROOM, next);
    }
}

// So that clients which start together do not all begin with the same replica.
static size_t pick_first_turn(const ferry_replicas *self) {
    return ferry_hash_word((uintptr_t)self, (uint64_t)ferry_now_ns()) >> 32;
}

ferry_status ferry_replicas_create(ferry_client *client, const ferry_address_list *addresses,
                                   const ferry_client_options *options, ferry_error *error) {
    ferry_replicas *self = client->replicas = calloc(1, sizeof *self);
    if (!self || !(self->options = ferry_client_options_copy(options))) {
        return ferry_fail_memory(error, "a client");
    }
    describe(addresses, self->text);
    client->address_text = self->text;
    self->turn = pick_first_turn(self);
    if (options->no_reconnect) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "state that is kept for a connection, as a session's is, needs the "
                          "address of one server, not replicas (%s)",
                          self->text);
    }
    for (size_t index = 0; index < addresses->count; index++) {
        const ferry_address *address = &addresses->items[index];
        if (!ferry_address_is_folder(address)) {
            FERRY_TRY(add(client, address, false, error));
        } else if (self->folder.name[0] == '\0') {
            self->folder = *address;
        } else {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "a client watches one folder, but %s has several", self->text);
        }
    }
    return FERRY_OK;
}

void ferry_replicas_destroy(ferry_client *client) {
    ferry_replicas *self = client->replicas;
    if (self) {
        for (size_t index = 0; index < self->count; index++) {
            destroy_replica(self->members[index]);
        }
        free((void *)self->members);
        ferry_roster_clear(&self->roster);
        free(self->options);
        free(self);
    }
}

static bool has_first_dials(const ferry_replicas *self) {
    for (size_t index = 0; index < self->count; index++) {
        if (!self->members[index]->has_dialled) {
            return true;
        }
    }
    return false;
}

void ferry_replicas_tend(ferry_client *client, bool is_wanted) {
    ferry_replicas *self = client->replicas;
    if (!(self->has_calls || is_wanted) || client->is_closed) {
        return;
    }
    self->has_calls = false;
    self->was_used = true;
    size_t connected_count = 0;
    for (size_t index = 0; index < self->count; index++) {
        ferry_subchannel *subchannel = &self->members[index]->subchannel;
        if (subchannel->connection) {
            connected_count++;
        } else if (!ferry_subchannel_dial(subchannel, client->dials_once)) {
            client->subchannel.dial_error = subchannel->dial_error; // A later tick tries again.
        }
    }
    if (self->start_end_ns == 0 && self->count > 0) {
        self->start_end_ns = ferry_deadline_after(START_NS);
        self->is_starting = true;
    }
    if (connected_count == 0) {
        ferry_replicas_read_folder(client, URGENT_FOLDER_PERIOD_NS);
    }
}

void ferry_replicas_tick(ferry_client *client, bool is_wanted) {
    ferry_replicas *self = client->replicas;
    if (self->was_used) {
        self->was_used = false;
        ferry_replicas_read_folder(client, FOLDER_PERIOD_NS);
    }
    if (self->is_starting && ferry_now_ns() >= self->start_end_ns) {
        self->is_starting = false;
        ferry_condition_broadcast(&client->changed);
    }
    if (is_wanted || self->is_starting) {
        ferry_client_update(client);
    }
}

bool ferry_replicas_note(ferry_subchannel *subchannel, bool is_refused) {
    ferry_client *client = subchannel->client;
    ferry_replicas *self = client->replicas;
    ferry_replica *replica = FERRY_OWNER(subchannel, ferry_replica, subchannel);
    bool was_refused = replica->is_refused;
    replica->is_refused = is_refused;
    replica->has_dialled |= !subchannel->connection || subchannel->health != FERRY_HEALTH_UNKNOWN;
    self->is_starting = self->is_starting && has_first_dials(self);
    client->subchannel.transport = subchannel->transport ?: client->subchannel.transport;
    const ferry_error *cause = &subchannel->dial_error;
    if (cause->code != FERRY_OK) {
        ferry_fail(&client->subchannel.dial_error, cause->code, "%s: %s", subchannel->address_text,
                   cause->message);
    }
    bool has_hope = !is_refused;
    for (size_t index = 0; !has_hope && index < self->count; index++) {
        has_hope = !self->members[index]->is_refused;
    }
    if (is_refused && has_hope && !was_refused) {
        ferry_log(FERRY_LOG_WARNING, "cannot use the replica at %s: %s", subchannel->address_text,
                  cause->message);
    }
    return !has_hope;
}

void ferry_replicas_reset_in_child(ferry_client *client) {
    ferry_replicas *self = client->replicas;
    client->references -= self->is_reading; // The reader's, which the child lacks.
    self->is_reading = false;
    self->has_calls = false;
    self->start_end_ns = 0;
    self->is_starting = false;
    self->turn = pick_first_turn(self);
    for (size_t index = 0; index < self->count; index++) {
        self->members[index]->has_dialled = false;
    }
}

ferry_status ferry_replicas_await_list(ferry_client *client, int64_t deadline_ns,
                                       ferry_error *error) {
    if (client->is_closed) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the client is closed");
    }
    ferry_replicas *self = client->replicas;
    if (self->folder.name[0] == '\0') {
        return FERRY_OK;
    }
    FERRY_TRY(ferry_loop_start(error));
    ferry_replicas_read_folder(client, FOLDER_PERIOD_NS);
    int64_t connect_deadline_ns = ferry_deadline_after(client->connect_timeout_ns);
    while (self->count == 0) {
        FERRY_TRY(ferry_client_wait(client, deadline_ns, connect_deadline_ns, error));
    }
    return FERRY_OK;
}

ferry_status ferry_replicas_client(ferry_client *client, size_t index, ferry_client **out_client,
                                   ferry_error *error) {
    if (client->is_closed) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the client is closed");
    }
    ferry_replica *replica = client->replicas->members[index];
    if (!replica->direct) {
        FERRY_TRY(ferry_client_create_beside(client, &replica->subchannel.address,
                                             client->replicas->options, &replica->direct, error));
    }
    replica->direct->references++;
    *out_client = replica->direct;
    return FERRY_OK;
}

size_t ferry_replicas_stop_direct(ferry_client *client, int64_t deadline_ns) {
    size_t count = 0;
    for (size_t index = 0; index < client->replicas->count; index++) {
        ferry_client *direct = client->replicas->members[index]->direct;
        if (direct) {
            direct->references++;
            bool was_suspended = ferry_lock_suspend();
            count += ferry_client_stop(direct, FERRY_MAX(deadline_ns - ferry_now_ns(), 0));
            ferry_lock_resume(was_suspended);
            ferry_client_release(direct);
        }
    }
    return count;
}

static bool has_retired(const ferry_subchannel *subchannel) {
    FERRY_LIST_EACH (node, subchannel->in_client.list) {
        const ferry_subchannel *each = ferry_subchannel_at(node);
        if (each->is_retired && ferry_address_equal(&each->address, &subchannel->address)) {
            return true;
        }
    }
    return false;
}

static const char *name_state(const ferry_subchannel *subchannel) {
    if (subchannel->health == FERRY_HEALTH_STOPPING && has_retired(subchannel)) {
        return "stopping";
    }
    if (!subchannel->connection) {
        return subchannel->dial_error.code ? "unreachable" : "connecting";
    }
    switch (subchannel->health) {
    case FERRY_HEALTH_SERVING:
        return ferry_subchannel_is_probed(subchannel) ? "silent" : "serving";
    case FERRY_HEALTH_NOT_READY:
        return "not ready";
    case FERRY_HEALTH_STOPPING:
        return "stopping";
    default:
        return "connecting";
    }
}

static ferry_value *list_states(const ferry_client *client) {
    const ferry_replicas *self = client->replicas;
    size_t count = self ? self->count : 1;
    ferry_value **pairs = (ferry_value **)calloc(2 * count + 1, sizeof *pairs);
    for (size_t index = 0; pairs && index < count; index++) {
        const ferry_subchannel *each =
            self ? &self->members[index]->subchannel : &client->subchannel;
        pairs[2 * index] = ferry_string_create(each->address_text);
        pairs[2 * index + 1] = ferry_string_create(name_state(each));
    }
    ferry_value *states = pairs ? ferry_map_create(count, pairs) : NULL;
    free((void *)pairs);
    return states;
}

ferry_status ferry_client_replicas(ferry_client *client, ferry_value **out_states,
                                   ferry_error *error) {
    ferry_lock();
    ferry_status status = ferry_loop_start(error);
    if (status == FERRY_OK) {
        ferry_client_poll(client);
        if (client->replicas) {
            client->replicas->has_calls = true;
            ferry_client_update(client);
        }
        *out_states = list_states(client);
        status = *out_states ? FERRY_OK : ferry_fail_memory(error, "the replicas' states");
    }
    ferry_unlock();
    return status;
}

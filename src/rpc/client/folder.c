// Reading the folder in which a client's replicas advertise. It is read again and again, since a
// network file system tells nobody of a change. That may block, so it has threads of its own.
#include "base/workers.h"
#include "net/advertise.h"
#include "rpc/client/replicas.h"

static void read_folder(void *context) {
    ferry_client *client = context;
    ferry_replicas *self = client->replicas;
    ferry_address_list found = {0};
    ferry_error cause;
    ferry_status status = ferry_folder_read(&self->folder, &found, &cause);
    ferry_lock_pin();
    self->is_reading = false;
    uint64_t version = self->version;
    // A folder that cannot be read just now says nothing of who is in it.
    if (!client->is_closed && (status == FERRY_OK || status == FERRY_NOT_FOUND)) {
        status = ferry_replicas_follow(client, &found, &cause) ?: status;
    }
    if (status != FERRY_OK && self->count == 0) {
        if (client->subchannel.dial_error.code == FERRY_OK) {
            ferry_log(FERRY_LOG_WARNING, "waiting for a server at %s (%s)", self->text,
                      cause.message);
        }
        client->subchannel.dial_error = cause;
        client->subchannel.dial_error.code = FERRY_UNAVAILABLE;
    } else if (status != FERRY_OK && status != FERRY_NOT_FOUND) {
        ferry_warn_unless_repeated("cannot follow a folder of replicas", cause.message);
    }
    if (self->version != version) {
        self->has_calls = true;
        ferry_client_on_change(&client->subchannel, false);
    } else if (self->count == 0 && client->dials_once) {
        ferry_client_on_change(&client->subchannel, true);
    }
    ferry_client_release(client);
    ferry_lock_unpin();
    free(found.items);
}

void ferry_replicas_read_folder(ferry_client *client, int64_t age_ns) {
    static ferry_pool readers = {.thread_name = "ferry-folder", .max_threads = 64};
    ferry_replicas *self = client->replicas;
    if (self->folder.name[0] == '\0' || self->is_reading || client->is_closed) {
        return;
    }
    int64_t now_ns = ferry_now_ns();
    if (self->read_ns == 0 || now_ns - self->read_ns >= age_ns) {
        self->read_ns = now_ns;
        self->is_reading = ferry_pool_submit(&readers, read_folder, client, NULL) == FERRY_OK;
        client->references += self->is_reading;
    }
}

// A server's life: create, start, stop.
#include "rpc/server/server.h"

#include "base/loop.h"
#include "rpc/server/rebind.h"

#define MAX_UNTRUSTED 1024

void ferry_server_release(ferry_server *server) {
    if (--server->references == 0) {
        ferry_methods_clear(&server->methods);
        ferry_node_unlink(&server->announce_task.node);
        ferry_party_clear(&server->party);
        free(server);
    }
}

static ferry_status init(ferry_server *server, const char *address,
                         const ferry_server_options *options, ferry_error *error) {
    server->references = 1;
    server->max_untrusted = MAX_UNTRUSTED;
    server->trust_timeout_ns = FERRY_HANDSHAKE_TIMEOUT_NS;
    ferry_server_init_health(server);
    server->is_insecure = options->insecure;
    server->needs_certificates = options->tls && options->tls->ca_file;
    server->budget.max_bytes = options->max_buffered_bytes ?: FERRY_DEFAULT_MAX_BUFFERED_BYTES;
    ferry_status status = ferry_address_parse(address, &server->address, error);
    if (status == FERRY_OK && server->address.scheme == FERRY_SCHEME_FILE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a server cannot listen on a file; give it host:port or unix:/path, and "
                          "the file as %s",
                          ferry_option("advertise="));
    }
    if (status == FERRY_OK) {
        ferry_address_print(&server->address, server->given_address);
        status = ferry_party_init(&server->party, options->token, options->max_message_bytes,
                                  options->peer_timeout_ns, error);
    }
    if (status == FERRY_OK && options->tls) {
        status = ferry_tls_create(options->tls, true, &server->party.tls, error);
    }
    if (status == FERRY_OK) {
        status = ferry_random_fill(&server->party.terms.incarnation, sizeof(uint64_t), error);
    }
    if (status == FERRY_OK) {
        status = ferry_advertisement_init(&server->advertisement, options->advertise, error);
    }
    return status == FERRY_OK ? ferry_server_add_reports(server, error) : status;
}

ferry_status ferry_server_create_with(const ferry_frontend *primary, const char *address,
                                      const ferry_server_options *options,
                                      ferry_server **out_server, ferry_error *error) {
    ferry_server *server = calloc(1, sizeof *server);
    if (!server) {
        return ferry_fail_memory(error, "a server");
    }
    server->primary = primary;
    ferry_status status =
        init(server, address, options ? options : &(ferry_server_options){0}, error);
    if (status != FERRY_OK) {
        ferry_server_destroy(server);
        return status;
    }
    *out_server = server;
    return FERRY_OK;
}

static void close_connections(ferry_list *connections) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the server has stopped");
    while (connections->first) {
        ferry_server_connection *connection = ferry_server_connection_at(connections->first);
        connection->frontend->close(connection, &cause);
    }
}

// Also drops the clients whose handshakes have not ended.
static void stop_listening(ferry_server *server) {
    ferry_listener_destroy(server->listener);
    ferry_acceptor_destroy(server->acceptor);
    server->listener = NULL;
    server->acceptor = NULL;
}

static void close_down(ferry_server *server) {
    stop_listening(server);
    close_connections(&server->untrusted);
    close_connections(&server->connections);
    ferry_server_cancel_calls(server, NULL);
    FERRY_LIST_EACH (node, &server->methods.list) {
        ferry_watchdog_stop(&ferry_method_at(node)->watchdog);
        if (ferry_method_at(node)->thread_count > 0) {
            ferry_queue_close(ferry_method_at(node)->queue);
        }
    }
    ferry_node_unlink(&server->fork_hook.node);
    server->state = FERRY_SERVER_STOPPED;
    ferry_condition_broadcast(&server->changed);
}

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_server *server = FERRY_OWNER(hook, ferry_server, fork_hook);
    if (stage == FERRY_FORK_CHILD) {
        server->is_inherited = true;
        server->state = FERRY_SERVER_STOPPED;
        close_down(server);
    }
}

static void on_accepted(void *server, int fd) {
    ferry_acceptor_add(((ferry_server *)server)->acceptor, fd);
}

static bool is_exposed(const ferry_server *server, const ferry_endpoints *endpoints) {
    bool is_remote = false;
    for (size_t index = 0; index < endpoints->count; index++) {
        is_remote |= !ferry_endpoint_is_loopback(&endpoints->items[index]);
    }
    return is_remote && !server->party.token && !server->needs_certificates;
}

static ferry_status start(ferry_server *server, const ferry_endpoints *endpoints,
                          ferry_error *error) {
    if (server->state != FERRY_SERVER_NEW) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the server has %s already",
                          server->state == FERRY_SERVER_RUNNING ? "started" : "stopped");
    }
    server->is_exposed = is_exposed(server, endpoints);
    if (server->is_exposed && !server->is_insecure) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s is open to other machines, so it needs a token (%s), client "
                          "certificates (%s), or %s",
                          server->given_address, ferry_option("token= or FERRY_TOKEN"),
                          ferry_option("a Tls with ca="), ferry_option("insecure=True"));
    }
    ferry_status status = ferry_loop_start(error);
    if (status == FERRY_OK) {
        status = ferry_listener_create(endpoints, server->given_address, on_accepted, server,
                                       &server->listener, error);
    }
    if (status == FERRY_OK) {
        status = ferry_acceptor_create(&server->party, server->primary->open,
                                       server->secondary ? &server->secondary->protocol : NULL,
                                       server, &server->acceptor, error);
    }
    for (ferry_node *node = server->methods.list.first; node && status == FERRY_OK;
         node = node->next) {
        status = ferry_method_start_threads(ferry_method_at(node), error);
    }
    if (status != FERRY_OK) {
        stop_listening(server);
        return status;
    }
    server->address.port = ferry_listener_port(server->listener);
    if (ferry_endpoint_is_wildcard(&endpoints->items[0])) {
        ferry_address_make_dialable(&server->address, endpoints->items[0].any.sa_family);
    }
    ferry_address_print(&server->address, server->dialable_address);
    server->fork_hook.run = on_fork;
    ferry_fork_add_hook(&server->fork_hook);
    server->state = FERRY_SERVER_RUNNING;
    ferry_server_announce(server);
    return FERRY_OK;
}

// Lets go of the lock, since the file may be on a slow disk.
static ferry_status advertise(ferry_server *server, ferry_error *error) {
    ferry_advertisement advertisement = server->advertisement;
    ferry_address address = server->address;
    bool was_suspended = ferry_lock_suspend();
    ferry_error cause;
    ferry_status status = ferry_advertisement_post(&advertisement, address, "", &cause);
    ferry_lock_resume(was_suspended);
    server->advertisement = advertisement;
    return status == FERRY_OK
               ? status
               : ferry_fail(error, status, "for %s, %s", ferry_option("advertise="), cause.message);
}

static void withdraw_advertisement(ferry_server *server) {
    ferry_advertisement advertisement = server->advertisement;
    server->advertisement = (ferry_advertisement){0};
    if (advertisement.file.scheme == FERRY_SCHEME_FILE && !server->is_inherited) {
        bool was_suspended = ferry_lock_suspend();
        ferry_advertisement_withdraw(&advertisement);
        ferry_lock_resume(was_suspended);
    }
}

static void undo_start(ferry_server *server, const ferry_address *given) {
    stop_listening(server);
    close_connections(&server->untrusted);
    ferry_node_unlink(&server->fork_hook.node);
    server->address = *given;
    server->dialable_address[0] = '\0';
    server->state = FERRY_SERVER_NEW;
}

ferry_status ferry_server_start(ferry_server *server, ferry_error *error) {
    ferry_lock();
    ferry_address address = server->address;
    ferry_unlock();
    ferry_endpoints endpoints;
    ferry_status status = ferry_address_resolve(&address, true, &endpoints, error);
    ferry_lock();
    if (status == FERRY_OK) {
        status = start(server, &endpoints, error);
    }
    if (status == FERRY_OK) {
        status = advertise(server, error);
        if (server->state != FERRY_SERVER_RUNNING) {
            withdraw_advertisement(server);
        } else if (status != FERRY_OK) {
            undo_start(server, &address);
        }
    }
    ferry_unlock();
    return status;
}

// The advertisement goes once the clients know, so that no new ones come.
FERRY_LETS_GO static void stop_gracefully(ferry_server *server, int64_t deadline_ns) {
    // Calls that have reached this host count as accepted.
    ferry_loop_catch_up();
    server->state = FERRY_SERVER_STOPPING;
    stop_listening(server);
    ferry_server_announce(server);
    withdraw_advertisement(server);
    ferry_server_drain(server, deadline_ns);
}

void ferry_server_stop(ferry_server *server, int64_t grace_ns) {
    int64_t deadline_ns = ferry_deadline_after(grace_ns);
    ferry_lock();
    server->references++;
    if (server->state == FERRY_SERVER_RUNNING && !ferry_lock_is_pinned()) {
        stop_gracefully(server, deadline_ns);
    } else if (server->state == FERRY_SERVER_STOPPING) {
        ferry_server_cut_drain(server, deadline_ns);
    }
    close_down(server);
    withdraw_advertisement(server);
    ferry_server_release(server);
    ferry_unlock();
}

ferry_status ferry_server_wait(ferry_server *server, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    server->references++;
    ferry_status status = ferry_server_await_stop(server, deadline_ns);
    ferry_server_release(server);
    ferry_unlock();
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, "the server to stop");
}

void ferry_server_destroy(ferry_server *server) {
    if (!server) {
        return;
    }
    ferry_server_stop(server, 0);
    ferry_server_join_retirer(server);
    for (ferry_node *node = server->methods.list.first; node && !server->is_inherited;
         node = node->next) {
        ferry_method_join_threads(ferry_method_at(node));
    }
    ferry_lock();
    ferry_server_release(server);
    ferry_unlock();
}

const char *ferry_server_address(ferry_server *server) {
    ferry_lock();
    const char *text =
        server->dialable_address[0] ? server->dialable_address : server->given_address;
    ferry_unlock();
    return text;
}

uint16_t ferry_server_port(ferry_server *server) {
    ferry_lock();
    uint16_t port = server->address.port;
    ferry_unlock();
    return port;
}

bool ferry_server_is_exposed(ferry_server *server) {
    ferry_lock();
    bool is_open = server->state == FERRY_SERVER_RUNNING && server->is_exposed;
    ferry_unlock();
    return is_open;
}

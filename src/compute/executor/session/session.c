// A session's life: opening, loss and freeing.
#include "compute/executor/session/session.h"

#include "net/advertise.h"
#include "rpc/client/client.h"

#include <stdio.h>

// What may be sent before the executor has said how much room it has.
#define FIRST_ALLOWANCE_BYTES (256 * FERRY_KIB)

static ferry_status create(ferry_session **out_session, ferry_error *error) {
    *out_session = calloc(1, sizeof **out_session);
    if (!*out_session) {
        return ferry_fail_memory(error, "a session");
    }
    (*out_session)->references = 1;
    (*out_session)->send_timeout_ns = FERRY_FOREVER;
    atomic_init(&(*out_session)->allowance_bytes, FIRST_ALLOWANCE_BYTES);
    (*out_session)->generation = ferry_fork_generation();
    return ferry_random_fill(&(*out_session)->scope, sizeof(uint64_t), error);
}

static ferry_status hand_over(ferry_session *session, ferry_status status,
                              ferry_session **out_session) {
    if (status == FERRY_OK) {
        *out_session = session;
    } else {
        ferry_session_release(session);
    }
    return status;
}

ferry_status ferry_session_open(ferry_executor *executor, ferry_session **out_session,
                                ferry_error *error) {
    ferry_session *session;
    ferry_status status = create(&session, error);
    if (status == FERRY_OK) {
        session->executor = ferry_executor_retain(executor);
        ferry_lock();
        status = ferry_workspace_create(executor, NULL, session->scope, &session->workspace, error);
        ferry_unlock();
    }
    return hand_over(session, status, out_session);
}

static char *name_method(const char *prefix, const char *operation) {
    size_t size_bytes = strlen(prefix) + strlen(operation) + 2;
    char *name = malloc(size_bytes);
    if (name) {
        snprintf(name, size_bytes, "%s.%s", prefix, operation);
    }
    return name;
}

static ferry_status greet(ferry_session *session, const char *address, const char *name,
                          int64_t deadline_ns, ferry_error *error) {
    char *method = name_method(name, "open");
    ferry_value *args = FERRY_TUPLE(ferry_handle_create((ferry_handle){.scope = session->scope}));
    bool has_all = method && args;
    for (size_t index = 0; index < FERRY_OPERATION_COUNT; index++) {
        session->methods[index] = name_method(name, ferry_operations[index].name);
        has_all &= session->methods[index] != NULL;
    }
    ferry_request request = {.method = method, .args = args, .deadline_ns = deadline_ns};
    ferry_status status = has_all ? ferry_client_call(session->client, &request, NULL, NULL, error)
                                  : ferry_fail_memory(error, "a session");
    free(method);
    ferry_value_release(args);
    return status == FERRY_NOT_FOUND
               ? ferry_fail(error, status, "the server at %s has no executor mounted as \"%s\"",
                            address, name)
               : status;
}

// Another executor would not read an address file for us.
static ferry_status describe_source(ferry_session *session, const char *name, ferry_error *error) {
    ferry_address address = session->client->subchannel.address;
    FERRY_TRY(address.scheme == FERRY_SCHEME_FILE ? ferry_address_follow(&address, error)
                                                  : FERRY_OK);
    char text[FERRY_MAX_ADDRESS_BYTES];
    ferry_address_print(&address, text);
    char *method = name_method(name, "claim");
    session->source = FERRY_MAP(ferry_string_create("address"), ferry_string_create(text),
                                ferry_string_create("method"), ferry_string_create(method));
    free(method);
    return session->source ? FERRY_OK : ferry_fail_memory(error, "a session");
}

ferry_status ferry_session_connect(const char *address, const char *name,
                                   const ferry_client_options *options, int64_t deadline_ns,
                                   ferry_session **out_session, ferry_error *error) {
    ferry_client_options once = options ? *options : (ferry_client_options){0};
    once.no_reconnect = true;
    ferry_session *session;
    ferry_status status = create(&session, error);
    if (status == FERRY_OK) {
        status = ferry_client_create_internal(address, &once, &session->client, error);
    }
    if (status == FERRY_OK) {
        status = greet(session, address, name ?: "executor", deadline_ns, error);
    }
    if (status == FERRY_OK) {
        status = describe_source(session, name ?: "executor", error);
    }
    return hand_over(session, status, out_session);
}

ferry_status ferry_session_fail_closed(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the session is closed");
}

bool ferry_session_has_workspace(const ferry_session *session) {
    return session->workspace && !ferry_executor_is_inherited(session->executor);
}

void ferry_session_end_workspace(ferry_session *session) {
    if (ferry_session_has_workspace(session)) {
        ferry_error cause;
        ferry_session_fail_closed(&cause);
        ferry_workspace_end(session->workspace, &cause);
        ferry_executor_drain(session->executor);
    }
}

ferry_session *ferry_session_retain(ferry_session *session) {
    if (session) {
        ferry_lock();
        session->references++;
        ferry_unlock();
    }
    return session;
}

void ferry_session_release(ferry_session *session) {
    if (!session) {
        return;
    }
    ferry_lock();
    // Nobody is left to use its queues, and the imports that hold it may be waiting for them.
    if (session->export_count > 0 && session->references == session->export_count + 1 &&
        !session->has_ended_waits) {
        session->has_ended_waits = true;
        ferry_lock_pin(); // So that it does not wait.
        ferry_session_end_waits(session, FERRY_FOREVER, NULL);
        ferry_lock_unpin();
    }
    if (session->references == 1 && ferry_session_leave(session)) {
        ferry_unlock();
        return;
    }
    if (--session->references > 0) {
        ferry_unlock();
        return;
    }
    ferry_timer_stop(&session->dispose_timer);
    ferry_session_cancel_imports(session);
    ferry_session_end_workspace(session);
    if (ferry_session_has_workspace(session)) {
        ferry_workspace_release(session->workspace);
    }
    ferry_client_destroy(session->client); // Under the lock it does not wait.
    ferry_unlock();
    ferry_executor_release(session->executor);
    for (size_t index = 0; index < FERRY_OPERATION_COUNT; index++) {
        free(session->methods[index]);
    }
    ferry_value_release(session->source);
    free(session->disposed);
    free(session);
}

const char *ferry_session_transport(ferry_session *session) {
    return session->client ? ferry_client_transport(session->client) : "local";
}

ferry_status ferry_session_check_loss(const ferry_session *session, ferry_error *error) {
    if (session->generation != ferry_fork_generation()) {
        return ferry_fail(error, FERRY_UNAVAILABLE,
                          "the session belongs to the process that forked this one");
    }
    if (session->client && session->client->loss.code) {
        return ferry_fail(error, FERRY_UNAVAILABLE,
                          "the executor at %s has stopped or restarted, or its connection broke, "
                          "so this session's refs and variables are gone%s (%s)",
                          session->client->address_text,
                          ferry_ledger_owes_updates(session)
                              ? ", and its latest updates may not have been applied"
                              : "",
                          session->client->loss.message);
    }
    return session->workspace && session->workspace->end
               ? ferry_fail_with(error, &session->workspace->end->error)
               : FERRY_OK;
}

bool ferry_session_is_lost(ferry_session *session) {
    ferry_lock();
    if (session->client) {
        ferry_subchannel_poll(&session->client->subchannel);
    }
    bool is_lost = !session->is_closed && ferry_session_check_loss(session, NULL) != FERRY_OK;
    ferry_unlock();
    return is_lost;
}

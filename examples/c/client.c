// Several threads share one client, call "scale" and check what comes back.
//
//     ferry_example_client 127.0.0.1:PORT
#include <ferry/ferry.h>

#include <pthread.h>
#include <stdio.h>

enum {
    THREADS = 8,
    CALLS_PER_THREAD = 500,
    LENGTH = 4
};

typedef struct caller {
    pthread_t thread;
    ferry_client *client;
    int number;
    ferry_error error; // Its code stays FERRY_OK unless a call fails.
} caller;

static ferry_value *vector_create(const float *elements) {
    return ferry_tensor_create(FERRY_DTYPE_FLOAT32, 1, (int64_t[]){LENGTH}, elements);
}

static ferry_status call_and_check(ferry_client *client, float tag, ferry_error *error) {
    ferry_value *args = FERRY_TUPLE(vector_create((float[]){tag, 1, 2, 3}));
    if (!args) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for the arguments");
    }
    ferry_request request = {
        .method = "scale", .args = args, .deadline_ns = ferry_deadline_after(10 * FERRY_SECOND)};
    ferry_value *expected = vector_create((float[]){2 * tag, 2, 4, 6});
    ferry_value *result = NULL;
    ferry_status status = ferry_client_call(client, &request, &result, NULL, error);
    if (status == FERRY_OK && !(expected && ferry_value_equal(result, expected))) {
        status = ferry_fail(error, FERRY_DATA_LOSS, "call %.0f got a wrong result", tag);
    }
    ferry_value_release(result);
    ferry_value_release(expected);
    ferry_value_release(args);
    return status;
}

static void *run_caller(void *context) {
    caller *self = context;
    for (int i = 0; i < CALLS_PER_THREAD; i++) {
        float tag = (float)(self->number * CALLS_PER_THREAD + i);
        if (call_and_check(self->client, tag, &self->error) != FERRY_OK) {
            break;
        }
    }
    return NULL;
}

static ferry_status run_callers(ferry_client *client, ferry_error *error) {
    caller callers[THREADS];
    ferry_status status = FERRY_OK;
    int started = 0;
    for (; started < THREADS; started++) {
        callers[started] = (caller){.client = client, .number = started};
        if (pthread_create(&callers[started].thread, NULL, run_caller, &callers[started]) != 0) {
            status = ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "cannot start a thread");
            break;
        }
    }
    for (int i = 0; i < started; i++) {
        pthread_join(callers[i].thread, NULL);
        if (callers[i].error.code != FERRY_OK) {
            *error = callers[i].error;
            status = error->code;
        }
    }
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s ADDRESS (what the server printed)\n", argv[0]);
        return 2;
    }

    ferry_client *client = NULL;
    ferry_error error;
    if (ferry_client_create(argv[1], NULL, &client, &error) != FERRY_OK ||
        run_callers(client, &error) != FERRY_OK) {
        fprintf(stderr, "%s: %s\n", ferry_status_name(error.code), error.message);
        ferry_client_destroy(client);
        return 1;
    }
    printf("%d calls from %d threads over %s, all correct\n", THREADS * CALLS_PER_THREAD, THREADS,
           ferry_client_transport(client));
    ferry_client_destroy(client);
    return 0;
}

// A batched server. "scale" doubles a float32 tensor, for up to 16 callers at a time.
//
//     ferry_example_server 127.0.0.1:0
#include <ferry/ferry.h>

#include <pthread.h>
#include <signal.h>
#include <stdio.h>

// The callers' tensors come stacked on a new first axis, and each gets its row of the result.
static ferry_status scale(void *context, const ferry_value *args, const ferry_value *kwargs,
                          ferry_value **out_result, ferry_error *error) {
    const ferry_value *input = ferry_value_item(args, 0);
    if (ferry_value_count(args) != 1 || ferry_tensor_dtype(input) != FERRY_DTYPE_FLOAT32) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "scale takes one float32 tensor");
    }
    ferry_value *output = ferry_tensor_create(FERRY_DTYPE_FLOAT32, ferry_tensor_rank(input),
                                              ferry_tensor_shape(input), NULL);
    const float *from = ferry_tensor_data(input);
    float *to = ferry_tensor_data(output);
    // Without memory `output` is NULL and has no elements. The library tells the callers.
    size_t count = ferry_tensor_size_bytes(output) / sizeof *to;
    for (size_t i = 0; i < count; i++) {
        to[i] = 2 * from[i];
    }
    *out_result = output;
    return FERRY_OK;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s ADDRESS (such as 127.0.0.1:0 or unix:/tmp/scale)\n", argv[0]);
        return 2;
    }

    // Blocked from the start, so that an early signal waits for `sigwait`.
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stop_signals, NULL);

    ferry_method_options options = {.batch_size = 16, .doc = "Doubles a float32 tensor."};
    ferry_server *server = NULL;
    ferry_error error;
    if (ferry_server_create(argv[1], NULL, &server, &error) != FERRY_OK ||
        ferry_server_bind(server, "scale", scale, NULL, &options, &error) != FERRY_OK ||
        ferry_server_start(server, &error) != FERRY_OK) {
        fprintf(stderr, "%s: %s\n", ferry_status_name(error.code), error.message);
        ferry_server_destroy(server);
        return 1;
    }
    printf("%s\n", ferry_server_address(server));
    fflush(stdout);

    int received;
    sigwait(&stop_signals, &received);
    ferry_server_stop(server, 5 * FERRY_SECOND);
    ferry_server_destroy(server);
    return 0;
}

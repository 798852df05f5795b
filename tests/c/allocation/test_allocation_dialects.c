// Every allocation fails once, in turn, while a gRPC request is decoded and its echo encoded.
#include "dialects.h"
#include "sweep.h"

static const ferry_grpc_route *route;
static ferry_value *message;

static void exchange_once(void) {
    ferry_grpc_exchange exchange = {.methods = dialect_methods(),
                                    .max_message_bytes = MIB,
                                    .message = {message->data, message->size}};
    ferry_grpc_reply reply = {0};
    if (went_well(route->decode(&exchange, &reply, &last_error)) &&
        (!exchange.args ||
         went_well(route->encode(&exchange, exchange.args, &reply, &last_error))) &&
        went_well(reply.fields.has_failed ? ferry_fail_memory(&last_error, "a reply") : FERRY_OK)) {
        assert_true(ferry_grpc_reply_size(&reply) > 0);
    }
    ferry_grpc_reply_clear(&reply);
    dialect_clear(&exchange);
}

static void sweep_request(const char *path, ferry_value *request) {
    route = ferry_grpc_route_find(ferry_proto_span_of(path));
    message = request;
    sweep((scenario){start_and_connect, exchange_once, NULL});
    ferry_value_release(message);
}

static void test_dialects(void **state) {
    dialect_methods();
    sweep_request(TENSORFLOW "Call", tensorflow_sample());
    sweep_request(TENSORFLOW "List", LITERAL(""));
    sweep_request(TENSORFLOW "Call", tensorflow_words());
    sweep_request(INFERENCE "ModelInfer", inference_words());
    sweep_request(POSTMAN, postman_sample());
    sweep_request(INFERENCE "ModelStreamInfer", inference_sample());
    sweep_request(INFERENCE "ModelConfig", STRING(1, "nest"));
    sweep_request(INFERENCE "RepositoryIndex", LITERAL(""));
    sweep_request(REFLECTION, STRING(7, ""));
    sweep_request(REFLECTION, STRING(4, "postman.RPC"));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_dialects),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

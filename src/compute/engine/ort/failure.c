// ONNX Runtime's failures as ours.
#include "compute/engine/onnx/onnx.h"
#include "compute/engine/ort/runtime.h"

#include <ctype.h>
#include <stdio.h>

static const ferry_ort_api *const api = &ferry_ort.api;

// Drops the C++ paths and signatures that lead many messages, as in
// "Status Message: /src/a.h:47 ns::F(int) x == y was false. The reason."
static void drop_source_places(const char *message, char *text, size_t capacity) {
    const char *place = strstr(message, "/onnxruntime_src/");
    const char *reason = place ? strstr(place, " was false. ") : NULL;
    if (reason) {
        snprintf(text, capacity, "%.*s%s", (int)(place - message), message,
                 reason + strlen(" was false. "));
    } else {
        snprintf(text, capacity, "%s", message);
    }
    for (size_t size = strlen(text); size > 0 && isspace((unsigned char)text[size - 1]); size--) {
        text[size - 1] = 0;
    }
}

ferry_status ferry_ort_check_within(uint64_t max_bytes, OrtStatus *failure, ferry_error *error) {
    if (!failure) {
        return FERRY_OK;
    }
    const char *message = api->GetErrorMessage(failure);
    unsigned code = api->GetErrorCode(failure);
    ferry_status status = FERRY_INVALID_ARGUMENT;
    char text[2 * sizeof error->message];
    drop_source_places(message, text, sizeof text);
    if (strstr(message, FERRY_ONNX_GUARD_SHAPE) || strstr(message, "Integer division by zero") ||
        strstr(message, "Integer modulo by zero")) {
        ferry_fail(error, status, "integer division by zero, or of the lowest integer by -1");
    } else if (max_bytes == 0 && strstr(message, "bad_alloc")) {
        status = ferry_fail_memory(error, "a graph's inputs or outputs");
    } else if (strstr(message, "BFCArena") || strstr(message, "bad_alloc")) {
        status = ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                            "the graph needs more memory than is free within %s (%" PRIu64 "): %s",
                            ferry_option("max_bytes"), max_bytes, text);
    } else if (code == FERRY_ORT_NOT_IMPLEMENTED) {
        status = ferry_fail(error, FERRY_UNIMPLEMENTED,
                            "ONNX Runtime lacks this op for this dtype: %s", text);
    } else {
        status = code == FERRY_ORT_EP_FAIL ? FERRY_INTERNAL : status;
        ferry_fail(error, status, "ONNX Runtime: %s", text);
    }
    api->ReleaseStatus(failure);
    return status;
}

ferry_status ferry_ort_check(OrtStatus *failure, ferry_error *error) {
    return ferry_ort_check_within(0, failure, error);
}

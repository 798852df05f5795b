#include "producer.h"

#include <stdlib.h>
#include <string.h>

typedef struct producer {
    producer_counts *counts;
    int64_t next;
    bool is_running; // The cancel hook may run inside a send.
} producer;

ferry_value *producer_args(int64_t count, size_t size_bytes, bool fails) {
    return FERRY_TUPLE(ferry_int_create(count), ferry_int_create((int64_t)size_bytes),
                       ferry_bool_create(fails));
}

ferry_value *producer_item(int64_t index, size_t size_bytes) {
    if (size_bytes == 0) {
        return ferry_int_create(index);
    }
    ferry_value *item =
        ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &(int64_t){(int64_t)size_bytes}, NULL);
    if (item) {
        memset(ferry_tensor_data(item), (int)(index % 251), size_bytes);
    }
    return item;
}

static void leave(void *context, ferry_call *call) {
    producer *self = context;
    if (!self->is_running) {
        self->counts->open--;
        free(self);
        ferry_call_release(call);
    }
}

static void produce(void *context, ferry_call *call) {
    producer *self = context;
    const ferry_value *args = ferry_call_args(call);
    int64_t count = ferry_int_get(ferry_value_item(args, 0));
    size_t size_bytes = (size_t)ferry_int_get(ferry_value_item(args, 1)) % (4 << 20);
    self->is_running = true;
    while (self->next != count && ferry_call_room(call) > 0) {
        ferry_value *item = producer_item(self->next++, size_bytes);
        self->counts->sent += ferry_call_send(call, item, NULL) == FERRY_OK;
        ferry_value_release(item);
    }
    if (self->next == count && ferry_bool_get(ferry_value_item(args, 2))) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_ABORTED, "as asked");
        ferry_call_fail(call, &cause, ferry_value_item(args, 0));
    } else if (self->next == count) {
        ferry_call_end(call);
    }
    self->is_running = false;
    if (ferry_call_is_complete(call)) {
        leave(self, call);
    }
}

static void start(void *counts, ferry_call *call) {
    producer *self = calloc(1, sizeof *self);
    if (!self) {
        ferry_call_send(call, NULL, NULL);
        return;
    }
    self->counts = counts;
    self->counts->open++;
    ferry_call_on_cancel(ferry_call_retain(call), leave, self);
    ferry_call_on_room(call, produce, self);
    produce(self, call);
}

ferry_status producer_bind(ferry_server *server, const char *name, producer_counts *counts,
                           const ferry_method_options *options, ferry_error *error) {
    ferry_method_options streaming = options ? *options : (ferry_method_options){0};
    streaming.streams = true;
    return ferry_server_bind_inline(server, name, start, counts, &streaming, error);
}

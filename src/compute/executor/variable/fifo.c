// FIFO queues. An item goes straight to the oldest waiting dequeue, so none waits while one is in.
//
// A dequeued item stays with its job, and then with the job's cell, until the result has reached
// somebody: a get, another operation, or an effect of the computation. Otherwise it comes back.
#include "compute/executor/variable/resource.h"
#include "value/collate/collate.h"
#include "value/path.h"

typedef struct item {
    ferry_node node;
    ferry_value *value;
    size_t size_bytes;
    uint64_t number;
    ferry_resource *origin; // Retained while the item is out of it.
} item;

void ferry_fifo_init(ferry_job *job) {
    int64_t capacity = ferry_int_get(job->input);
    if (capacity < 1) {
        ferry_job_fail(job, FERRY_CAUSE(FERRY_INVALID_ARGUMENT,
                                        "a queue's capacity must be at least 1, not %s",
                                        ferry_phrase_of(job->input).text));
    }
    job->resource->fifo.capacity = (size_t)capacity;
    ferry_job_return(job, ferry_none_create());
}

static item *item_at(const ferry_node *node) {
    return FERRY_OWNER(node, item, node);
}

static void free_item(item *self) {
    ferry_value_release(self->value);
    free(self);
}

static void hand_over(item *self, ferry_job *dequeuer) {
    self->origin = ferry_resource_retain(dequeuer->resource);
    ferry_list_append(&dequeuer->taken, &self->node);
    ferry_job_return(dequeuer, ferry_value_retain(self->value));
}

static ferry_status add(ferry_resource *resource, const ferry_value *value, ferry_error *error) {
    ferry_fifo *fifo = &resource->fifo;
    item *added = malloc(sizeof *added);
    if (!added) {
        return ferry_fail_memory(error, "a queue's item");
    }
    *added = (item){.value = ferry_value_retain(value), .number = fifo->item_count++};
    ferry_status status = ferry_value_weigh(value, &added->size_bytes, error);
    if (status == FERRY_OK && !fifo->dequeuers.first) {
        status = ferry_executor_charge(resource->workspace->executor, added->size_bytes, error);
    }
    if (status != FERRY_OK) {
        free_item(added);
    } else if (fifo->dequeuers.first) {
        hand_over(added, ferry_job_at(fifo->dequeuers.first));
    } else {
        ferry_list_append(&fifo->items, &added->node);
    }
    return status;
}

static item *take(ferry_resource *resource) {
    item *first = item_at(ferry_list_pop(&resource->fifo.items));
    resource->workspace->executor->used_bytes -= first->size_bytes;
    return first;
}

static void put_back(ferry_resource *resource, item *self) {
    ferry_node *previous = NULL;
    for (ferry_node *node = resource->fifo.items.first;
         node && item_at(node)->number < self->number; node = node->next) {
        previous = node;
    }
    ferry_list_insert(&resource->fifo.items, previous, &self->node);
    resource->workspace->executor->used_bytes += self->size_bytes;
}

void ferry_items_give_back(ferry_list *taken) {
    while (taken->first) {
        item *self = item_at(ferry_list_pop(taken));
        ferry_resource *origin = self->origin;
        if (origin->fifo.dequeuers.first) {
            hand_over(self, ferry_job_at(origin->fifo.dequeuers.first));
        } else {
            put_back(origin, self);
        }
        ferry_resource_release(origin);
    }
}

void ferry_items_drop(ferry_list *taken) {
    while (taken->first) {
        item *self = item_at(ferry_list_pop(taken));
        ferry_resource_release(self->origin);
        free_item(self);
    }
}

size_t ferry_items_move(ferry_list *from, ferry_list *to) {
    size_t size_bytes = 0;
    while (from->first) {
        size_bytes += item_at(from->first)->size_bytes;
        ferry_list_append(to, ferry_list_pop(from));
    }
    return size_bytes;
}

bool ferry_fifo_holds(const ferry_job *job) {
    const ferry_resource *resource = job->resource;
    return resource && resource->kind == FERRY_RESOURCE_FIFO &&
           (job->node.list == &resource->fifo.dequeuers ||
            job->node.list == &resource->fifo.enqueuers);
}

static void raise_closed(ferry_job *job) {
    ferry_job_raise(job,
                    FERRY_CAUSE(FERRY_OUT_OF_RANGE, "the queue is closed%s",
                                job->workspace->is_closing ? ", as its session is closing" : ""));
}

// `job->input` is a list of items.
static void enqueue_rest(ferry_job *job) {
    if (ferry_resource_refuses(job)) {
        return;
    }
    ferry_fifo *fifo = &job->resource->fifo;
    for (; !fifo->is_closed && job->enqueued_count < job->input->size; job->enqueued_count++) {
        if (fifo->items.count >= fifo->capacity) {
            if (fifo->is_closing || job->workspace->is_closing) {
                raise_closed(job);
            } else {
                ferry_job_park(job, &fifo->enqueuers, enqueue_rest);
            }
            return;
        }
        // From here on the item counts as the queue's.
        size_t share_bytes = job->copied_bytes / (job->input->size - job->enqueued_count);
        job->copied_bytes -= share_bytes;
        job->executor->used_bytes -= share_bytes;
        ferry_error cause;
        if (add(job->resource, job->input->items[job->enqueued_count], &cause) != FERRY_OK) {
            ferry_job_raise(job, &cause);
            return;
        }
    }
    if (fifo->is_closed) {
        raise_closed(job);
    } else {
        ferry_job_return(job, ferry_none_create());
    }
}

void ferry_fifo_enqueue(ferry_job *job) {
    job->input = FERRY_LIST(job->input);
    job->enqueued_count = 0;
    if (job->input) {
        enqueue_rest(job);
    } else {
        ferry_job_return(job, NULL);
    }
}

typedef struct survey {
    const ferry_value *first_tensor;
    size_t node_count;
} survey;

static void look_over(const ferry_value *value, survey *found) {
    found->node_count++;
    if (value->kind == FERRY_KIND_TENSOR && !found->first_tensor) {
        found->first_tensor = value;
    }
    for (size_t index = 0; index < ferry_value_count(value); index++) {
        look_over(*ferry_item_place(value, index), found);
    }
}

static size_t count_rows(const survey *found) {
    const ferry_value *tensor = found->first_tensor;
    return tensor && tensor->rank > 0 ? (size_t)tensor->shape[0] : 0;
}

static ferry_status check_rows(const ferry_value *value, size_t rows, const ferry_path *path,
                               ferry_error *error) {
    if (value->kind == FERRY_KIND_TENSOR && (value->rank == 0 || (size_t)value->shape[0] != rows)) {
        return ferry_fail_at(error, path, "is %s, but every tensor needs the same first axis",
                             ferry_phrase_of(value).text);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check_rows(*ferry_item_place(value, index), rows, &step, error);
    }
    return status;
}

static ferry_status split(ferry_job *job, ferry_error *error) {
    survey found = {0};
    look_over(job->input, &found);
    size_t rows = count_rows(&found);
    if (!found.first_tensor || rows > FERRY_MAX_LEAVES / found.node_count) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "enqueue_many takes a list, or tensors with up to %zu rows, not %s",
                          FERRY_MAX_LEAVES / found.node_count, ferry_phrase_of(job->input).text);
    }
    FERRY_TRY(check_rows(job->input, rows, &(ferry_path){.root = "items"}, error));
    ferry_value *items = ferry_container_create(FERRY_KIND_LIST, rows);
    for (size_t row = 0; items && row < rows; row++) {
        ferry_value *borrowed = ferry_value_slice(job->input, row, 1, FERRY_COLLATE_STACK);
        items->items[row] = ferry_value_own(borrowed);
        ferry_value_release(borrowed);
    }
    ferry_value_release(job->input);
    job->input = ferry_container_finish(items);
    return job->input ? FERRY_OK : ferry_fail_memory(error, "a queue's items");
}

void ferry_fifo_enqueue_many(ferry_job *job) {
    job->enqueued_count = 0;
    if (job->input->kind == FERRY_KIND_LIST) {
        enqueue_rest(job);
        return;
    }
    survey found = {0};
    look_over(job->input, &found);
    size_t size_bytes = ferry_value_weight(job->input);
    size_t rows = FERRY_MIN(count_rows(&found), FERRY_MAX_LEAVES / found.node_count);
    size_t node_count = rows * found.node_count;
    ferry_job_copy(job, size_bytes + node_count * sizeof(ferry_value), split, enqueue_rest);
}

void ferry_fifo_dequeue(ferry_job *job) {
    if (ferry_resource_refuses(job)) {
        return;
    }
    ferry_fifo *fifo = &job->resource->fifo;
    if (fifo->items.first) {
        hand_over(take(job->resource), job);
        ferry_jobs_resume(&fifo->enqueuers);
    } else if (fifo->is_closed || job->workspace->is_closing) {
        raise_closed(job);
    } else {
        ferry_job_park(job, &fifo->dequeuers, ferry_fifo_dequeue);
    }
}

void ferry_fifo_wake(ferry_resource *resource) {
    ferry_jobs_resume(&resource->fifo.enqueuers);
    ferry_jobs_resume(&resource->fifo.dequeuers);
}

void ferry_fifo_close(ferry_job *job) {
    job->resource->fifo.is_closed = true;
    ferry_fifo_wake(job->resource);
    ferry_job_return(job, ferry_none_create());
}

void ferry_fifo_clear(ferry_resource *resource) {
    while (resource->fifo.items.first) {
        free_item(take(resource));
    }
}

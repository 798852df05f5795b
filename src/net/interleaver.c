#include "net/interleaver.h"

typedef struct waiting_message {
    ferry_node node;
    ferry_outbox frames;
    uint64_t large_cost_bytes;
    bool has_chunks; // Otherwise it is a run of whole frames.
} waiting_message;

typedef struct keyed_queue {
    ferry_node node;
    ferry_slot slot;
    ferry_list messages;
    size_t size_bytes;
} keyed_queue;

static keyed_queue *find_queue(ferry_interleaver *self, uint64_t key) {
    ferry_slot *slot = ferry_table_find(&self->queues_by_key, key);
    return slot ? FERRY_OWNER(slot, keyed_queue, slot) : NULL;
}

size_t ferry_interleaver_waiting_bytes(ferry_interleaver *self, uint64_t key) {
    const keyed_queue *queue = find_queue(self, key);
    return queue ? queue->size_bytes : 0;
}

bool ferry_interleaver_add(ferry_interleaver *self, uint64_t key, ferry_outbox *frames,
                           uint64_t large_cost_bytes) {
    waiting_message *message = calloc(1, sizeof *message);
    keyed_queue *queue = message ? find_queue(self, key) ?: calloc(1, sizeof *queue) : NULL;
    if (!queue) {
        free(message);
        return false;
    }
    if (!queue->node.list) {
        ferry_list_append(&self->queues, &queue->node);
        ferry_table_insert(&self->queues_by_key, &queue->slot, key);
    }
    size_t size_bytes = ferry_outbox_take(&message->frames, frames, SIZE_MAX);
    queue->size_bytes += size_bytes;
    self->size_bytes += size_bytes;
    message->has_chunks = size_bytes > 0;
    message->large_cost_bytes = large_cost_bytes;
    self->large_cost_bytes += large_cost_bytes;
    ferry_list_append(&queue->messages, &message->node);
    return true;
}

uint8_t *ferry_interleaver_append(ferry_interleaver *self, uint64_t key, ferry_outbox *outbox,
                                  size_t size_bytes) {
    keyed_queue *queue = find_queue(self, key);
    if (!queue) {
        return ferry_outbox_append(outbox, size_bytes, false);
    }
    if (FERRY_OWNER(queue->messages.last, waiting_message, node)->has_chunks &&
        !ferry_interleaver_add(self, key, &(ferry_outbox){0}, 0)) {
        return NULL;
    }
    waiting_message *last = FERRY_OWNER(queue->messages.last, waiting_message, node);
    uint8_t *bytes = ferry_outbox_append(&last->frames, size_bytes, false);
    queue->size_bytes += bytes ? size_bytes : 0;
    self->size_bytes += bytes ? size_bytes : 0;
    return bytes;
}

// Moves a chunk of the first queue's first message, and gives the next queue its turn.
static void take_turn(ferry_interleaver *self, ferry_outbox *outbox) {
    keyed_queue *queue = FERRY_OWNER(ferry_list_pop(&self->queues), keyed_queue, node);
    waiting_message *message = FERRY_OWNER(queue->messages.first, waiting_message, node);
    size_t moved_bytes = ferry_outbox_take(outbox, &message->frames, FERRY_MAX_CHUNK_BYTES);
    queue->size_bytes -= moved_bytes;
    self->size_bytes -= moved_bytes;
    self->moved_end_bytes = outbox->written_bytes + outbox->size_bytes;
    if (message->frames.pieces.first) {
        // It stays among the queues that may have begun a message.
        ferry_node *previous = self->queues.first;
        for (size_t place = 2; place < FERRY_MAX_OPEN_MESSAGES && previous && previous->next;
             place++) {
            previous = previous->next;
        }
        ferry_list_insert(&self->queues, previous, &queue->node);
        return;
    }
    self->large_cost_bytes -= message->large_cost_bytes;
    ferry_node_unlink(&message->node);
    free(message);
    if (queue->messages.first) {
        ferry_list_append(&self->queues, &queue->node);
        return;
    }
    ferry_table_remove(&self->queues_by_key, &queue->slot);
    free(queue);
    if (!self->queues.first) {
        ferry_table_clear(&self->queues_by_key);
    }
}

// Only what was moved counts, so that a flood of small frames cannot stop the large ones.
void ferry_interleaver_fill(ferry_interleaver *self, ferry_outbox *outbox, size_t ahead_bytes) {
    while (self->queues.first &&
           (outbox->size_bytes == 0 || self->moved_end_bytes < outbox->written_bytes ||
            self->moved_end_bytes - outbox->written_bytes < ahead_bytes)) {
        take_turn(self, outbox);
    }
}

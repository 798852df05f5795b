// What a queue and its batches share: a call's place in them.
#ifndef FERRY_BATCH_ENTRY_H
#define FERRY_BATCH_ENTRY_H

#include "call/call.h"
#include "value/collate.h"

typedef struct ferry_entry_group ferry_entry_group;

// Lives while it waits, and while any batch has rows of it.
typedef struct ferry_entry {
    ferry_node in_group; // Or in its queue's list of those that are held back,
    ferry_task resume;   // and then also in its peer's.
    ferry_queue *queue;
    ferry_entry_group *group;
    ferry_call *call;
    ferry_collate collate;
    uint64_t hash;
    int64_t serial; // Its place in the order of arrival.
    size_t references;
    size_t rows;
    size_t rows_handed_out;
    size_t rows_answered;
    ferry_list answers; // Of a split call's parts, by first row.
} ferry_entry;

// Rows of one call in one batch.
typedef struct ferry_part {
    ferry_entry *entry;
    size_t first_row;
    size_t rows;
    bool counts_for_method; // One part for each method in the batch.
} ferry_part;

struct ferry_batch {
    ferry_queue *queue; // Until the batch is answered.
    ferry_collate collate;
    ferry_value *args;
    ferry_value *kwargs;
    int64_t started_ns;
    bool is_answered;
    ferry_node in_watched;
    void (*on_deserted)(void *context);
    void *deserted_context;
    unsigned generation;
    size_t rows;
    size_t part_count;
    ferry_part parts[];
};

// A part's result, kept until the others are there.
typedef struct ferry_answer {
    ferry_node node;
    size_t first_row;
    ferry_value *result;
} ferry_answer;

// Takes what is left of the call out of its queue. May be repeated.
void ferry_entry_withdraw(ferry_entry *entry);
void ferry_entry_release(ferry_entry *entry);

// Runs the hook of each batch whose last caller has just gone.
void ferry_batches_check_callers(void);

// Tells a queue that one of its batches has been answered.
void ferry_queue_end_batch(ferry_queue *queue);

// Starts the calls of a batch whose parts are set, and joins their arguments, for which it may let
// go of the lock. If memory runs out it fails the calls, destroys the batch and returns false.
bool ferry_batch_start(ferry_batch *batch, int64_t now_ns);

#endif

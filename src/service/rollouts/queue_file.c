// Rollout queues in files. docs/files.md has the format.
#include "service/rollouts/queue.h"

#include "value/codec.h"
#include "value/file/stream.h"

// The places in the tuple that a file begins with.
enum {
    HEAD_CAPACITY,
    HEAD_MAX_BYTES,
    HEAD_ADDED,
    HEAD_STALE,
    HEAD_COUNT,
    HEAD_IS_CLOSED,
    HEAD_LENGTH
};

// Leaves room for serials to grow.
#define MAX_ADDED (INT64_C(1) << 62)

static ferry_status plan_snapshot(ferry_service *service, ferry_service_job *job,
                                  ferry_error *error) {
    job->cost_bytes = SIZE_MAX;
    return FERRY_OK;
}

// Fills the line that is the job's context, which shares the encodings. The result is the head.
static ferry_status run_snapshot(ferry_service *service, ferry_service_job *job,
                                 ferry_error *error) {
    const ferry_rollout_queue *queue = (ferry_rollout_queue *)service;
    ferry_line *copy = job->context;
    FERRY_TRY(ferry_line_reserve(copy, queue->line.count + queue->most_held, error));
    ferry_value *delivered = ferry_service_list_delivered(service);
    if (!delivered) {
        return ferry_fail_memory(error, "a snapshot");
    }
    for (size_t index = 0; index < queue->line.count; index++) {
        ferry_rollout rollout = *ferry_line_at(&queue->line, index);
        ferry_value_retain(rollout.encoding);
        ferry_line_append(copy, rollout);
    }
    for (size_t left = delivered->size; left > 0; left--) {
        ferry_line_merge(copy, delivered->items[left - 1]);
    }
    ferry_value_release(delivered);
    job->result = FERRY_TUPLE(
        ferry_int_create((int64_t)queue->capacity), ferry_int_create((int64_t)queue->max_bytes),
        ferry_int_create(queue->added), ferry_int_create(queue->stale),
        ferry_int_create((int64_t)copy->count), ferry_bool_create(queue->is_closed));
    return FERRY_OK;
}

// The wire's encoding may change, so each rollout is decoded for the file's.
static void write_rollouts(ferry_file_writer *writer, ferry_line *line) {
    ferry_stream *stream = &writer->stream;
    for (; line->count > 0 && stream->status == FERRY_OK; ferry_line_remove_first(line, 1)) {
        const ferry_rollout *first = ferry_line_at(line, 0);
        ferry_value *rollout = NULL;
        stream->status = ferry_value_decode(first->encoding->data, first->encoding->size, NULL,
                                            &rollout, stream->error);
        ferry_file_write(writer, &first->label.version, sizeof first->label.version);
        ferry_file_write_value(writer, rollout, "a rollout");
        ferry_value_release(rollout);
    }
}

ferry_status ferry_rollout_queue_save(ferry_rollout_queue *queue, const char *path,
                                      int64_t deadline_ns, ferry_error *error) {
    static const ferry_service_operation take_snapshot = {.plan = plan_snapshot,
                                                          .run = run_snapshot};
    FERRY_TRY(ferry_service_check_local(&queue->service, "save", error));
    ferry_service_catch_up(&queue->service);
    ferry_line copy = {0};
    ferry_service_job job = {.context = &copy};
    ferry_status status =
        ferry_service_run(&queue->service, &take_snapshot, &job, deadline_ns, error);
    if (status == FERRY_OK) {
        ferry_file_writer writer;
        ferry_file_begin_writing(&writer, path, FERRY_FILE_ROLLOUTS, deadline_ns, error);
        ferry_file_write_value(&writer, job.result, "the queue");
        write_rollouts(&writer, &copy);
        status = ferry_file_end_writing(&writer);
    }
    ferry_value_release(job.result);
    ferry_line_clear(&copy);
    return status;
}

static bool is_possible(const ferry_value *head) {
    bool is = ferry_is_tuple_of(head, HEAD_LENGTH) &&
              head->items[HEAD_IS_CLOSED]->kind == FERRY_KIND_BOOL;
    for (size_t index = 0; is && index < HEAD_IS_CLOSED; index++) {
        is = head->items[index]->kind == FERRY_KIND_INT &&
             head->items[index]->integer >= (index < HEAD_ADDED);
    }
    return is && head->items[HEAD_ADDED]->integer <= MAX_ADDED &&
           head->items[HEAD_COUNT]->integer <=
               head->items[HEAD_ADDED]->integer - head->items[HEAD_STALE]->integer;
}

// Its encoding may have grown since it was put, so `max_bytes` does not apply.
static void read_rollout(ferry_file_reader *reader, ferry_line *line, int64_t serial) {
    ferry_stream *stream = &reader->stream;
    ferry_rollout rollout = {.label.serial = serial};
    ferry_value *value = ferry_file_read(reader, &rollout.label.version, sizeof(int64_t))
                             ? ferry_file_read_value(reader)
                             : NULL;
    if (value) {
        stream->status =
            ferry_line_reserve(line, line->count + 1, stream->error)
                ?: ferry_rollout_encode(value, SIZE_MAX, &rollout.encoding, stream->error);
    }
    if (rollout.encoding) {
        ferry_line_append(line, rollout);
    }
    ferry_value_release(value);
}

static ferry_rollout_queue *restore(ferry_file_reader *reader, const ferry_value *head) {
    if (!is_possible(head)) {
        ferry_file_refuse(reader, "it does not describe a possible rollout queue");
        return NULL;
    }
    ferry_stream *stream = &reader->stream;
    ferry_rollout_queue *queue = NULL;
    ferry_rollout_queue_options options = {.max_bytes =
                                               (size_t)head->items[HEAD_MAX_BYTES]->integer};
    stream->status = ferry_rollout_queue_create((size_t)head->items[HEAD_CAPACITY]->integer,
                                                &options, &queue, stream->error);
    if (stream->status != FERRY_OK) {
        return NULL;
    }
    queue->added = head->items[HEAD_ADDED]->integer;
    queue->stale = head->items[HEAD_STALE]->integer;
    if (ferry_bool_get(head->items[HEAD_IS_CLOSED])) {
        ferry_rollout_queue_mark_closed(queue);
    }
    for (int64_t left = head->items[HEAD_COUNT]->integer; left > 0 && stream->status == FERRY_OK;
         left--) {
        read_rollout(reader, &queue->line, queue->added - left);
    }
    return queue;
}

ferry_status ferry_rollout_queue_load(const char *path, int64_t deadline_ns,
                                      ferry_rollout_queue **out_queue, ferry_error *error) {
    ferry_file_reader reader;
    ferry_file_begin_reading(&reader, path, FERRY_FILE_ROLLOUTS, deadline_ns, error);
    ferry_value *head = ferry_file_read_value(&reader);
    ferry_rollout_queue *queue = head ? restore(&reader, head) : NULL;
    ferry_value_release(head);
    ferry_status status = ferry_file_end_reading(&reader);
    if (status != FERRY_OK) {
        ferry_rollout_queue_destroy(queue);
        return status;
    }
    *out_queue = queue;
    return FERRY_OK;
}

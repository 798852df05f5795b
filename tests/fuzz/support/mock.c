#include "mock.h"

#include "net/reader.h"

static struct mock {
    ferry_link link; // Its `ops` are NULL once it is gone.
    bool is_open;
    bool is_finished;
    bool has_stopped_reading;
    bool has_hung_up;
    stream sent;
    size_t read_bytes;
    size_t piece_bytes;
    size_t room_bytes;
    ferry_reader checker;
} mock;

static ptrdiff_t fail_broken(ferry_error *error) {
    ferry_fail(error, FERRY_UNAVAILABLE, "the peer has gone");
    return -1;
}

static ptrdiff_t read_mock(ferry_link *link, void *bytes, size_t capacity, ferry_error *error) {
    require(mock.is_open && capacity > 0);
    size_t size_bytes = FERRY_MIN(mock.sent.size_bytes - mock.read_bytes, mock.piece_bytes);
    size_bytes = FERRY_MIN(size_bytes, capacity);
    if (size_bytes == 0) {
        return mock.has_hung_up ? fail_broken(error) : 0;
    }
    memcpy(bytes, mock.sent.bytes + mock.read_bytes, size_bytes);
    mock.read_bytes += size_bytes;
    return (ptrdiff_t)size_bytes;
}

static bool check_message(void *context, const ferry_message *message) {
    require(!message->error);
    ferry_value_release(message->value);
    return true;
}

static ptrdiff_t write_mock(ferry_link *link, const struct iovec *parts, size_t count,
                            ferry_error *error) {
    require(mock.is_open && !mock.is_finished);
    if (mock.has_stopped_reading) {
        return fail_broken(error);
    }
    size_t room_before = mock.room_bytes;
    for (size_t index = 0; index < count; index++) {
        size_t size_bytes = FERRY_MIN(parts[index].iov_len, mock.room_bytes);
        require_ok(ferry_reader_feed(&mock.checker, parts[index].iov_base, size_bytes, NULL));
        mock.room_bytes -= size_bytes;
    }
    return (ptrdiff_t)(room_before - mock.room_bytes);
}

static bool watch_mock(ferry_link *link, ferry_interest interest, bool wants_room) {
    require(mock.is_open);
    return wants_room && mock.room_bytes > 0;
}

static void finish_mock(ferry_link *link) {
    mock.is_finished = true;
}

static void close_mock(ferry_link *link) {
    require(mock.is_open);
    mock.is_open = false;
}

static void destroy_mock(ferry_link *link) {
    require(!mock.is_open && !mock_is_gone());
    stream_clear(&mock.sent);
    ferry_reader_clear(&mock.checker);
    mock = (struct mock){0};
}

static const ferry_link_ops ops = {.read = read_mock,
                                   .write = write_mock,
                                   .watch = watch_mock,
                                   .finish = finish_mock,
                                   .close = close_mock,
                                   .destroy = destroy_mock};

ferry_link *mock_open(fuzz_input *input, ferry_terms *out_peer) {
    require(mock_is_gone());
    uint64_t choices = take_number(input, 1);
    *out_peer = (ferry_terms){.max_message_bytes = choices & 1 ? 100 : UINT64_MAX,
                              .peer_timeout_ns = take_duration_ns(input),
                              .sees_local_peer = choices & 2};
    mock = (struct mock){.link = {.ops = &ops, .transport = "mock", .is_local = choices & 4},
                         .is_open = true,
                         .piece_bytes = SIZE_MAX,
                         .room_bytes = SIZE_MAX,
                         .checker = {.on_message = check_message, .max_message_bytes = UINT64_MAX}};
    return &mock.link;
}

bool mock_is_gone(void) {
    return !mock.link.ops;
}

static void signal_until_read(void) {
    // Large messages in small pieces would take long and show nothing new.
    for (int pieces = 0; mock.is_open; pieces++) {
        mock.piece_bytes += pieces > 100 && mock.piece_bytes < MIB ? mock.piece_bytes : 0;
        ferry_lock_pin();
        mock.link.on_ready(mock.link.context);
        ferry_lock_unpin();
        if (mock.read_bytes == mock.sent.size_bytes) {
            break;
        }
    }
    stream_clear(&mock.sent);
    mock.read_bytes = 0;
}

static void take_repeated_frames(fuzz_input *input) {
    uint64_t count = take_number(input, 1);
    stream frames = {0};
    take_frames(input, &frames);
    for (; count > 0 && mock.sent.size_bytes < 3 * FUZZ_MAX_MESSAGE_BYTES; count--) {
        stream_add(&mock.sent, frames.bytes, frames.size_bytes);
    }
    stream_clear(&frames);
}

void mock_act(fuzz_input *input) {
    switch (take_number(input, 1) % MOCK_ACTION_COUNT) {
    case MOCK_SEND:
        take_frames(input, &mock.sent);
        break;
    case MOCK_SEND_OFTEN:
        take_repeated_frames(input);
        break;
    case MOCK_SET_PIECE:
        mock.piece_bytes = take_number(input, 2) ?: SIZE_MAX;
        break;
    case MOCK_SET_ROOM:
        mock.room_bytes = take_number(input, 3);
        break;
    case MOCK_STOP_READING:
        mock.has_stopped_reading = true;
        break;
    default:
        mock.has_hung_up = true;
    }
    signal_until_read();
}

// Two real TLS links, over pipes that the input narrows, stalls, cuts and corrupts. What arrives is
// always the start of what was sent, and on sound pipes all of it arrives.
#include "fuzz.h"
#include "rig.h"

#include "net/link/tls.h"

#define MAX_SENT_BYTES (1024 * KIB)

// Each is followed by a byte for the side, and three for a number.
enum {
    WRITE,
    READ,
    SET_ROOM,
    SET_PIECE,
    CORRUPT,
    CUT,
    ACTION_COUNT
};

typedef struct side {
    ferry_link pipe;
    ferry_link *link;
    struct side *peer;
    stream incoming;
    size_t read_bytes;
    size_t room_bytes;
    size_t piece_bytes;
    bool is_cut;

    bool may_write;
    size_t offered_bytes; // These three count plain text.
    size_t written_bytes;
    size_t received_bytes;
} side;

static uint8_t text[MAX_SENT_BYTES];
static ferry_tls *contexts[2];
static side sides[2]; // The client, then the server.
static bool is_sound;

static ptrdiff_t read_pipe(ferry_link *link, void *bytes, size_t capacity, ferry_error *error) {
    side *self = (side *)link;
    size_t size_bytes = FERRY_MIN(capacity, self->incoming.size_bytes - self->read_bytes);
    size_bytes = FERRY_MIN(size_bytes, self->piece_bytes);
    if (size_bytes > 0) {
        memcpy(bytes, self->incoming.bytes + self->read_bytes, size_bytes);
        self->read_bytes += size_bytes;
    } else if (self->is_cut) {
        ferry_fail(error, FERRY_UNAVAILABLE, "cut");
        return -1;
    }
    return (ptrdiff_t)size_bytes;
}

static ptrdiff_t write_pipe(ferry_link *link, const struct iovec *parts, size_t count,
                            ferry_error *error) {
    side *self = (side *)link;
    if (self->is_cut) {
        ferry_fail(error, FERRY_UNAVAILABLE, "cut");
        return -1;
    }
    size_t size_bytes = FERRY_MIN(parts[0].iov_len, self->room_bytes);
    stream_add(&self->peer->incoming, parts[0].iov_base, size_bytes);
    self->room_bytes -= size_bytes;
    return (ptrdiff_t)size_bytes;
}

static bool watch_pipe(ferry_link *link, ferry_interest interest, bool wants_room) {
    side *self = (side *)link;
    return self->is_cut || self->read_bytes < self->incoming.size_bytes;
}

static void leave_alone(ferry_link *link) {
}

static void open_sides(void) {
    static const ferry_link_ops ops = {.read = read_pipe,
                                       .write = write_pipe,
                                       .watch = watch_pipe,
                                       .interrupt = leave_alone,
                                       .finish = leave_alone,
                                       .close = leave_alone,
                                       .destroy = leave_alone};
    if (!contexts[0]) {
        random_fill(&(uint64_t){1}, text, sizeof text);
        require_ok(ferry_tls_create(&rig_client_tls, false, &contexts[0], NULL));
        require_ok(ferry_tls_create(&rig_server_tls, true, &contexts[1], NULL));
    }
    for (size_t index = 0; index < 2; index++) {
        sides[index] = (side){.pipe.ops = &ops,
                              .link = &sides[index].pipe,
                              .peer = &sides[!index],
                              .room_bytes = SIZE_MAX,
                              .piece_bytes = SIZE_MAX};
    }
    is_sound = true;
    require_ok(ferry_tls_link_connect(contexts[0], "localhost", &sides[0].link, NULL));
    // As the acceptor does, the server reads the start of the stream before it knows of TLS.
    require_ok(ferry_tls_link_shake(sides[0].link, &sides[0].may_write, NULL));
    sides[1].read_bytes = 64;
    require_ok(ferry_tls_link_accept(contexts[1], sides[1].incoming.bytes, sides[1].read_bytes,
                                     &sides[1].link, NULL));
}

static void check_failure(const ferry_error *error) {
    require(!is_sound && error->code != FERRY_OK);
    require_plain_text(error->message);
}

static void read_some(side *self, size_t capacity) {
    static uint8_t bytes[MAX_SENT_BYTES];
    ferry_error error = {0};
    if (self == &sides[0] && !self->may_write) {
        if (ferry_tls_link_shake(self->link, &self->may_write, &error) != FERRY_OK) {
            check_failure(&error);
        }
        return;
    }
    bool is_announced = self->link->ops->watch(self->link, FERRY_INTEREST_ALL, false);
    ptrdiff_t size = self->link->ops->read(self->link, bytes, capacity, &error);
    // Input that nothing announces would never be read.
    require(is_announced || size == 0);
    if (size < 0) {
        check_failure(&error);
    } else if (size > 0) {
        require((size_t)size <= self->peer->offered_bytes - self->received_bytes);
        require(memcmp(bytes, text + self->received_bytes, (size_t)size) == 0);
        self->received_bytes += (size_t)size;
        self->may_write = true;
    }
}

// Offers what is left from before, and `more_bytes`, in two parts.
static void write_some(side *self, size_t more_bytes) {
    if (!self->may_write) {
        return;
    }
    self->offered_bytes = FERRY_MIN(self->offered_bytes + more_bytes, MAX_SENT_BYTES);
    size_t left_bytes = self->offered_bytes - self->written_bytes;
    if (left_bytes == 0) {
        return;
    }
    size_t head_bytes = 1 + more_bytes % left_bytes % 40;
    uint8_t *start = text + self->written_bytes;
    struct iovec parts[] = {{start, head_bytes}, {start + head_bytes, left_bytes - head_bytes}};
    ferry_error error = {0};
    ptrdiff_t size = self->link->ops->write(self->link, parts, LENGTH(parts), &error);
    if (size < 0) {
        check_failure(&error);
    } else {
        require((size_t)size <= left_bytes);
        self->written_bytes += (size_t)size;
    }
}

static void act(fuzz_input *input) {
    uint64_t action = take_number(input, 1) % ACTION_COUNT;
    side *self = &sides[take_number(input, 1) % 2];
    size_t number = take_number(input, 3) % (MAX_SENT_BYTES / 2);
    size_t unread_bytes = self->incoming.size_bytes - self->read_bytes;
    if (action == WRITE) {
        write_some(self, number);
    } else if (action == READ) {
        read_some(self, number + 1);
    } else if (action == SET_ROOM) {
        self->room_bytes = number;
    } else if (action == SET_PIECE) {
        self->piece_bytes = number + 1;
    } else if (action == CUT) {
        self->is_cut = true;
        is_sound = false;
    } else if (unread_bytes > 0) {
        self->incoming.bytes[self->read_bytes + number / 8 % unread_bytes] ^= 1 << number % 8;
        is_sound = false;
    }
}

// Opens the pipes, and lets both sides finish what they began.
static void drain(void) {
    for (int turn = 0; turn < 2 * 12; turn++) {
        side *self = &sides[turn % 2];
        self->room_bytes = SIZE_MAX;
        self->piece_bytes = SIZE_MAX;
        write_some(self, 0);
        read_some(self, MAX_SENT_BYTES);
    }
    require(!is_sound || (sides[0].may_write && sides[0].received_bytes == sides[1].offered_bytes &&
                          sides[1].received_bytes == sides[0].offered_bytes));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    ferry_lock();
    open_sides();
    for (int steps = 0; steps < 64 && input.size_bytes > 0; steps++) {
        act(&input);
    }
    drain();
    for (size_t index = 0; index < 2; index++) {
        ferry_link_discard(sides[index].link);
        stream_clear(&sides[index].incoming);
    }
    ferry_unlock();
    return 0;
}

static void put_action(stream *seed, uint8_t action, uint8_t side_index, size_t number) {
    PUT(seed, action, side_index);
    put_number(seed, number, 3);
}

void fuzz_make_seeds(void) {
    static const size_t sizes[] = {64, 20 * KIB, 300 * KIB};
    for (size_t index = 0; index < LENGTH(sizes); index++) {
        stream seed = {0};
        put_action(&seed, READ, 1, 64);
        put_action(&seed, READ, 0, 64);
        for (uint8_t writer = 0; writer < 2; writer++) {
            put_action(&seed, SET_ROOM, writer, 200 * index + 100);
            put_action(&seed, WRITE, writer, 64);
            put_action(&seed, WRITE, writer, sizes[index]);
            put_action(&seed, READ, !writer, 32);
        }
        seed_save(&seed);
    }
}

// A real client and a real server on shared memory, which the input rewrites between their reads:
// the indices, the records, the blocks and their loans. Until it does, every echo must be right.
#include "caller.h"
#include "frames.h"
#include "world.h"

#include "net/link/region.h"

#include <unistd.h>

enum {
    CALLER,
    SERVICE,
    SETTLE,
    CLOCK,
    // The rest lie. A byte follows that names the direction.
    SET_FIELD,
    SET_RING_BYTES,
    SET_ARENA_BYTES,
    SEND_FRAMES,
    SEND_BLOCK,
    ACTOR_COUNT
};

#define LANE_FIELDS 7

// The client's, whose `out` is the direction to the server, and the server's. NULL once closed.
static ferry_link *links[2];
static ferry_link_ops watched_ops;
static void (*close_link)(ferry_link *link);

static void note_close(ferry_link *link) {
    links[link == links[1]] = NULL;
    close_link(link);
}

static void connect_both(ferry_hub *hub) {
    static const uint8_t secret[FERRY_SECRET_BYTES] = {1};
    int fds[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    ferry_lock();
    links[1] = ferry_shm_link_offer(fds[1], hub, secret);
    links[0] = ferry_shm_link_accept(fds[0], secret);
    ferry_unlock();
    require(links[0] && links[1]);
    watched_ops = *links[0]->ops;
    close_link = watched_ops.close;
    watched_ops.close = note_close;
    links[0]->ops = links[1]->ops = &watched_ops;
    ferry_terms terms = {.max_message_bytes = FUZZ_MAX_MESSAGE_BYTES, .sees_local_peer = true};
    service_accept(links[1], &terms);
    caller_connect(links[0], &terms);
}

// ASan sees nothing inside a mapping, so the books are checked instead.
static void check_loans(const ferry_region *region) {
    size_t lent_count = 0;
    for (size_t word = 0; word < LENGTH(region->out.slots_in_use); word++) {
        lent_count += (size_t)__builtin_popcountll(region->out.slots_in_use[word]);
    }
    require(lent_count == region->loan_count);
    size_t end = 0;
    for (size_t index = 0; index < region->loan_count; end = region->loans[index++].end) {
        require(region->loans[index].block.offset >= end);
    }
    require(end <= region->warm_end && region->warm_end <= FERRY_ARENA_BYTES);
}

static void set_field(fuzz_input *input, ferry_ring_header *header) {
    uint64_t field = take_number(input, 1) % LANE_FIELDS;
    uint64_t number = take_number(input, 8);
    atomic_ullong *counters[] = {&header->written_bytes, &header->origin_bytes, &header->read_bytes,
                                 &header->received_block_bytes, header->returned_blocks};
    if (field < LENGTH(counters)) {
        *counters[field] += number;
    } else {
        *(field == LENGTH(counters) ? &header->wake : &header->wants_room) = (unsigned)number;
    }
}

// A message in a block whose place, slot and size are the input's.
static void take_block(fuzz_input *input, const ferry_direction *direction, stream *out) {
    const char *name = method_names[take_number(input, 1) % METHOD_COUNT];
    ferry_frame frame = {.type = FERRY_FRAME_CALL + take_number(input, 1) % 2,
                         .flags = FERRY_FLAG_IN_BLOCK,
                         .node_bits = 6,
                         .name_bytes = (uint8_t)strlen(name),
                         .payload_bytes = (uint32_t)(strlen(name) + sizeof(ferry_block)),
                         .timeout_ns = FERRY_FOREVER};
    frame.id = take_number(input, 1);
    ferry_block block;
    take_bytes(input, &block, sizeof block);
    stream body = take_blob(input);
    frame.value_bytes = body.size_bytes + take_number(input, 8);
    if (block.offset <= FERRY_ARENA_BYTES - body.size_bytes) {
        memcpy(direction->arena + block.offset, body.bytes, body.size_bytes);
    }
    stream_clear(&body);
    stream_add_frame(out, frame);
    stream_add(out, name, frame.name_bytes);
    stream_add(out, &block, sizeof block);
}

static void lie(fuzz_input *input, uint64_t actor, ferry_link *writer) {
    const ferry_direction *direction = &writer->region->out;
    stream frames = {0};
    caller_expect_lies();
    if (actor == SET_FIELD) {
        set_field(input, direction->header);
    } else if (actor == SET_RING_BYTES) {
        // Counted back from the end of what was written, where the unread records are.
        uint64_t end = direction->header->written_bytes - direction->header->origin_bytes;
        size_t offset = (end - take_number(input, 2)) % FERRY_RING_BYTES;
        size_t size_bytes = take_number(input, 1) % 64;
        take_bytes(input, direction->ring + offset,
                   FERRY_MIN(size_bytes, FERRY_RING_BYTES - offset));
    } else if (actor == SET_ARENA_BYTES) {
        uint8_t *start = direction->arena + take_number(input, 2);
        take_bytes(input, start, take_number(input, 1) % 64);
    } else if (actor == SEND_FRAMES) {
        take_frames(input, &frames);
    } else {
        take_block(input, direction, &frames);
    }
    if (frames.size_bytes > 0) {
        ferry_lock();
        writer->ops->write(writer, &(struct iovec){frames.bytes, frames.size_bytes}, 1, NULL);
        ferry_unlock();
    }
    stream_clear(&frames);
}

static void act(fuzz_input *input) {
    uint64_t actor = take_number(input, 1) % ACTOR_COUNT;
    if (actor == CALLER) {
        caller_act(input);
    } else if (actor == SERVICE) {
        service_act(input);
    } else if (actor == SETTLE) {
        world_settle();
    } else if (actor == CLOCK) {
        world_pass(take_duration_ns(input));
    } else {
        ferry_link *writer = links[take_number(input, 1) % 2];
        if (writer) {
            lie(input, actor, writer);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    world_begin();
    ferry_lock();
    ferry_hub *hub = ferry_hub_create();
    ferry_unlock();
    require(hub);
    service_open();
    caller_open();
    for (int steps = 0; steps < MAX_STEPS && input.size_bytes > 0; steps++) {
        act(&input);
        if (caller_is_dialing() && !links[1]) {
            connect_both(hub);
        }
        for (size_t side = 0; side < LENGTH(links); side++) {
            if (links[side]) {
                check_loans(links[side]->region);
            }
        }
    }
    world_settle();
    caller_close();
    service_close();
    ferry_lock();
    ferry_hub_close(hub);
    ferry_unlock();
    require(!links[0] && !links[1]);
    world_end();
    return 0;
}

static void put_call(stream *seed, service_method method, uint8_t row_kib) {
    PUT(seed, CALLER);
    put_submit(seed, method, 0, 2, row_kib);
}

static void put_block(stream *seed, uint8_t direction, ferry_block block) {
    PUT(seed, SEND_BLOCK, direction, METHOD_PARK, direction, 1);
    stream_add(seed, &block, sizeof block);
    put_value(seed, FERRY_TUPLE(zeros_create(2, 4 * KIB)));
    put_number(seed, 0, 8);
}

void fuzz_make_seeds(void) {
    stream seed = {0};
    const uint8_t steps[] = {0, STEP_RESET_ROW, SUBMIT_DEADLINE, STEP_RESET, STEP_REOPEN};
    for (size_t index = 0; index < LENGTH(steps); index++) {
        PUT(&seed, CALLER, CALLER_STEP, steps[index], 4, SETTLE, SERVICE,
            index == 2 ? SERVICE_FAIL_BATCH : SERVICE_ANSWER_BATCHES);
    }
    seed_save(&seed);
    // Enough to fill the ring, and to wrap it.
    for (int count = 0; count < 6; count++) {
        put_call(&seed, METHOD_ECHO, 7);
    }
    PUT(&seed, SETTLE, CLOCK, 20, CLOCK, 20);
    put_call(&seed, METHOD_ECHO, 0);
    seed_save(&seed);
    for (uint8_t direction = 0; direction < 2; direction++) {
        for (uint8_t field = 0; field < LANE_FIELDS; field++) {
            put_call(&seed, METHOD_PARK, 10);
            put_call(&seed, METHOD_ECHO, 10);
            PUT(&seed, SET_FIELD, direction, field);
            put_number(&seed, 1, 8);
            put_call(&seed, METHOD_CONCAT, 10);
            PUT(&seed, SETTLE, SERVICE, SERVICE_ANSWER_BATCHES, CLOCK, 40, CLOCK, 40);
            seed_save(&seed);
        }
        put_call(&seed, METHOD_PARK, 10);
        put_block(&seed, direction,
                  (ferry_block){FERRY_ARENA_BYTES - 64 * KIB, FERRY_MAX_BLOCKS - 1});
        put_block(&seed, direction, (ferry_block){64 * KIB, 5});
        PUT(&seed, SET_RING_BYTES, direction, 8, 0, 1, 6, SETTLE, SET_ARENA_BYTES, direction, 0, 0,
            1, 9);
        PUT(&seed, SERVICE, SERVICE_ANSWER_PARKED, SEND_FRAMES, direction);
        put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_PING});
        seed_save(&seed);
    }
}

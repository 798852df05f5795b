#include "net/link/hub.h"

#include "base/fork.h"
#include "base/lock.h"
#include "net/link/memfd.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#define SWEEP_PERIOD_NS (100 * FERRY_MILLISECOND)

// Polling every member before each call would make a call's cost grow with the number of clients.
// So with many members, handlers that have calls waiting pause several times as long as a poll
// takes.
#define MANY_MEMBERS 16
#define REST_FOR_A_MEMBER_NS 500
#define MAX_REST_NS (500 * FERRY_MICROSECOND)

struct ferry_hub {
    size_t references; // The owner's, and one for each wake bit.
    unsigned generation;
    ferry_doorbell *doorbell;
    int doorbell_fd;
    int event_fd;
    ferry_watch watch;
    ferry_poller poller;
    ferry_timer sweep_timer;
    ferry_list members;
    ferry_node *next_member; // During `visit_members`.
    ferry_task wake_task;
    ferry_task free_task;
    size_t words_to_wake; // No bit is set from this word on.
    uint32_t bits_to_wake[FERRY_DOORBELL_WORDS];
    uint32_t taken_wake_bits[FERRY_DOORBELL_WORDS];
};

static void wake_now(ferry_task *task) {
    ferry_hub *hub = FERRY_OWNER(task, ferry_hub, wake_task);
    for (size_t word = 0; word < hub->words_to_wake; word++) {
        if (hub->bits_to_wake[word] && hub->generation == ferry_fork_generation()) {
            atomic_fetch_add(&hub->doorbell->words[word], 1);
            ferry_futex_wake_shared(&hub->doorbell->words[word], hub->bits_to_wake[word]);
        }
        hub->bits_to_wake[word] = 0;
    }
    hub->words_to_wake = 0;
}

void ferry_hub_wake(ferry_hub *hub, uint32_t wake_bit) {
    hub->bits_to_wake[wake_bit / 32] |= 1U << wake_bit % 32;
    hub->words_to_wake = FERRY_MAX(hub->words_to_wake, wake_bit / 32 + 1);
    ferry_lock_defer(&hub->wake_task);
}

static bool visit_members(ferry_hub *hub, bool is_sweep) {
    bool had_traffic = false;
    for (ferry_node *node = hub->members.first; node; node = hub->next_member) {
        hub->next_member = node->next;
        ferry_hub_member *member = FERRY_OWNER(node, ferry_hub_member, node);
        if (is_sweep) {
            member->sweep(member);
        } else {
            had_traffic |= member->poll(member);
        }
    }
    return had_traffic;
}

static bool poll_members(ferry_poller *poller) {
    ferry_hub *hub = FERRY_OWNER(poller, ferry_hub, poller);
    int64_t count = hub->members.count > MANY_MEMBERS ? (int64_t)hub->members.count : 0;
    poller->rest_ns = FERRY_MIN(count * REST_FOR_A_MEMBER_NS, MAX_REST_NS);
    return visit_members(hub, false);
}

static void set_asleep(ferry_poller *poller, bool is_asleep) {
    ferry_hub *hub = FERRY_OWNER(poller, ferry_hub, poller);
    if (hub->generation == ferry_fork_generation()) {
        atomic_store(&hub->doorbell->is_asleep, is_asleep);
    }
}

// The eventfd is watched edge-triggered and never read, since a client could make a read block.
static void on_wake(ferry_watch *watch, uint32_t events) {
    visit_members(FERRY_OWNER(watch, ferry_hub, watch), false);
}

static void sweep(ferry_timer *timer) {
    ferry_hub *hub = FERRY_OWNER(timer, ferry_hub, sweep_timer);
    visit_members(hub, true);
    if (hub->members.first) {
        ferry_timer_start(timer, ferry_deadline_after(SWEEP_PERIOD_NS), sweep);
    }
}

void ferry_hub_join(ferry_hub *hub, ferry_hub_member *member) {
    if (!member->node.list) {
        ferry_list_append(&hub->members, &member->node);
    }
    if (!ferry_timer_is_running(&hub->sweep_timer)) {
        ferry_timer_start(&hub->sweep_timer, ferry_deadline_after(SWEEP_PERIOD_NS), sweep);
    }
}

void ferry_hub_leave(ferry_hub *hub, ferry_hub_member *member) {
    if (hub->next_member == &member->node) {
        hub->next_member = member->node.next;
    }
    ferry_node_unlink(&member->node);
}

// Put off, because the last member may leave in the middle of a poll.
static void free_now(ferry_task *task) {
    ferry_hub *hub = FERRY_OWNER(task, ferry_hub, free_task);
    wake_now(&hub->wake_task);
    ferry_node_unlink(&hub->wake_task.node);
    ferry_node_unlink(&hub->poller.node);
    ferry_timer_stop(&hub->sweep_timer);
    ferry_watch_stop(&hub->watch);
    ferry_close(&hub->event_fd);
    if (hub->doorbell) {
        munmap(hub->doorbell, sizeof *hub->doorbell);
    }
    free(hub);
}

static void release(ferry_hub *hub) {
    if (--hub->references == 0) {
        ferry_lock_defer(&hub->free_task);
    }
}

ferry_hub *ferry_hub_create(void) {
    ferry_hub *hub = malloc(sizeof *hub);
    if (!hub) {
        return NULL;
    }
    *hub = (ferry_hub){.references = 1,
                       .generation = ferry_fork_generation(),
                       .event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                       .poller = {.poll = poll_members, .set_asleep = set_asleep},
                       .wake_task.run = wake_now,
                       .free_task.run = free_now};
    hub->doorbell =
        ferry_memfd_create("ferry-bell", sizeof *hub->doorbell, true, &hub->doorbell_fd);
    if (!hub->doorbell || hub->event_fd < 0 ||
        ferry_watch_start(&hub->watch, hub->event_fd, EPOLLIN | EPOLLET, on_wake, NULL) !=
            FERRY_OK) {
        ferry_hub_close(hub);
        return NULL;
    }
    ferry_poller_add(&hub->poller);
    return hub;
}

void ferry_hub_close(ferry_hub *hub) {
    if (hub) {
        ferry_close(&hub->doorbell_fd);
        release(hub);
    }
}

int ferry_hub_doorbell_fd(const ferry_hub *hub) {
    return hub->doorbell_fd;
}

int ferry_hub_event_fd(const ferry_hub *hub) {
    return hub->event_fd;
}

// The lowest free wake bit, so that clients share as few words as possible.
bool ferry_hub_take_wake_bit(ferry_hub *hub, uint32_t *out_wake_bit) {
    for (uint32_t word = 0; word < FERRY_DOORBELL_WORDS; word++) {
        if (hub->taken_wake_bits[word] != UINT32_MAX) {
            uint32_t bit = (uint32_t)__builtin_ctz(~hub->taken_wake_bits[word]);
            hub->taken_wake_bits[word] |= 1U << bit;
            hub->references++;
            *out_wake_bit = 32 * word + bit;
            return true;
        }
    }
    return false;
}

void ferry_hub_free_wake_bit(ferry_hub *hub, uint32_t wake_bit) {
    hub->taken_wake_bits[wake_bit / 32] &= ~(1U << wake_bit % 32);
    release(hub);
}

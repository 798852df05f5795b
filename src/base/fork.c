#include "base/fork.h"

static ferry_list hooks;
static unsigned generation;

FERRY_PINNED static void run_hooks(ferry_fork_stage stage) {
    ferry_list unvisited = {0};
    while (hooks.first) {
        ferry_list_append(&unvisited, ferry_list_pop(&hooks));
    }
    while (unvisited.first) {
        ferry_fork_hook *hook = FERRY_OWNER(ferry_list_pop(&unvisited), ferry_fork_hook, node);
        ferry_list_append(&hooks, &hook->node);
        hook->run(hook, stage);
    }
}

FERRY_ANALYZED(acquire_capability(ferry_the_pin)) static void before_fork(void) {
    ferry_lock_pin();
    run_hooks(FERRY_FORK_BEFORE);
}

FERRY_ANALYZED(release_capability(ferry_the_pin)) static void in_parent(void) {
    run_hooks(FERRY_FORK_PARENT);
    ferry_lock_unpin();
}

FERRY_ANALYZED(release_capability(ferry_the_pin)) static void in_child(void) {
    generation++;
    ferry_lock_reset_in_child();
    run_hooks(FERRY_FORK_CHILD_MEMORY);
    run_hooks(FERRY_FORK_CHILD);
    ferry_lock_unpin();
}

static atomic_bool is_installed;

static void install(void) {
    pthread_atfork(before_fork, in_parent, in_child);
    atomic_store_explicit(&is_installed, true, memory_order_release);
}

void ferry_fork_install(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!atomic_load_explicit(&is_installed, memory_order_acquire)) {
        pthread_once(&once, install);
    }
}

void ferry_fork_add_hook(ferry_fork_hook *hook) {
    ferry_lock();
    if (!hook->node.list) {
        ferry_list_append(&hooks, &hook->node);
    }
    ferry_unlock();
}

unsigned ferry_fork_generation(void) {
    return generation;
}

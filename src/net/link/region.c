// Mapping and closing a region, and the receiver's views, which keep it mapped until the last goes.
#include "net/link/region.h"

#include "base/lock.h"
#include "net/link/memfd.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct view {
    ferry_buffer buffer;
    ferry_node node;
    ferry_region *region;
    ferry_block block;
    size_t size_bytes; // In whole pages.
    void *fork_copy;   // During a fork. NULL if there was no memory for it.
    bool is_copy_shared;
    bool is_private; // An earlier fork made it private or unreadable, so it needs no more copies.
} view;

static view *view_at(const ferry_node *node) {
    return FERRY_OWNER(node, view, node);
}

static bool is_inherited(const ferry_region *region) {
    return region->generation != ferry_fork_generation();
}

static void *map_anonymous(size_t size_bytes, int sharing) {
    return mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE,
                -1, 0);
}

// A limit on data (ulimit -d) counts private memory alone, so it does not count the view either. A
// shared copy becomes the child's own once the parent has unmapped it.
static void copy_for_child(view *kept) {
    void *copy = map_anonymous(kept->size_bytes, MAP_PRIVATE);
    kept->is_copy_shared = copy == MAP_FAILED;
    if (kept->is_copy_shared) {
        copy = map_anonymous(kept->size_bytes, MAP_SHARED);
    }
    kept->fork_copy = copy == MAP_FAILED ? NULL : memcpy(copy, kept->buffer.data, kept->size_bytes);
}

// Without a copy the view is made unreadable, for it would show the parent's later messages.
static void adopt_copy(view *kept) {
    void *place = kept->buffer.data;
    size_t size_bytes = kept->size_bytes;
    bool is_moved = kept->fork_copy && mremap(kept->fork_copy, size_bytes, size_bytes,
                                              MREMAP_MAYMOVE | MREMAP_FIXED, place) == place;
    kept->is_private = !is_moved || !kept->is_copy_shared;
    if (!is_moved && mprotect(place, size_bytes, PROT_NONE) != 0) {
        fputs("tensorferry: a forked child can neither copy nor hide its parent's shared memory\n",
              stderr);
        _exit(EXIT_FAILURE);
    }
}

// A child would share its views with its parent, and lose them when the parent returns the blocks.
// So each is copied before the fork, and the child moves the copy into place.
static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_region *region = FERRY_OWNER(hook, ferry_region, fork_hook);
    size_t uncopied_bytes = 0;
    FERRY_LIST_EACH (node, &region->views) {
        view *kept = view_at(node);
        if (kept->is_private) {
            continue;
        }
        if (stage == FERRY_FORK_BEFORE) {
            copy_for_child(kept);
        } else if (stage == FERRY_FORK_CHILD_MEMORY) {
            adopt_copy(kept);
        } else if (stage == FERRY_FORK_PARENT && kept->fork_copy) {
            munmap(kept->fork_copy, kept->size_bytes);
        } else if (stage == FERRY_FORK_PARENT) {
            uncopied_bytes += kept->size_bytes;
        }
    }
    if (uncopied_bytes > 0) {
        ferry_log(FERRY_LOG_WARNING,
                  "no memory to copy %zu bytes of received tensors for a forked child, which dies "
                  "of SIGSEGV if it touches them; raise the limit, or drop them before the fork",
                  uncopied_bytes);
    }
}

static ferry_direction direction_at(uint8_t *base, size_t index) {
    return (ferry_direction){.header = (ferry_ring_header *)base + index,
                             .ring = base + FERRY_RINGS_OFFSET + index * FERRY_RING_BYTES,
                             .arena = base + FERRY_ARENAS_OFFSET + index * FERRY_ARENA_BYTES};
}

static ferry_region *adopt(uint8_t *base, bool is_client) {
    ferry_region *region = base ? malloc(sizeof *region) : NULL;
    if (!region) {
        if (base) {
            munmap(base, FERRY_REGION_BYTES);
        }
        return NULL;
    }
    *region = (ferry_region){.base = base,
                             .in = direction_at(base, is_client),
                             .out = direction_at(base, !is_client),
                             .generation = ferry_fork_generation(),
                             .fork_hook.run = on_fork};
    return region;
}

ferry_region *ferry_region_create(int *out_fd) {
    ferry_region *region =
        adopt(ferry_memfd_create("ferry", FERRY_REGION_BYTES, false, out_fd), false);
    if (!region) {
        ferry_close(out_fd);
    }
    return region;
}

ferry_region *ferry_region_map(int fd) {
    return adopt(ferry_memfd_map(fd, FERRY_REGION_BYTES, false), true);
}

void ferry_direction_free_pages(const ferry_direction *direction, size_t start, size_t end) {
    if (start < end) {
        madvise(direction->arena + start, end - start, MADV_REMOVE);
    }
}

static void free_if_unused(ferry_region *region) {
    if (region->is_closed && !region->views.first) {
        ferry_node_unlink(&region->fork_hook.node);
        munmap(region->base, FERRY_REGION_BYTES);
        free(region);
    }
}

void ferry_region_close(ferry_region *region) {
    if (!region) {
        return;
    }
    region->is_closed = true;
    ferry_region_close_loans(region);
    // One view on either side keeps the whole file, so empty all that is not viewed.
    if (!is_inherited(region)) {
        size_t start = 0;
        FERRY_LIST_EACH (node, &region->views) {
            ferry_direction_free_pages(&region->in, start, view_at(node)->block.offset);
            start = view_at(node)->block.offset + view_at(node)->size_bytes;
        }
        ferry_direction_free_pages(&region->in, start, FERRY_ARENA_BYTES);
    }
    free_if_unused(region);
}

static void return_block(const ferry_region *region, uint64_t slot) {
    atomic_fetch_or_explicit(&region->in.header->returned_blocks[slot / 64], ferry_slot_bit(slot),
                             memory_order_release);
}

static void destroy_view(ferry_buffer *buffer) {
    view *gone = FERRY_OWNER(buffer, view, buffer);
    ferry_region *region = gone->region;
    ferry_lock();
    if (is_inherited(region)) {
        madvise(buffer->data, gone->size_bytes, gone->is_private ? MADV_DONTNEED : MADV_REMOVE);
    } else if (region->is_closed) {
        ferry_direction_free_pages(&region->in, gone->block.offset,
                                   gone->block.offset + gone->size_bytes);
    } else {
        region->in.slots_in_use[gone->block.slot / 64] &= ~ferry_slot_bit(gone->block.slot);
        return_block(region, gone->block.slot);
    }
    ferry_node_unlink(&gone->node);
    free_if_unused(region);
    ferry_unlock();
    free(gone);
}

// Whether the block is possible and free. If so, `*out_previous` is the view before it, or NULL.
static bool find_place(const ferry_region *region, ferry_block block, size_t size_bytes,
                       ferry_node **out_previous) {
    // Subtract, because offset + size can wrap.
    if (block.slot >= FERRY_MAX_BLOCKS || block.offset % (size_t)getpagesize() != 0 ||
        size_bytes == 0 || block.offset > FERRY_ARENA_BYTES ||
        size_bytes > FERRY_ARENA_BYTES - block.offset ||
        region->in.slots_in_use[block.slot / 64] & ferry_slot_bit(block.slot)) {
        return false;
    }
    ferry_node *previous = region->views.last;
    while (previous && view_at(previous)->block.offset >= block.offset + size_bytes) {
        previous = previous->previous;
    }
    *out_previous = previous;
    return !previous ||
           view_at(previous)->block.offset + view_at(previous)->size_bytes <= block.offset;
}

ferry_status ferry_region_view(ferry_region *region, ferry_block block, size_t size_bytes,
                               ferry_buffer **out_buffer, ferry_error *error) {
    ferry_node *previous;
    if (!find_place(region, block, size_bytes, &previous)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "malformed frame: block %" PRIu64 " of %zu bytes at offset %" PRIu64
                          " is in use or outside the arena",
                          block.slot, size_bytes, block.offset);
    }
    region->in.block_bytes += size_bytes;
    atomic_store_explicit(&region->in.header->received_block_bytes, region->in.block_bytes,
                          memory_order_relaxed);
    view *made = malloc(sizeof *made);
    if (!made) {
        return_block(region, block.slot);
        return ferry_fail_memory(error, "a view of shared memory");
    }
    *made = (view){.buffer = {.references = 1,
                              .data = region->in.arena + block.offset,
                              .is_shared = true,
                              .destroy = destroy_view},
                   .region = region,
                   .block = block,
                   .size_bytes = ferry_round_up(size_bytes, (size_t)getpagesize())};
    region->in.slots_in_use[block.slot / 64] |= ferry_slot_bit(block.slot);
    ferry_list_insert(&region->views, previous, &made->node);
    ferry_fork_add_hook(&region->fork_hook);
    *out_buffer = &made->buffer;
    return FERRY_OK;
}

// An intrusive pairing heap: adding never allocates, so it never fails.
#ifndef FERRY_BASE_HEAP_H
#define FERRY_BASE_HEAP_H

#include "base/common.h"

typedef struct ferry_heap_node {
    struct ferry_heap_node *child;
    struct ferry_heap_node *sibling;
    struct ferry_heap_node **place; // The pointer to this node. NULL outside the heap.
    int64_t key;
} ferry_heap_node;

// `*root` is the node with the least key, or NULL.
void ferry_heap_add(ferry_heap_node **root, ferry_heap_node *node, int64_t key);
void ferry_heap_remove(ferry_heap_node **root, ferry_heap_node *node);

#endif

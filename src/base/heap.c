#include "base/heap.h"

static void put(ferry_heap_node **place, ferry_heap_node *node) {
    *place = node;
    if (node) {
        node->place = place;
    }
}

// Joins two trees. The result's sibling and place are left for the caller.
static ferry_heap_node *meld(ferry_heap_node *first, ferry_heap_node *second) {
    if (!first || !second) {
        return first ? first : second;
    }
    ferry_heap_node *parent = second->key < first->key ? second : first;
    ferry_heap_node *child = parent == first ? second : first;
    put(&child->sibling, parent->child);
    put(&parent->child, child);
    return parent;
}

// Melds siblings in pairs from the left, then the pairs from the right.
static ferry_heap_node *meld_siblings(ferry_heap_node *node) {
    ferry_heap_node *pairs = NULL;
    while (node) {
        ferry_heap_node *rest = node->sibling ? node->sibling->sibling : NULL;
        ferry_heap_node *pair = meld(node, node->sibling);
        pair->sibling = pairs;
        pairs = pair;
        node = rest;
    }
    ferry_heap_node *tree = NULL;
    while (pairs) {
        ferry_heap_node *rest = pairs->sibling;
        tree = meld(tree, pairs);
        pairs = rest;
    }
    return tree;
}

static void meld_into(ferry_heap_node **root, ferry_heap_node *tree) {
    put(root, meld(*root, tree));
    if (*root) {
        (*root)->sibling = NULL;
    }
}

void ferry_heap_add(ferry_heap_node **root, ferry_heap_node *node, int64_t key) {
    *node = (ferry_heap_node){.key = key};
    meld_into(root, node);
}

FERRY_HOT void ferry_heap_remove(ferry_heap_node **root, ferry_heap_node *node) {
    put(node->place, node->sibling);
    node->place = NULL;
    if (node->child) {
        meld_into(root, meld_siblings(node->child));
    }
}

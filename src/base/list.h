// An intrusive doubly linked list. Zeroed memory is an empty list and an unlinked node.
#ifndef FERRY_BASE_LIST_H
#define FERRY_BASE_LIST_H

#include "base/common.h"

typedef struct ferry_list ferry_list;

typedef struct ferry_node {
    struct ferry_node *next;
    struct ferry_node *previous;
    ferry_list *list; // NULL while unlinked.
} ferry_node;

struct ferry_list {
    ferry_node *first;
    ferry_node *last;
    size_t count;
};

// The body must not unlink `node`.
#define FERRY_LIST_EACH(node, list)                                                                \
    for (ferry_node * (node) = (list)->first; (node); (node) = (node)->next)

// Links `node` after `previous`, or first if that is NULL.
static inline void ferry_list_insert(ferry_list *list, ferry_node *previous, ferry_node *node) {
    ferry_node **forward = previous ? &previous->next : &list->first;
    *node = (ferry_node){.next = *forward, .previous = previous, .list = list};
    *(node->next ? &node->next->previous : &list->last) = node;
    *forward = node;
    list->count++;
}

static inline void ferry_list_append(ferry_list *list, ferry_node *node) {
    *node = (ferry_node){.previous = list->last, .list = list};
    *(list->last ? &list->last->next : &list->first) = node;
    list->last = node;
    list->count++;
}

static inline void ferry_list_prepend(ferry_list *list, ferry_node *node) {
    ferry_list_insert(list, NULL, node);
}

// Accepts an unlinked node.
static inline void ferry_node_unlink(ferry_node *node) {
    ferry_list *list = node->list;
    if (list) {
        *(node->previous ? &node->previous->next : &list->first) = node->next;
        *(node->next ? &node->next->previous : &list->last) = node->previous;
        list->count--;
        node->list = NULL;
    }
}

// Unlinks and returns the first node, or NULL.
static inline ferry_node *ferry_list_pop(ferry_list *list) {
    ferry_node *node = list->first;
    if (node) {
        list->first = node->next;
        *(node->next ? &node->next->previous : &list->last) = NULL;
        list->count--;
        node->list = NULL;
    }
    return node;
}

// Moves the first node of a list that has one to the end, and returns it. Doing so `count` times,
// while the list is not empty, visits every node even if each visit unlinks others.
static inline ferry_node *ferry_list_rotate(ferry_list *list) {
    ferry_list_append(list, ferry_list_pop(list));
    return list->last;
}

#endif

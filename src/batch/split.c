// Tells why calls wait in groups that cannot join, and which option would join them.
//
// The texts reach every caller of the method, so they name a place and never quote a value.
#include <stdio.h>

#include "batch/entry.h"
#include "value/pairing.h"

// Where every call is unlike the last, comparing each pair would slow them all.
#define LOOK_AGAIN_NS (FERRY_SECOND / 10)

#define WOULD_JOIN " would join them"

typedef struct comparison {
    ferry_collate collate;
    ferry_split *split;
    bool may_pad;
} comparison;

// Whether padding could make the shapes equal, given no more names for axes.
static bool can_pad(const ferry_value *first, const ferry_value *second, ferry_collate collate,
                    ferry_rule rule) {
    rule.fill = first; // Only its presence counts.
    uint32_t may_differ = ferry_rule_padded_axes(&rule, first->rank, collate);
    if (collate == FERRY_COLLATE_CONCAT) {
        may_differ |= UINT32_C(1) << ferry_rule_axis(&rule, first->rank);
    }
    for (size_t axis = 0; axis < first->rank; axis++) {
        if (first->shape[axis] != second->shape[axis] && !(may_differ >> axis & 1)) {
            return false;
        }
    }
    return true;
}

static bool can_be_rows(const ferry_value *first, const ferry_value *second,
                        const ferry_rule *rule) {
    if (first->kind == FERRY_KIND_TENSOR) {
        return second->kind == FERRY_KIND_TENSOR && ferry_rule_is_shared(rule);
    }
    bool is_text = first->kind == FERRY_KIND_STRING || first->kind == FERRY_KIND_BYTES;
    return (first->kind == second->kind && (is_text || first->kind == FERRY_KIND_BOOL)) ||
           (ferry_is_number(first) && ferry_is_number(second));
}

static void explain(ferry_split *split, const char *aspect, const char *before, const char *option,
                    const char *after) {
    snprintf(split->reason, sizeof split->reason,
             "calls that differ in the %s of %s cannot share a batch; %s%s%s", aspect, split->leaf,
             before, option ? ferry_option(option) : "", after);
}

static void record(const comparison *self, const ferry_value *first, const ferry_value *second,
                   const ferry_rule *rule, const ferry_path *path, bool is_top) {
    ferry_split *split = self->split;
    ferry_path_print(path, split->leaf, sizeof split->leaf);
    bool is_same_kind = first->kind == second->kind;
    bool are_tensors = is_same_kind && first->kind == FERRY_KIND_TENSOR;
    if (can_be_rows(first, second, rule)) {
        explain(split, "value", "axis 0 for it in ", "in_axes", WOULD_JOIN);
    } else if (self->collate == FERRY_COLLATE_LIST || is_top) {
        explain(split, "structure", "passing the same arguments", NULL, WOULD_JOIN);
    } else if (is_same_kind && first->kind == FERRY_KIND_LIST && first->size > 0 &&
               ferry_is_plain_number(first->items[0])) {
        explain(split, "length", "sending it as an array, with ", "pad", "," WOULD_JOIN);
    } else if (!are_tensors) {
        const char *aspect = is_same_kind && ferry_is_container(first) ? "structure" : "type";
        explain(split, aspect, "", "collate=\"list\"", WOULD_JOIN);
    } else if (first->dtype != second->dtype || first->rank != second->rank) {
        const char *aspect = first->dtype != second->dtype ? "dtype" : "rank";
        explain(split, aspect, "", "collate=\"list\"", WOULD_JOIN);
    } else if (!self->may_pad) {
        explain(split, "length", "the method's results would change with padding", NULL, "");
    } else if (can_pad(first, second, self->collate, *rule)) {
        explain(split, "length", "", "pad", WOULD_JOIN);
    } else {
        explain(split, "length", "", "pad",
                ", with a name for that axis in the signature," WOULD_JOIN);
    }
}

// An argument goes by its parameter's name, if it has one.
static ferry_path step_into(const comparison *self, const ferry_value *container, size_t index,
                            const ferry_path *path, bool is_top) {
    const ferry_value *name = !is_top ? NULL
                              : container->kind == FERRY_KIND_MAP
                                  ? ferry_map_key(container, index)
                                  : ferry_value_item(self->split->parameters, index);
    const char *root = ferry_string_get(name, NULL);
    return root && *root ? (ferry_path){.root = root}
                         : (ferry_path){.parent = path, .container = container, .index = index};
}

// Records the first place at which two values that do not agree differ.
static void find(const comparison *self, const ferry_value *first, const ferry_value *second,
                 const ferry_rule *rule, const ferry_path *path, bool is_top) {
    ferry_pairing paired;
    if (!ferry_is_container(first) || first->kind != second->kind || first->size != second->size ||
        ferry_pairing_init(&paired, first, second, NULL) != FERRY_OK) {
        record(self, first, second, rule, path, is_top);
        return;
    }
    for (size_t index = 0; index < first->size; index++) {
        const ferry_value *left = *ferry_item_place(first, index);
        const ferry_value *right = ferry_pairing_item(&paired, index);
        ferry_rule inner = ferry_rule_item(rule, first, index);
        if (ferry_values_agree_under(left, right, self->collate, &inner, "", NULL) != FERRY_OK) {
            ferry_path step = step_into(self, first, index, path, is_top);
            find(self, left, right, &inner, &step, false);
            break;
        }
    }
    ferry_pairing_clear(&paired);
}

static void compare(const ferry_entry *entry, const ferry_entry *other) {
    const ferry_call *first = entry->call;
    const ferry_call *second = other->call;
    comparison self = {entry->collate, &first->stats->split, !entry->queue->stops_padding};
    ferry_rule args = entry->plan ? entry->plan->args : (ferry_rule){0};
    ferry_rule kwargs = entry->plan ? entry->plan->kwargs : (ferry_rule){0};
    if (!self.may_pad) {
        args.fill = kwargs.fill = NULL;
    }
    if (ferry_values_agree_under(first->args, second->args, self.collate, &args, "", NULL) !=
        FERRY_OK) {
        find(&self, first->args, second->args, &args, &(ferry_path){.root = "args"}, true);
        return;
    }
    const ferry_value *no_keywords = &(ferry_value){.kind = FERRY_KIND_MAP};
    find(&self, first->kwargs ?: no_keywords, second->kwargs ?: no_keywords, &kwargs,
         &(ferry_path){.root = "kwargs"}, true);
}

// Returns whether the method has a split.
static bool look_for_split(const ferry_entry *entry, const ferry_entry *other) {
    ferry_split *split = &entry->call->stats->split;
    bool was_known = *split->leaf;
    if (was_known && entry->call->arrived_ns - split->found_ns < LOOK_AGAIN_NS) {
        return true;
    }
    split->found_ns = entry->call->arrived_ns;
    compare(entry, other);
    // A method that has stopped padding has said so.
    if (!was_known && *split->leaf && !entry->queue->stops_padding) {
        ferry_log(FERRY_LOG_WARNING, "\"%s\" runs smaller batches than it could: %s", split->method,
                  split->reason);
    }
    return *split->leaf;
}

// From the newest call back to one that was marked before.
static void mark_calls(const ferry_entry_group *group) {
    for (const ferry_node *node = group->entries.last; node; node = node->previous) {
        ferry_call *call = FERRY_OWNER(node, ferry_entry, in_group)->call;
        if (call->waits_apart || !*call->stats->split.leaf) {
            return;
        }
        ferry_call_wait_apart(call);
    }
}

void ferry_split_notice(const ferry_queue *queue, const ferry_entry *entry) {
    const ferry_node *own = &entry->group->in_queue;
    const ferry_entry_group *neighbour =
        FERRY_OWNER(own->previous ?: own->next, ferry_entry_group, in_queue);
    const ferry_entry *other = ferry_first_entry(neighbour);
    if (queue->batch_size == 1 || queue->runs_alone || entry->collate != other->collate ||
        entry->rows == 0 || other->rows == 0 || !ferry_plans_agree(entry->plan, other->plan) ||
        !look_for_split(entry, other)) {
        return;
    }
    if (queue->last_max_wait_ns > 0) {
        mark_calls(entry->group);
        mark_calls(neighbour);
    }
}

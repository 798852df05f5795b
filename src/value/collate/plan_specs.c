// What a method's specs tell its plan: the names of the padded axes, and options that cannot work.
#include "value/collate/plan.h"

size_t ferry_plan_find_name(const ferry_plan *plan, const char *name) {
    for (size_t index = 0; name && index < plan->name_count; index++) {
        if (strcmp(plan->names[index], name) == 0) {
            return index;
        }
    }
    return FERRY_MAX_PADDED_NAMES;
}

size_t ferry_plan_name_of(const ferry_plan *plan, const ferry_rule *rule, size_t axis) {
    return plan->is_name_implied
               ? 0
               : ferry_plan_find_name(plan, ferry_spec_axis_name(rule->specs, axis));
}

typedef struct walk {
    ferry_plan *plan;
    bool pads_any; // Of the specs so far.
    ferry_error *error;
} walk;

typedef ferry_status (*visitor)(walk *self, const ferry_rule *rule, const ferry_path *path);

// Visits each leaf of the rule's specs.
static ferry_status visit(walk *self, visitor on_leaf, const ferry_rule *rule,
                          const ferry_path *path) {
    const ferry_value *specs = rule->specs;
    if (!specs) {
        return FERRY_OK;
    }
    FERRY_TRY(ferry_rule_check(rule, specs, path, self->error));
    if (!ferry_is_container(specs)) {
        return on_leaf(self, rule, path);
    }
    for (size_t index = 0; index < specs->size; index++) {
        ferry_path step = {.parent = path, .container = specs, .index = index};
        ferry_rule item = ferry_rule_item(rule, specs, index);
        FERRY_TRY(visit(self, on_leaf, &item, &step));
    }
    return FERRY_OK;
}

static ferry_status visit_arguments(walk *self, visitor on_leaf) {
    FERRY_TRY(visit(self, on_leaf, &self->plan->args, &(ferry_path){.root = "args"}));
    return visit(self, on_leaf, &self->plan->kwargs, &(ferry_path){.root = "kwargs"});
}

static size_t rank_of(const ferry_rule *rule) {
    return rule->specs->kind == FERRY_KIND_SPEC ? rule->specs->rank : 0;
}

// The axis of one call's spec that has its rows, or SIZE_MAX.
static size_t row_axis_of(const ferry_plan *plan, const ferry_rule *rule) {
    return plan->collate == FERRY_COLLATE_CONCAT && !ferry_rule_is_shared(rule)
               ? ferry_rule_axis(rule, rank_of(rule))
               : SIZE_MAX;
}

static uint32_t padded_axes_of(const ferry_plan *plan, const ferry_rule *rule) {
    return ferry_rule_is_shared(rule) ? 0
                                      : ferry_rule_padded_axes(rule, rank_of(rule), plan->collate);
}

static ferry_status check_batch_axis(walk *self, const ferry_rule *rule, const ferry_path *path) {
    size_t rank = rank_of(rule);
    // None has no axes, and a result's lone number or string goes to every caller.
    if (rule->specs->kind == FERRY_KIND_NONE || (rule->is_result && rank == 0)) {
        return FERRY_OK;
    }
    rank += self->plan->collate == FERRY_COLLATE_STACK || rank == 0;
    return ferry_rule_check_axis(rule, rank, path, self->error);
}

static ferry_status add_name(walk *self, const char *name, const ferry_path *path) {
    ferry_plan *plan = self->plan;
    if (!name || ferry_plan_find_name(plan, name) != FERRY_MAX_PADDED_NAMES) {
        return FERRY_OK;
    }
    if (plan->name_count == FERRY_MAX_PADDED_NAMES) {
        return ferry_fail_at(self->error, path,
                             "has the axis \"%.64s\", but padded axes have at most %d names", name,
                             FERRY_MAX_PADDED_NAMES);
    }
    plan->names[plan->name_count++] = name;
    return FERRY_OK;
}

static ferry_status read_argument(walk *self, const ferry_rule *rule, const ferry_path *path) {
    FERRY_TRY(check_batch_axis(self, rule, path));
    uint32_t axes = padded_axes_of(self->plan, rule);
    if (axes == 0) {
        return FERRY_OK;
    }
    self->pads_any = true;
    for (size_t axis = 0; axis < rank_of(rule); axis++) {
        const char *name = axes >> axis & 1 ? ferry_spec_axis_name(rule->specs, axis) : NULL;
        FERRY_TRY(add_name(self, name, path));
    }
    ferry_value *scalar = NULL;
    ferry_status status = ferry_rule_fill(rule, rule->specs->dtype, path, &scalar, self->error);
    ferry_value_release(scalar);
    return status;
}

// Axes of one name have to stay equal when the padded ones are rounded up.
static ferry_status check_unpadded(walk *self, const ferry_rule *rule, const ferry_path *path) {
    uint32_t axes = padded_axes_of(self->plan, rule);
    for (size_t axis = 0; axis < rank_of(rule); axis++) {
        const char *name = ferry_spec_axis_name(rule->specs, axis);
        if (!(axes >> axis & 1) &&
            ferry_plan_find_name(self->plan, name) != FERRY_MAX_PADDED_NAMES) {
            return ferry_fail_at(self->error, path,
                                 "is not padded on its axis \"%.64s\", which %s rounds up "
                                 "elsewhere; give it a fill value in %s too",
                                 name, ferry_option("buckets"), ferry_option("pad"));
        }
    }
    return FERRY_OK;
}

static bool has_name(const ferry_value *specs, const char *name) {
    bool has = false;
    for (size_t axis = 0; !has && axis < ferry_tensor_rank(specs); axis++) {
        has = strcmp(ferry_spec_axis_name(specs, axis) ?: "", name) == 0;
    }
    for (size_t index = 0; !has && index < ferry_value_count(specs); index++) {
        has = has_name(ferry_value_item(specs, index), name);
    }
    return has;
}

// Each axis of a result is fixed, or as long as one of the call's own. Any other could be as long
// as the batch's longest call.
static ferry_status check_result_axes(walk *self, const ferry_rule *rule, const ferry_path *path) {
    ferry_plan *plan = self->plan;
    for (size_t axis = 0; axis < rank_of(rule); axis++) {
        const char *name = ferry_spec_axis_name(rule->specs, axis);
        if (rule->specs->shape[axis] != FERRY_ANY_LENGTH || axis == row_axis_of(plan, rule) ||
            ferry_plan_find_name(plan, name) != FERRY_MAX_PADDED_NAMES ||
            (name && (has_name(plan->args.specs, name) || has_name(plan->kwargs.specs, name)))) {
            continue;
        }
        if (!name || plan->name_count > 0) {
            return ferry_fail_at(self->error, path,
                                 "is %s, whose axis %zu could keep a batch mate's length under %s; "
                                 "give it a fixed length, or the name of an argument's axis",
                                 ferry_phrase_of(rule->specs).text, axis, ferry_option("pad"));
        }
        plan->is_name_implied = true;
        plan->names[plan->name_count++] = name;
    }
    return FERRY_OK;
}

ferry_status ferry_plan_read_specs(ferry_plan *plan, bool has_buckets, ferry_error *error) {
    walk self = {.plan = plan, .error = error};
    ferry_path returns = {.root = "returns"};
    FERRY_TRY(visit_arguments(&self, read_argument));
    FERRY_TRY(visit(&self, check_batch_axis, &plan->result, &returns));
    if (!plan->pads) {
        return FERRY_OK;
    }
    if (!plan->result.specs) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s needs %s, so that no result keeps a batch mate's length: an axis "
                          "there that is named like a padded one is cut back to each caller's",
                          ferry_option("pad"), ferry_option("returns="));
    }
    if (plan->args.specs && !self.pads_any) {
        plan->pads = false;
        // One fill value may be meant for many methods, but a nest is meant for this one.
        return ferry_is_container(plan->args.fill)
                   ? ferry_fail(error, FERRY_INVALID_ARGUMENT,
                                "%s has nothing to fill: none of its tensors is batched and has a "
                                "named axis, or a row's first axis of any length",
                                ferry_option("pad"))
                   : FERRY_OK;
    }
    if (has_buckets) {
        FERRY_TRY(visit_arguments(&self, check_unpadded));
    }
    return visit(&self, check_result_axes, &plan->result, &returns);
}

static bool has_rows_first(const ferry_rule *rule) {
    const ferry_value *specs = rule->specs;
    if (specs && !ferry_is_container(specs)) {
        return !ferry_rule_is_shared(rule) && ferry_rule_axis(rule, rank_of(rule)) == 0;
    }
    bool has = true;
    for (size_t index = 0; has && index < ferry_value_count(specs); index++) {
        ferry_rule item = ferry_rule_item(rule, specs, index);
        has = has_rows_first(&item);
    }
    return has;
}

bool ferry_plan_has_rows_first(const ferry_plan *plan) {
    return has_rows_first(&plan->args) && has_rows_first(&plan->kwargs) &&
           has_rows_first(&plan->result);
}

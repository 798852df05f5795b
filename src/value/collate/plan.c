// Reading a method's collate options into a plan.
#include "value/collate/plan.h"

#include "value/codec.h"
#include "value/collate/sizes.h"

#include <stdio.h>

// The items of a plan's `source`, each None if it was not given.
enum {
    SOURCE_ARGS_AXES,
    SOURCE_KWARGS_AXES,
    SOURCE_ARGS_FILL,
    SOURCE_KWARGS_FILL,
    SOURCE_OUT_AXES,
    SOURCE_BUCKETS,
    SOURCE_BATCH_SIZES,
    SOURCE_MAX_ELEMENTS,
    SOURCE_SIGNATURE,
    SOURCE_RETURNS,
    SOURCE_COUNT
};

static const ferry_value *given(const ferry_value *option) {
    return ferry_value_kind(option) == FERRY_KIND_NONE ? NULL : option;
}

// Nests of axes and of fill values.

typedef ferry_status (*leaf_check)(const ferry_value *leaf, const ferry_path *path,
                                   ferry_error *error);

static ferry_status check_axis(const ferry_value *leaf, const ferry_path *path,
                               ferry_error *error) {
    if (leaf->kind != FERRY_KIND_INT) {
        return ferry_fail_at(error, path, "must be an int or None, not %s",
                             ferry_phrase_of(leaf).text);
    }
    if (leaf->integer < -FERRY_MAX_RANK || leaf->integer >= FERRY_MAX_RANK) {
        return ferry_fail_at(error, path,
                             "is the axis %" PRId64 ", which is out of range for any tensor",
                             leaf->integer);
    }
    return FERRY_OK;
}

static ferry_status check_fill(const ferry_value *leaf, const ferry_path *path,
                               ferry_error *error) {
    bool is_text = leaf->kind == FERRY_KIND_STRING || leaf->kind == FERRY_KIND_BYTES;
    return is_text || ferry_is_plain_number(leaf)
               ? FERRY_OK
               : ferry_fail_at(error, path, "must be a number, a bool, a string or None, not %s",
                               ferry_phrase_of(leaf).text);
}

static ferry_status check_leaves(const ferry_value *nest, leaf_check check, const ferry_path *path,
                                 ferry_error *error) {
    if (!ferry_is_container(nest)) {
        return nest->kind == FERRY_KIND_NONE ? FERRY_OK : check(nest, path, error);
    }
    for (size_t index = 0; index < nest->size; index++) {
        ferry_path step = {.parent = path, .container = nest, .index = index};
        FERRY_TRY(check_leaves(*ferry_item_place(nest, index), check, &step, error));
    }
    return FERRY_OK;
}

static ferry_status check_nest(const ferry_value *nest, const char *option, leaf_check check,
                               ferry_error *error) {
    if (!nest) {
        return FERRY_OK;
    }
    FERRY_TRY(ferry_value_measure(nest, &(ferry_extent){0}, error));
    return check_leaves(nest, check, &(ferry_path){.root = ferry_option(option)}, error);
}

// Parameters.

static size_t count_parameters(const ferry_method_options *options) {
    size_t count = 0;
    while (options->parameters && options->parameters[count]) {
        count++;
    }
    return count;
}

static ferry_status fail_unknown(const ferry_method_options *options, const char *option,
                                 const char *name, ferry_error *error) {
    char known[256] = "";
    size_t count = count_parameters(options);
    for (size_t index = 0; index < count + ferry_value_count(options->keywords); index++) {
        const char *each =
            index < count ? options->parameters[index]
                          : ferry_string_get(ferry_map_key(options->keywords, index - count), NULL);
        size_t size = strlen(known);
        if (each[0] != '\0') {
            snprintf(known + size, sizeof known - size, "%s\"%s\"", size > 0 ? ", " : "", each);
        }
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                      "%s names \"%.64s\", which is no parameter; %s%s", ferry_option(option), name,
                      known[0] ? "the method has "
                               : "the method's have no names, so give positions, from 0",
                      known);
}

// The position of the parameter that `key` means, or -1 for a keyword that has none.
static ferry_status find_position(const ferry_method_options *options, const char *option,
                                  const ferry_value *key, int64_t *out_position,
                                  ferry_error *error) {
    const char *name = ferry_string_get(key, NULL);
    for (size_t index = 0; name && key->size > 0 && index < count_parameters(options); index++) {
        if (strcmp(options->parameters[index], name) == 0) {
            *out_position = (int64_t)index;
            return FERRY_OK;
        }
    }
    if (!ferry_key_to_index(key, out_position)) {
        *out_position = -1;
        return (options->keeps_keywords && !options->signature) ||
                       ferry_map_find(options->keywords, name)
                   ? FERRY_OK
                   : fail_unknown(options, option, name, error);
    }
    size_t count = options->signature ? options->signature->size : SIZE_MAX;
    if (*out_position < 0 || (size_t)*out_position >= count) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s names the position %" PRId64 ", at which the method has no parameter",
                          ferry_option(option), *out_position);
    }
    return FERRY_OK;
}

// The pairs of a map that is being made.
typedef struct pair_list {
    ferry_value **pairs;
    size_t count;
} pair_list;

// Takes over `key`. False if the list has it already.
static bool add_pair(pair_list *list, ferry_value *key, const ferry_value *item) {
    bool is_new = true;
    for (size_t index = 0; key && index < list->count; index++) {
        is_new &= !ferry_value_equal(list->pairs[2 * index], key);
    }
    list->pairs[2 * list->count] = key;
    list->pairs[2 * list->count++ + 1] = ferry_value_retain(item);
    return is_new;
}

static ferry_status place_entry(const ferry_method_options *options, const char *option,
                                const ferry_value *nest, size_t index, pair_list *by_position,
                                pair_list *by_name, ferry_error *error) {
    const ferry_value *key = ferry_map_key(nest, index);
    const ferry_value *item = ferry_value_item(nest, index);
    int64_t position = (int64_t)index;
    if (key) {
        FERRY_TRY(find_position(options, option, key, &position, error));
    }
    if (position < 0) {
        add_pair(by_name, ferry_value_retain(key), item);
        return FERRY_OK;
    }
    if (!add_pair(by_position, ferry_int_create(position), item)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s names args[%" PRId64 "] twice",
                          ferry_option(option), position);
    }
    // It stays a keyword in a call that leaves an earlier parameter to its default.
    if ((size_t)position < count_parameters(options) && options->parameters[position][0] != '\0') {
        add_pair(by_name, ferry_string_create(options->parameters[position]), item);
    }
    return FERRY_OK;
}

// Makes an option's two nests: for a call's tuple, and for its map of keywords.
static ferry_status place_arguments(const ferry_method_options *options, const char *option,
                                    const ferry_value *nest, ferry_value **out_nests,
                                    ferry_error *error) {
    if (!nest || !ferry_is_container(nest)) {
        out_nests[0] = ferry_value_retain(nest ?: ferry_none_create());
        out_nests[1] = ferry_value_retain(out_nests[0]);
        return FERRY_OK;
    }
    if (ferry_is_sequence(nest) && options->signature && nest->size != options->signature->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s has %zu entries, but the method takes %zu arguments",
                          ferry_option(option), nest->size, options->signature->size);
    }
    ferry_value **pairs = calloc(4 * nest->size + 1, sizeof(ferry_value *));
    if (!pairs) {
        return ferry_fail_memory(error, "a method's options");
    }
    pair_list by_position = {pairs, 0};
    pair_list by_name = {pairs + 2 * nest->size, 0};
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < nest->size; index++) {
        status = place_entry(options, option, nest, index, &by_position, &by_name, error);
    }
    out_nests[0] = ferry_map_create(by_position.count, by_position.pairs);
    out_nests[1] = ferry_map_create(by_name.count, by_name.pairs);
    free(pairs);
    return status;
}

// Replaces the nest of axes for a call's map of keywords: one that it does not name is not batched.
static void share_keywords(const ferry_value *keywords, ferry_value **axes) {
    ferry_value *all = *axes ? ferry_container_create_like(keywords) : NULL;
    for (size_t index = 0; all && index < keywords->size; index++) {
        const char *name = ferry_string_get(ferry_map_key(keywords, index), NULL);
        *ferry_item_place(all, index) =
            ferry_value_retain(ferry_map_find(*axes, name) ?: ferry_none_create());
    }
    ferry_value_release(*axes);
    *axes = all;
}

// The plan.

// Once the padded axes' names are known.
static ferry_status assign_buckets(ferry_plan *plan, const ferry_value *buckets,
                                   ferry_error *error) {
    bool is_map = ferry_value_kind(buckets) == FERRY_KIND_MAP;
    for (size_t name = 0; !is_map && name <= FERRY_MAX_PADDED_NAMES; name++) {
        plan->buckets[name] = buckets;
    }
    for (size_t index = 0; is_map && index < buckets->size; index++) {
        size_t name =
            ferry_plan_find_name(plan, ferry_string_get(ferry_map_key(buckets, index), NULL));
        if (name == FERRY_MAX_PADDED_NAMES) {
            ferry_path root = {.root = ferry_option("buckets")};
            return ferry_fail_at(
                error, &(ferry_path){.parent = &root, .container = buckets, .index = index},
                "names no padded axis of the signature");
        }
        plan->buckets[name] = ferry_value_item(buckets, index);
    }
    return FERRY_OK;
}

// The name of one option that is set, or NULL.
static const char *first_option(const ferry_collate_options *set) {
    const struct {
        bool is_set;
        const char *name;
    } options[] = {{set->pad, "pad"},
                   {set->buckets, "buckets"},
                   {set->max_batch_elements, "max_batch_elements"},
                   {set->in_axes, "in_axes"},
                   {set->out_axes, "out_axes"},
                   {set->allowed_batch_sizes, "allowed_batch_sizes"}};
    for (size_t index = 0; index < sizeof options / sizeof *options; index++) {
        if (options[index].is_set) {
            return options[index].name;
        }
    }
    return NULL;
}

ferry_value *ferry_collate_options_describe(const ferry_collate_options *options) {
    ferry_collate_options set = options ? *options : (ferry_collate_options){0};
    ferry_value *budget = set.max_batch_elements ? ferry_int_create((int64_t)set.max_batch_elements)
                                                 : ferry_none_create();
    const struct {
        const char *name;
        const ferry_value *value;
    } all[] = {{"pad", set.pad},
               {"buckets", set.buckets},
               {"max_batch_elements", budget},
               {"in_axes", set.in_axes},
               {"out_axes", set.out_axes},
               {"allowed_batch_sizes", set.allowed_batch_sizes}};
    ferry_value *pairs[2 * FERRY_LENGTH(all)];
    size_t count = 0;
    for (size_t index = 0; budget && index < FERRY_LENGTH(all); index++) {
        if (given(all[index].value)) {
            pairs[count++] = ferry_string_create(all[index].name);
            pairs[count++] = ferry_value_retain(all[index].value);
        }
    }
    ferry_value *map = budget ? ferry_map_create(count / 2, pairs) : NULL;
    ferry_value_release(budget);
    return map;
}

static ferry_status check_combination(const ferry_method_options *options,
                                      const ferry_collate_options *set, ferry_error *error) {
    const char *option = ferry_option(first_option(set));
    if (options->batch_size == 0 || options->collate == FERRY_COLLATE_NONE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is for batches, so it needs %s",
                          option, ferry_option("batch_size"));
    }
    if (options->collate == FERRY_COLLATE_LIST) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s is for calls that are stacked or joined, but under %s they stay as "
                          "they are",
                          option, ferry_option("collate=\"list\""));
    }
    if (!set->pad && (set->buckets || set->max_batch_elements)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is for padded axes, so it needs %s",
                          option, ferry_option("pad"));
    }
    FERRY_TRY(check_nest(set->pad, "pad", check_fill, error));
    FERRY_TRY(check_nest(set->in_axes, "in_axes", check_axis, error));
    return check_nest(set->out_axes, "out_axes", check_axis, error);
}

// Leaves NULL where memory runs out.
static ferry_status fill_source(const ferry_method_options *options,
                                const ferry_collate_options *set, ferry_value **items,
                                ferry_error *error) {
    ferry_value *none = ferry_none_create();
    items[SOURCE_OUT_AXES] = ferry_value_retain(set->out_axes ?: none);
    items[SOURCE_MAX_ELEMENTS] = ferry_int_create((int64_t)set->max_batch_elements);
    items[SOURCE_SIGNATURE] = ferry_value_retain(options->signature ?: none);
    items[SOURCE_RETURNS] = ferry_value_retain(options->returns ?: none);
    FERRY_TRY(place_arguments(options, "in_axes", set->in_axes, items + SOURCE_ARGS_AXES, error));
    if (options->keywords) {
        share_keywords(options->keywords, items + SOURCE_KWARGS_AXES);
    }
    FERRY_TRY(place_arguments(options, "pad", set->pad, items + SOURCE_ARGS_FILL, error));
    FERRY_TRY(ferry_sizes_read(set->buckets, "buckets", true, items + SOURCE_BUCKETS, error));
    return ferry_sizes_read(set->allowed_batch_sizes, "allowed_batch_sizes", false,
                            items + SOURCE_BATCH_SIZES, error);
}

static ferry_status build(ferry_plan *plan, const ferry_method_options *options,
                          const ferry_collate_options *set, ferry_error *error) {
    plan->source = ferry_container_create(FERRY_KIND_TUPLE, SOURCE_COUNT);
    if (plan->source) {
        FERRY_TRY(fill_source(options, set, plan->source->items, error));
    }
    plan->source = ferry_container_finish(plan->source);
    if (!plan->source) {
        return ferry_fail_memory(error, "a method's options");
    }
    ferry_value *const *items = plan->source->items;
    plan->collate = options->collate;
    plan->args = (ferry_rule){.axes = given(items[SOURCE_ARGS_AXES]),
                              .fill = given(items[SOURCE_ARGS_FILL]),
                              .specs = options->signature};
    plan->kwargs = (ferry_rule){.axes = given(items[SOURCE_KWARGS_AXES]),
                                .fill = given(items[SOURCE_KWARGS_FILL])};
    plan->result =
        (ferry_rule){.axes = set->out_axes, .specs = options->returns, .is_result = true};
    plan->pads = set->pad != NULL;
    plan->max_batch_elements = set->max_batch_elements;
    const ferry_value *sizes = plan->allowed_batch_sizes = given(items[SOURCE_BATCH_SIZES]);
    if (sizes && (size_t)sizes->items[sizes->size - 1]->integer < options->batch_size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s ends at %" PRId64 ", but a batch may have %zu rows; add that size, "
                          "or lower %s",
                          ferry_option("allowed_batch_sizes"),
                          sizes->items[sizes->size - 1]->integer, options->batch_size,
                          ferry_option("batch_size"));
    }
    FERRY_TRY(ferry_plan_read_specs(plan, set->buckets != NULL, error));
    return assign_buckets(plan, given(items[SOURCE_BUCKETS]), error);
}

ferry_status ferry_plan_create(const ferry_method_options *options, ferry_plan **out_plan,
                               ferry_error *error) {
    *out_plan = NULL;
    ferry_collate_options set =
        options->collating ? *options->collating : (ferry_collate_options){0};
    set.pad = given(set.pad);
    set.in_axes = given(set.in_axes);
    set.out_axes = given(set.out_axes);
    set.buckets = given(set.buckets);
    set.allowed_batch_sizes = given(set.allowed_batch_sizes);
    bool joins = options->batch_size > 0 && (options->collate == FERRY_COLLATE_STACK ||
                                             options->collate == FERRY_COLLATE_CONCAT);
    if (first_option(&set)) {
        FERRY_TRY(check_combination(options, &set, error));
    } else if (!joins || !options->keywords) {
        return FERRY_OK;
    }
    ferry_plan *plan = calloc(1, sizeof *plan);
    ferry_status status =
        plan ? build(plan, options, &set, error) : ferry_fail_memory(error, "a method's options");
    if (status != FERRY_OK) {
        ferry_plan_destroy(plan);
        return status;
    }
    *out_plan = plan;
    return FERRY_OK;
}

void ferry_plan_destroy(ferry_plan *plan) {
    if (plan) {
        ferry_value_release(plan->source);
        free(plan);
    }
}

size_t ferry_plan_round_rows(const ferry_plan *plan, size_t rows) {
    return plan && rows > 0 ? (size_t)ferry_sizes_round_up(plan->allowed_batch_sizes, (int64_t)rows)
                            : rows;
}

int64_t ferry_plan_round_length(const ferry_plan *plan, size_t name, int64_t length) {
    return ferry_sizes_round_up(plan->buckets[name], length);
}

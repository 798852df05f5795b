#include "value/collate/lengths.h"

static uint64_t multiply(uint64_t left, uint64_t right) {
    uint64_t product;
    return __builtin_mul_overflow(left, right, &product) ? UINT64_MAX : product;
}

// With no room left, the last term becomes one that is at least as large as both.
static void add_term(ferry_lengths *lengths, const ferry_length_term *term) {
    size_t index = 0;
    while (index < lengths->term_count &&
           memcmp(lengths->terms[index].powers, term->powers, sizeof term->powers) != 0) {
        index++;
    }
    index = FERRY_MIN(index, FERRY_MAX_LENGTH_TERMS - 1U);
    lengths->term_count = FERRY_MAX(lengths->term_count, index + 1);
    ferry_length_term *kept = &lengths->terms[index];
    kept->factor = FERRY_MAX(kept->factor, term->factor);
    for (size_t place = 0; place < FERRY_MAX_PADDED_AXES; place++) {
        kept->powers[place] = FERRY_MAX(kept->powers[place], term->powers[place]);
    }
}

static ferry_status fail_unequal(const ferry_plan *plan, size_t name, int64_t length, int64_t other,
                                 const ferry_path *path, ferry_error *error) {
    if (plan->is_name_implied) {
        return ferry_fail_at(error, path,
                             "has the length %" PRId64 " and another padded tensor %" PRId64
                             ", so the result's axis \"%.64s\" could be either; name the padded "
                             "axes in %s",
                             length, other, plan->names[name], ferry_option("signature"));
    }
    return ferry_fail_at(error, path,
                         "has the length %" PRId64
                         " on the padded axis \"%.64s\", which is %" PRId64
                         " elsewhere in the call",
                         length, plan->names[name], other);
}

ferry_status ferry_lengths_add(ferry_lengths *lengths, const ferry_plan *plan,
                               const ferry_rule *rule, const ferry_value *tensor, uint32_t axes,
                               const ferry_path *path, ferry_error *error) {
    size_t batch_axis =
        plan->collate == FERRY_COLLATE_CONCAT ? ferry_rule_axis(rule, tensor->rank) : SIZE_MAX;
    ferry_length_term term = {.factor = 1};
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        int64_t length = tensor->shape[axis];
        if (!(axes >> axis & 1)) {
            term.factor = multiply(term.factor, axis == batch_axis ? 1 : (uint64_t)length);
            continue;
        }
        size_t name = ferry_plan_name_of(plan, rule, axis);
        size_t place = name;
        if (name == FERRY_MAX_PADDED_NAMES) {
            place = plan->name_count + lengths->unnamed_count++;
            place = FERRY_MIN(place, FERRY_MAX_PADDED_AXES - 1U);
        } else if ((lengths->present >> place & 1) && lengths->own[place] != length) {
            return fail_unequal(plan, name, length, lengths->own[place], path, error);
        }
        lengths->present |= 1U << place;
        lengths->count = FERRY_MAX(lengths->count, place + 1);
        lengths->own[place] = FERRY_MAX(lengths->own[place], length);
        lengths->padded[place] = ferry_plan_round_length(plan, name, lengths->own[place]);
        term.powers[place]++;
    }
    add_term(lengths, &term);
    return FERRY_OK;
}

void ferry_lengths_widen(ferry_lengths *longest, const ferry_lengths *other) {
    longest->count = FERRY_MAX(longest->count, other->count);
    longest->present |= other->present;
    for (size_t place = 0; place < other->count; place++) {
        longest->own[place] = FERRY_MAX(longest->own[place], other->own[place]);
        longest->padded[place] = FERRY_MAX(longest->padded[place], other->padded[place]);
    }
    for (size_t index = 0; index < other->term_count; index++) {
        add_term(longest, &other->terms[index]);
    }
}

ferry_status ferry_lengths_check(const ferry_lengths *longest, const ferry_plan *plan, size_t name,
                                 int64_t length, const ferry_path *path, ferry_error *error) {
    if (name == FERRY_MAX_PADDED_NAMES || !(longest->present >> name & 1) ||
        length == longest->padded[name]) {
        return FERRY_OK;
    }
    return ferry_fail_at(error, path,
                         "has the length %" PRId64 " on its axis \"%.64s\", but the arguments were "
                         "padded to %" PRId64 " there",
                         length, plan->names[name], longest->padded[name]);
}

uint64_t ferry_lengths_row_elements(const ferry_lengths *lengths) {
    uint64_t most = 0;
    for (size_t index = 0; index < lengths->term_count; index++) {
        const ferry_length_term *term = &lengths->terms[index];
        uint64_t elements = term->factor;
        for (size_t place = 0; place < lengths->count; place++) {
            for (size_t power = 0; power < term->powers[place]; power++) {
                elements = multiply(elements, (uint64_t)lengths->padded[place]);
            }
        }
        most = FERRY_MAX(most, elements);
    }
    return most;
}

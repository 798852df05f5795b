// Every set of instructions that this processor has, against comparisons of doubles.
#include "support.h"

#include "service/meter/place.h"
#include "service/meter/reals.h"

#include <math.h>

// In each dtype: 0, the least number above it, 1, the largest finite number, infinity and a NaN.
static const struct {
    ferry_dtype dtype;
    uint64_t bits[6];
} formats[] = {
    {FERRY_DTYPE_FLOAT16, {0, 1, 0x3c00, 0x7bff, 0x7c00, 0x7c01}},
    {FERRY_DTYPE_BFLOAT16, {0, 1, 0x3f80, 0x7f7f, 0x7f80, 0x7f81}},
    {FERRY_DTYPE_FLOAT32, {0, 1, 0x3f800000, 0x7f7fffff, 0x7f800000, 0x7f800001}},
    {FERRY_DTYPE_FLOAT64,
     {0, 1, 0x3ff0000000000000, 0x7fefffffffffffff, 0x7ff0000000000000, 0x7ff0000000000001}},
};

static uint32_t draw(uint32_t below) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 33) % below;
}

static void put(unsigned char *score, size_t size_bytes, uint64_t magnitude) {
    uint64_t bits = magnitude | (uint64_t)draw(2) << ((8 * size_bytes - 1) & 63);
    memcpy(score, &bits, size_bytes);
}

static size_t place_by_comparing(const double *scores, size_t classes, size_t label) {
    size_t place = 0;
    for (size_t index = 0; index < classes; index++) {
        place += index < label ? scores[index] >= scores[label] : scores[index] > scores[label];
    }
    return place;
}

static void check_row(size_t format, size_t classes, size_t step, ferry_instructions instructions) {
    ferry_dtype dtype = formats[format].dtype;
    size_t size_bytes = ferry_dtype_size(dtype);
    unsigned char *memory = malloc(1 + classes * size_bytes);
    double *scores = calloc(classes, sizeof *scores);
    assert_true(memory && scores);
    unsigned char *data = memory + 1; // Unaligned, and ending where the memory does.
    for (size_t index = 0; index < classes; index++) {
        put(data + index * size_bytes, size_bytes, formats[format].bits[draw(5)]);
    }
    ferry_value *tensor = ferry_tensor_borrow(dtype, SHAPE((int64_t)classes), data);
    ferry_reals_read(tensor, 0, classes, scores);
    ferry_score_row row = {data, classes, dtype, instructions};
    for (size_t label = 0; label < classes; label += step) {
        assert_int_equal(ferry_place_of(&row, label), place_by_comparing(scores, classes, label));
    }
    for (size_t index = 0; index < classes; index += step) {
        put(data + index * size_bytes, size_bytes, formats[format].bits[5]);
        assert_true(isnan(ferry_real_at(tensor, index)));
        assert_true(ferry_place_of(&row, draw((uint32_t)classes)) == -1);
        put(data + index * size_bytes, size_bytes, 0);
    }
    ferry_value_release(tensor);
    free(scores);
    free(memory);
}

static void test_every_label_is_placed_and_every_nan_found(void **state) {
    for (unsigned set = 0; set <= ferry_instructions_detect(); set++) {
        for (size_t format = 0; format < LENGTH(formats); format++) {
            for (size_t classes = 1; classes < 140; classes++) {
                check_row(format, classes, 1, (ferry_instructions)set);
            }
        }
    }
}

static void test_a_long_row_overflows_no_lane(void **state) {
    for (unsigned set = 0; set <= ferry_instructions_detect(); set++) {
        check_row(0, 1200000, 399999, (ferry_instructions)set);
    }
}

static void test_best_classes_come_in_order(void **state) {
    double scores[40];
    size_t best[40];
    for (size_t count = 1; count <= LENGTH(scores); count++) {
        for (size_t index = 0; index < LENGTH(scores); index++) {
            scores[index] = draw(9);
        }
        ferry_place_best(scores, LENGTH(scores), count, best);
        for (size_t place = 0; place < count; place++) {
            assert_int_equal(place_by_comparing(scores, LENGTH(scores), best[place]), place);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_label_is_placed_and_every_nan_found),
        cmocka_unit_test(test_a_long_row_overflows_no_lane),
        cmocka_unit_test(test_best_classes_come_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

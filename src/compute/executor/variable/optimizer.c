#include "compute/executor/variable/optimizer.h"

#include "value/number.h"
#include "value/path.h"

#include <math.h>

// Work goes in blocks that fit the first-level cache. A block of a tensor that is a scalar, is not
// aligned or has 16-bit floats is staged on the stack, so the loops see only plain arrays.
enum {
    BLOCK = 512
};

typedef union stage {
    float floats[BLOCK];
    double doubles[2 * BLOCK];
} stage;

static bool is_half(ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_FLOAT16 || dtype == FERRY_DTYPE_BFLOAT16;
}

static float widen(const uint8_t *element, ferry_dtype dtype) {
    uint16_t half;
    memcpy(&half, element, sizeof half);
    uint32_t bits = (uint32_t)half << 16;
    float real;
    if (dtype == FERRY_DTYPE_FLOAT16) {
        // Scaling moves the exponent to float32's bias, for subnormals too.
        bits = (bits & 0x80000000U) | (uint32_t)(half & 0x7fff) << 13 |
               ((half & 0x7c00) == 0x7c00 ? 0x7f800000U : 0);
    }
    memcpy(&real, &bits, sizeof real);
    return dtype == FERRY_DTYPE_FLOAT16 ? real * 0x1p112F : real;
}

// Elements `first` to `first + count` of `tensor`, with 16-bit floats as float32.
static const void *load(const ferry_value *tensor, size_t first, size_t count, stage *staged) {
    size_t width = ferry_dtype_size(tensor->dtype);
    size_t stride = tensor->rank == 0 ? 0 : width;
    const uint8_t *data = tensor->data + first * stride;
    if (is_half(tensor->dtype)) {
        for (size_t index = 0; index < count; index++) {
            staged->floats[index] = widen(data + index * stride, tensor->dtype);
        }
    } else if (stride == 0) {
        for (size_t index = 0; index < count; index++) {
            memcpy((uint8_t *)staged + index * width, data, width);
        }
    } else if ((uintptr_t)data % FERRY_MIN(width, sizeof(double)) != 0) {
        memcpy(staged, data, count * width);
    } else {
        return data;
    }
    return staged;
}

// Where to compute a block of `out`, which `commit` then completes.
static void *place(ferry_value *out, size_t first, stage *staged) {
    return is_half(out->dtype) ? (void *)staged : out->data + first * ferry_dtype_size(out->dtype);
}

static void commit(ferry_value *out, size_t first, size_t count, const stage *staged) {
    for (size_t index = 0; is_half(out->dtype) && index < count; index++) {
        ferry_value number = {.kind = FERRY_KIND_FLOAT, .real = staged->floats[index]};
        uint16_t *element = (uint16_t *)out->data + first + index;
        if (!ferry_number_store(&number, out->dtype, element)) {
            number.real = copysign(INFINITY, number.real);
            ferry_number_store(&number, out->dtype, element);
        }
    }
}

static size_t count_elements(const ferry_value *tensor) {
    return tensor->size / ferry_dtype_size(tensor->dtype);
}

void ferry_tensor_set_all(ferry_value *out, const ferry_value *scalar) {
    size_t filled = FERRY_MIN(scalar->size, out->size);
    memcpy(out->data, scalar->data, filled);
    for (; filled < out->size; filled *= 2) {
        memcpy(out->data + filled, out->data, FERRY_MIN(filled, out->size - filled));
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses): `type` is a type.

// An update in place writes what it reads, which would keep the compiler from using vectors.
#define EACH(index, count) _Pragma("omp simd") for (size_t index = 0; index < (count); index++)

#define ADD(type)                                                                                  \
    EACH(index, size_bytes / sizeof(type)) {                                                       \
        ((type *)out)[index] = (type)(((const type *)left)[index] + ((const type *)right)[index]); \
    }                                                                                              \
    return

static void add_block(ferry_dtype dtype, size_t count, void *out, const void *left,
                      const void *right) {
    size_t width = is_half(dtype) ? sizeof(float) : ferry_dtype_size(dtype);
    size_t size_bytes = count * width;
    if (dtype == FERRY_DTYPE_FLOAT64 || dtype == FERRY_DTYPE_COMPLEX128) {
        ADD(double);
    }
    if (is_half(dtype) || dtype == FERRY_DTYPE_FLOAT32 || dtype == FERRY_DTYPE_COMPLEX64) {
        ADD(float);
    }
    switch (width) {
    case 1: // NOLINT(bugprone-branch-clone): the check does not look into OpenMP's loops.
        ADD(uint8_t);
    case 2:
        ADD(uint16_t);
    case 4:
        ADD(uint32_t);
    default:
        ADD(uint64_t);
    }
}

void ferry_tensor_add(ferry_value *out, const ferry_value *before, const ferry_value *addend) {
    stage stages[2];
    size_t total = count_elements(out);
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t count = FERRY_MIN(total - first, BLOCK);
        add_block(out->dtype, count, place(out, first, &stages[0]),
                  load(before, first, count, &stages[0]), load(addend, first, count, &stages[1]));
        commit(out, first, count, &stages[0]);
    }
}

typedef struct block {
    size_t count;
    void *out;
    const void *weights;
    const void *gradients;
    void *moments[2];
} block;

// The part of a step that is the same for every element.
typedef struct step {
    const ferry_optimizer *optimizer;
    bool is_first;
    double rate;       // With Adam's correction of the mean's bias,
    double correction; // and that of the square's.
} step;

// The steps of torch.optim.
#define DEFINE_STEP(name, type, square_root)                                                       \
    static void name(const step *taken, const block *part) {                                       \
        const ferry_optimizer *self = taken->optimizer;                                            \
        type *out = part->out;                                                                     \
        const type *weights = part->weights;                                                       \
        const type *gradients = part->gradients;                                                   \
        type *mean = part->moments[0];                                                             \
        type *square = part->moments[1];                                                           \
        size_t count = part->count;                                                                \
        type decayed[BLOCK];                                                                       \
        type decay = (type)self->weight_decay;                                                     \
        if (decay != 0) {                                                                          \
            EACH(index, count) {                                                                   \
                decayed[index] = gradients[index] + decay * weights[index];                        \
            }                                                                                      \
            gradients = decayed;                                                                   \
        }                                                                                          \
        type rate = (type)taken->rate;                                                             \
        if (mean && square) { /* Adam */                                                           \
            if (taken->is_first) {                                                                 \
                memset(mean, 0, count * sizeof(type));                                             \
                memset(square, 0, count * sizeof(type));                                           \
            }                                                                                      \
            type share1 = (type)(1 - self->beta1);                                                 \
            type share2 = (type)(1 - self->beta2);                                                 \
            type beta2 = (type)self->beta2;                                                        \
            type eps = (type)self->eps;                                                            \
            type correction = (type)taken->correction;                                             \
            EACH(index, count) {                                                                   \
                type gradient = gradients[index];                                                  \
                mean[index] += share1 * (gradient - mean[index]);                                  \
                square[index] = beta2 * square[index] + share2 * gradient * gradient;              \
                type scale = square_root(square[index]) / correction + eps;                        \
                out[index] = weights[index] - rate * (mean[index] / scale);                        \
            }                                                                                      \
            return;                                                                                \
        }                                                                                          \
        type momentum = (type)self->momentum;                                                      \
        type share = (type)(1 - self->dampening);                                                  \
        if (mean && taken->is_first) {                                                             \
            memcpy(mean, gradients, count * sizeof(type));                                         \
        } else if (mean) {                                                                         \
            EACH(index, count) {                                                                   \
                mean[index] = momentum * mean[index] + share * gradients[index];                   \
            }                                                                                      \
        }                                                                                          \
        if (mean && self->nesterov) {                                                              \
            EACH(index, count) {                                                                   \
                out[index] = weights[index] - rate * (gradients[index] + momentum * mean[index]);  \
            }                                                                                      \
            return;                                                                                \
        }                                                                                          \
        const type *direction = mean ? mean : gradients;                                           \
        EACH(index, count) {                                                                       \
            out[index] = weights[index] - rate * direction[index];                                 \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_STEP(step_floats, float, sqrtf)
DEFINE_STEP(step_doubles, double, sqrt)

size_t ferry_optimizer_moment_count(const ferry_optimizer *optimizer) {
    return optimizer->kind == FERRY_OPTIMIZER_ADAM ? 2 : optimizer->momentum != 0;
}

ferry_dtype ferry_moment_dtype(ferry_dtype dtype) {
    if (is_half(dtype) || dtype == FERRY_DTYPE_FLOAT32) {
        return FERRY_DTYPE_FLOAT32;
    }
    return dtype == FERRY_DTYPE_FLOAT64 ? dtype : FERRY_DTYPE_COUNT;
}

void ferry_optimizer_step(const ferry_optimizer *optimizer, ferry_optimizer_state *state,
                          ferry_value *out, const ferry_value *before,
                          const ferry_value *gradient) {
    size_t moment_count = ferry_optimizer_moment_count(optimizer);
    if (state->kind != optimizer->kind) {
        state->kind = optimizer->kind;
        state->step_count = 0;
    }
    state->step_count += moment_count > 0;
    step taken = {optimizer, .is_first = state->step_count == 1, .rate = optimizer->lr};
    if (optimizer->kind == FERRY_OPTIMIZER_ADAM) {
        taken.rate /= 1 - pow(optimizer->beta1, (double)state->step_count);
        taken.correction = sqrt(1 - pow(optimizer->beta2, (double)state->step_count));
    }
    stage stages[2];
    size_t total = count_elements(out);
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t count = FERRY_MIN(total - first, BLOCK);
        block part = {.count = count,
                      .out = place(out, first, &stages[0]),
                      .weights = load(before, first, count, &stages[0]),
                      .gradients = load(gradient, first, count, &stages[1])};
        for (size_t index = 0; index < moment_count; index++) {
            part.moments[index] = place(state->moments[index], first, NULL);
        }
        (out->dtype == FERRY_DTYPE_FLOAT64 ? step_doubles : step_floats)(&taken, &part);
        commit(out, first, count, &stages[0]);
    }
}

static const struct setting {
    const char *name;
    bool is_for[2]; // By kind.
    size_t offset;
    double limit; // It is at least 0 and below this.
} settings[] = {
    {"lr", {true, true}, offsetof(ferry_optimizer, lr), INFINITY},
    {"weight_decay", {true, true}, offsetof(ferry_optimizer, weight_decay), INFINITY},
    {"momentum", {true, false}, offsetof(ferry_optimizer, momentum), INFINITY},
    {"dampening", {true, false}, offsetof(ferry_optimizer, dampening), INFINITY},
    {"beta1", {false, true}, offsetof(ferry_optimizer, beta1), 1},
    {"beta2", {false, true}, offsetof(ferry_optimizer, beta2), 1},
    {"eps", {false, true}, offsetof(ferry_optimizer, eps), INFINITY},
};

static ferry_status set(ferry_optimizer *optimizer, const char *name, const ferry_value *value,
                        ferry_error *error) {
    if (strcmp(name, "nesterov") == 0 && optimizer->kind == FERRY_OPTIMIZER_SGD &&
        value->kind == FERRY_KIND_BOOL) {
        optimizer->nesterov = value->integer;
        return FERRY_OK;
    }
    for (const struct setting *each = settings; each < settings + FERRY_LENGTH(settings); each++) {
        if (strcmp(name, each->name) != 0 || !each->is_for[optimizer->kind]) {
            continue;
        }
        double number = value->kind == FERRY_KIND_INT     ? (double)value->integer
                        : value->kind == FERRY_KIND_FLOAT ? value->real
                                                          : NAN;
        if (!(number >= 0 && number < each->limit)) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "an optimizer's \"%s\" must be a number from 0 to below %g, not %s",
                              name, each->limit, ferry_phrase_of(value).text);
        }
        memcpy((uint8_t *)optimizer + each->offset, &number, sizeof number);
        return FERRY_OK;
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "this optimizer cannot take %s as \"%.64s\"",
                      ferry_phrase_of(value).text, name);
}

ferry_status ferry_optimizer_parse(const ferry_value *map, ferry_optimizer *out_optimizer,
                                   ferry_error *error) {
    const char *kind = ferry_string_get(ferry_map_find(map, "kind"), NULL) ?: "";
    bool is_adam = strcmp(kind, "adam") == 0;
    if ((!is_adam && strcmp(kind, "sgd") != 0) || !ferry_map_find(map, "lr")) {
        return ferry_fail(
            error, FERRY_INVALID_ARGUMENT,
            "an optimizer is a map with \"lr\" and a \"kind\" of \"sgd\" or \"adam\"");
    }
    *out_optimizer = (ferry_optimizer){.kind = is_adam ? FERRY_OPTIMIZER_ADAM : FERRY_OPTIMIZER_SGD,
                                       .beta1 = 0.9,
                                       .beta2 = 0.999,
                                       .eps = 1e-8};
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < map->size; index++) {
        const char *name = ferry_string_get(ferry_map_key(map, index), NULL) ?: "";
        if (strcmp(name, "kind") != 0) {
            status = set(out_optimizer, name, ferry_value_item(map, index), error);
        }
    }
    if (status == FERRY_OK && out_optimizer->nesterov &&
        (out_optimizer->momentum == 0 || out_optimizer->dampening != 0)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "\"nesterov\" needs a \"momentum\" and no \"dampening\"");
    }
    return status;
}

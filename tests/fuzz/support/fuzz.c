#include "fuzz.h"

#include "value/codec.h"

#include <limits.h>

static const char *seed_folder;

void fuzz_abort(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: required %s\n", file, line, condition);
    abort();
}

void require_plain_text(const char *text) {
    for (; *text; text++) {
        require((uint8_t)*text >= ' ' && *text != 0x7f);
    }
}

static void check_log_line(void *context, ferry_log_level level, const char *line) {
    require_plain_text(line);
}

// libFuzzer leaves flags with two dashes alone, and reads its corpus only after this.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    static const char flag[] = "--write-seeds=";
    unsetenv("FERRY_TOKEN");
    ferry_log_set_callback(check_log_line, NULL);
    for (int index = 1; index < *argc; index++) {
        if (strncmp((*argv)[index], flag, strlen(flag)) == 0) {
            seed_folder = (*argv)[index] + strlen(flag);
            fuzz_make_seeds();
        }
    }
    return 0;
}

void seed_save(stream *seed) {
    static int count;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/seed-%d", seed_folder, count++);
    FILE *file = fopen(path, "wb");
    require(file);
    require(fwrite(seed->bytes, 1, seed->size_bytes, file) == seed->size_bytes);
    require(fclose(file) == 0);
    stream_clear(seed);
}

void take_bytes(fuzz_input *input, void *out, size_t size_bytes) {
    size_t taken = FERRY_MIN(size_bytes, input->size_bytes);
    memcpy(out, input->bytes, taken);
    memset((uint8_t *)out + taken, 0, size_bytes - taken);
    *input = (fuzz_input){input->bytes + taken, input->size_bytes - taken};
}

uint64_t take_number(fuzz_input *input, size_t size_bytes) {
    uint64_t number = 0;
    take_bytes(input, &number, size_bytes);
    return number;
}

void put_number(stream *seed, uint64_t number, size_t size_bytes) {
    stream_add(seed, &number, size_bytes);
}

stream take_blob(fuzz_input *input) {
    size_t given_bytes = take_number(input, 2);
    size_t zero_bytes = take_number(input, 1) * KIB;
    given_bytes = FERRY_MIN(given_bytes, input->size_bytes);
    // Exactly the size, so that ASan sees a read of one byte more.
    stream blob = {calloc(given_bytes + zero_bytes ?: 1, 1), given_bytes + zero_bytes};
    require(blob.bytes);
    take_bytes(input, blob.bytes, given_bytes);
    return blob;
}

void put_blob(stream *seed, const void *bytes, size_t size_bytes) {
    size_t zero_bytes = 0;
    while (zero_bytes < size_bytes && ((const uint8_t *)bytes)[size_bytes - zero_bytes - 1] == 0) {
        zero_bytes++;
    }
    size_t zero_kib = FERRY_MIN(zero_bytes / KIB, UINT8_MAX);
    size_t given_bytes = size_bytes - zero_kib * KIB;
    require(given_bytes <= UINT16_MAX);
    put_number(seed, given_bytes, 2);
    put_number(seed, zero_kib, 1);
    stream_add(seed, bytes, given_bytes);
}

stream encoding_of(const ferry_value *value) {
    ferry_extent extent;
    require(value);
    require_ok(ferry_value_measure(value, &extent, NULL));
    stream encoding = {malloc(extent.size_bytes), extent.size_bytes};
    require(encoding.bytes);
    ferry_value_encode(value, encoding.bytes, NULL);
    return encoding;
}

void put_value(stream *seed, ferry_value *value) {
    stream encoding = encoding_of(value);
    put_blob(seed, encoding.bytes, encoding.size_bytes);
    stream_clear(&encoding);
    ferry_value_release(value);
}

ferry_value *zeros_create(size_t rows, size_t row_bytes) {
    ferry_value *tensor =
        ferry_tensor_create(FERRY_DTYPE_UINT8, SHAPE((int64_t)rows, (int64_t)row_bytes), NULL);
    require(tensor);
    memset(ferry_tensor_data(tensor), 0, rows * row_bytes);
    return tensor;
}

#include "service/trajectory/compression.h"

#ifdef FERRY_HAS_ZSTD

#include <pthread.h>
#include <zstd.h>
#include <zstd_errors.h>

// Higher levels gain little on frames, and a writer pays for them at every step.
#define LEVEL 1

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t compressor_key;
static pthread_key_t decompressor_key;
static bool has_keys;

static void free_compressor(void *context) {
    ZSTD_freeCCtx(context);
}

static void free_decompressor(void *context) {
    ZSTD_freeDCtx(context);
}

static void create_keys(void) {
    has_keys = pthread_key_create(&compressor_key, free_compressor) == 0 &&
               pthread_key_create(&decompressor_key, free_decompressor) == 0;
}

// NULL without memory.
static void *context_of_thread(bool compresses) {
    pthread_once(&once, create_keys);
    if (!has_keys) {
        return NULL;
    }
    pthread_key_t key = compresses ? compressor_key : decompressor_key;
    void *context = pthread_getspecific(key);
    if (!context) {
        context = compresses ? (void *)ZSTD_createCCtx() : (void *)ZSTD_createDCtx();
        if (pthread_setspecific(key, context) != 0) {
            (compresses ? free_compressor : free_decompressor)(context);
            return NULL;
        }
    }
    return context;
}

bool ferry_can_compress(void) {
    return true;
}

size_t ferry_compress(const void *data, size_t size_bytes, void *out, size_t room_bytes) {
    ZSTD_CCtx *context = context_of_thread(true);
    size_t written =
        context ? ZSTD_compressCCtx(context, out, room_bytes, data, size_bytes, LEVEL) : 0;
    return ZSTD_isError(written) ? 0 : written;
}

ferry_status ferry_decompress(const void *data, size_t size_bytes, void *out, size_t out_bytes,
                              ferry_error *error) {
    ZSTD_DCtx *context = context_of_thread(false);
    if (!context) {
        return ferry_fail_memory(error, "decompressing steps");
    }
    size_t written = ZSTD_decompressDCtx(context, out, out_bytes, data, size_bytes);
    if (written == out_bytes) {
        return FERRY_OK;
    }
    if (ZSTD_isError(written) && ZSTD_getErrorCode(written) != ZSTD_error_dstSize_tooSmall) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a compressed run is damaged: %s",
                          ZSTD_getErrorName(written));
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                      "a compressed run expands to %s than the %zu bytes of its steps",
                      ZSTD_isError(written) ? "more" : "less", out_bytes);
}

#else

bool ferry_can_compress(void) {
    return false;
}

size_t ferry_compress(const void *data, size_t size_bytes, void *out, size_t room_bytes) {
    return 0;
}

ferry_status ferry_decompress(const void *data, size_t size_bytes, void *out, size_t out_bytes,
                              ferry_error *error) {
    return ferry_fail(error, FERRY_UNIMPLEMENTED,
                      "these steps are compressed, and this build has no zstd; install its headers "
                      "(Debian's libzstd-dev) and build again");
}

#endif

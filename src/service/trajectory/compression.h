// zstd, where the build has it. Each thread has its own contexts, which go with it.
#ifndef FERRY_SERVICE_TRAJECTORY_COMPRESSION_H
#define FERRY_SERVICE_TRAJECTORY_COMPRESSION_H

#include "base/common.h"

bool ferry_can_compress(void);

// Returns the bytes that it wrote, or 0 if `room_bytes` are too few or it cannot compress.
size_t ferry_compress(const void *data, size_t size_bytes, void *out, size_t room_bytes);

// FERRY_INVALID_ARGUMENT unless `data` expands to exactly `out_bytes`.
ferry_status ferry_decompress(const void *data, size_t size_bytes, void *out, size_t out_bytes,
                              ferry_error *error);

#endif

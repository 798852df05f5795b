// The parts of the DLPack ABI, major version 1, that reading a tensor needs.
#ifndef DLPACK_H
#define DLPACK_H

#include <stdint.h>

enum {
    DLPACK_MAJOR_VERSION = 1
};

// The devices whose memory the CPU can read.
enum {
    DLPACK_CPU = 1,
    DLPACK_CUDA_HOST = 3,
    DLPACK_ROCM_HOST = 11
};

enum {
    DLPACK_INT = 0,
    DLPACK_UINT = 1,
    DLPACK_FLOAT = 2,
    DLPACK_BFLOAT = 4,
    DLPACK_COMPLEX = 5,
    DLPACK_BOOL = 6
};

// What a capsule named "dltensor" starts with.
typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides; // In elements. NULL means row-major.
    uint64_t offset_bytes;
} dlpack_tensor;

// What a capsule named "dltensor_versioned" holds.
typedef struct dlpack_versioned {
    uint32_t major_version;
    uint32_t minor_version;
    void *manager;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

#endif

// The part of ONNX Runtime's C API that we use, since its wheel has the library but no header.
//
// Its table of functions only ever grows at the end, so a slot keeps its place in every release.
// scripts/check-onnxruntime-api holds this file to the real header: places, types and constants.
#ifndef FERRY_COMPUTE_ENGINE_ORT_API_H
#define FERRY_COMPUTE_ENGINE_ORT_API_H

#include <stddef.h>
#include <stdint.h>

// The table that we ask for, which has all that is declared here.
#define FERRY_ORT_API_VERSION 21

// The oldest release, 1.32, as in pyproject.toml. Before it, Max, Min, Clip, Sign and their
// reductions misorder large int64s, and an empty MatMul gives memory that nothing has written.
#define FERRY_ORT_OLDEST_MINOR 32

// Name and number.
#define FERRY_ORT_CONSTANTS(X)                                                                     \
    X(ORT_NOT_IMPLEMENTED, 9)                                                                      \
    X(ORT_EP_FAIL, 11)                                                                             \
    X(ORT_LOGGING_LEVEL_FATAL, 4)                                                                  \
    X(ONNX_TYPE_TENSOR, 1)                                                                         \
    X(ONNX_TYPE_SEQUENCE, 2)                                                                       \
    X(ONNX_TYPE_MAP, 3)                                                                            \
    X(OrtDeviceAllocator, 0)                                                                       \
    X(OrtMemTypeDefault, 0)

// Slot, result, name and parameters. An enumeration is `int` or `unsigned`, as the compiler has it.
#define FERRY_ORT_FUNCTIONS(X)                                                                     \
    X(1, unsigned, GetErrorCode, const OrtStatus *)                                                \
    X(2, const char *, GetErrorMessage, const OrtStatus *)                                         \
    X(6, OrtStatus *, DisableTelemetryEvents, const OrtEnv *)                                      \
    X(7, OrtStatus *, CreateSession, const OrtEnv *, const char *, const OrtSessionOptions *,      \
      OrtSession **)                                                                               \
    X(8, OrtStatus *, CreateSessionFromArray, const OrtEnv *, const void *, size_t,                \
      const OrtSessionOptions *, OrtSession **)                                                    \
    X(9, OrtStatus *, Run, OrtSession *, const OrtRunOptions *, const char *const *,               \
      const OrtValue *const *, size_t, const char *const *, size_t, OrtValue **)                   \
    X(10, OrtStatus *, CreateSessionOptions, OrtSessionOptions **)                                 \
    X(17, OrtStatus *, DisableMemPattern, OrtSessionOptions *)                                     \
    X(22, OrtStatus *, SetSessionLogSeverityLevel, OrtSessionOptions *, int)                       \
    X(39, OrtStatus *, CreateRunOptions, OrtRunOptions **)                                         \
    X(46, OrtStatus *, RunOptionsSetTerminate, OrtRunOptions *)                                    \
    X(48, OrtStatus *, CreateTensorAsOrtValue, OrtAllocator *, const int64_t *, size_t, unsigned,  \
      OrtValue **)                                                                                 \
    X(49, OrtStatus *, CreateTensorWithDataAsOrtValue, const OrtMemoryInfo *, void *, size_t,      \
      const int64_t *, size_t, unsigned, OrtValue **)                                              \
    X(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **)                                  \
    X(53, OrtStatus *, GetStringTensorDataLength, const OrtValue *, size_t *)                      \
    X(54, OrtStatus *, GetStringTensorContent, const OrtValue *, void *, size_t, size_t *, size_t) \
    X(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *, unsigned *)        \
    X(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *)            \
    X(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t)        \
    X(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **)      \
    X(67, OrtStatus *, GetValueType, const OrtValue *, unsigned *)                                 \
    X(69, OrtStatus *, CreateCpuMemoryInfo, int, int, OrtMemoryInfo **)                            \
    X(78, OrtStatus *, GetAllocatorWithDefaultOptions, OrtAllocator **)                            \
    X(80, OrtStatus *, GetValue, const OrtValue *, int, OrtAllocator *, OrtValue **)               \
    X(81, OrtStatus *, GetValueCount, const OrtValue *, size_t *)                                  \
    X(82, OrtStatus *, CreateValue, const OrtValue *const *, size_t, unsigned, OrtValue **)        \
    X(93, void, ReleaseStatus, OrtStatus *)                                                        \
    X(95, void, ReleaseSession, OrtSession *)                                                      \
    X(96, void, ReleaseValue, OrtValue *)                                                          \
    X(97, void, ReleaseRunOptions, OrtRunOptions *)                                                \
    X(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *)                        \
    X(100, void, ReleaseSessionOptions, OrtSessionOptions *)                                       \
    X(119, OrtStatus *, CreateEnvWithGlobalThreadPools, unsigned, const char *,                    \
      const OrtThreadingOptions *, OrtEnv **)                                                      \
    X(120, OrtStatus *, DisablePerSessionThreads, OrtSessionOptions *)                             \
    X(121, OrtStatus *, CreateThreadingOptions, OrtThreadingOptions **)                            \
    X(122, void, ReleaseThreadingOptions, OrtThreadingOptions *)                                   \
    X(125, OrtStatus *, GetAvailableProviders, char ***, int *)                                    \
    X(126, OrtStatus *, ReleaseAvailableProviders, char **, int)                                   \
    X(130, OrtStatus *, AddSessionConfigEntry, OrtSessionOptions *, const char *, const char *)    \
    X(147, OrtStatus *, SetGlobalIntraOpNumThreads, OrtThreadingOptions *, int)                    \
    X(148, OrtStatus *, SetGlobalInterOpNumThreads, OrtThreadingOptions *, int)                    \
    X(149, OrtStatus *, SetGlobalSpinControl, OrtThreadingOptions *, int)                          \
    X(176, OrtStatus *, RegisterAllocator, OrtEnv *, OrtAllocator *)                               \
    X(177, OrtStatus *, UnregisterAllocator, OrtEnv *, const OrtMemoryInfo *)                      \
    X(192, OrtStatus *, HasValue, const OrtValue *, int *)                                         \
    X(204, OrtStatus *, SessionOptionsAppendExecutionProvider_CUDA_V2, OrtSessionOptions *,        \
      const OrtCUDAProviderOptionsV2 *)                                                            \
    X(205, OrtStatus *, CreateCUDAProviderOptions, OrtCUDAProviderOptionsV2 **)                    \
    X(206, OrtStatus *, UpdateCUDAProviderOptions, OrtCUDAProviderOptionsV2 *,                     \
      const char *const *, const char *const *, size_t)                                            \
    X(208, void, ReleaseCUDAProviderOptions, OrtCUDAProviderOptionsV2 *)                           \
    X(252, OrtStatus *, GetResizedStringTensorElementBuffer, OrtValue *, size_t, size_t, char **)

typedef struct OrtAllocator OrtAllocator;
typedef struct OrtCUDAProviderOptionsV2 OrtCUDAProviderOptionsV2;
typedef struct OrtEnv OrtEnv;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtSession OrtSession;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtThreadingOptions OrtThreadingOptions;
typedef struct OrtValue OrtValue;

enum {
#define FERRY_ORT_ENUMERATOR(name, number) FERRY_##name = (number),
    FERRY_ORT_CONSTANTS(FERRY_ORT_ENUMERATOR)
#undef FERRY_ORT_ENUMERATOR
};

typedef struct ferry_ort_api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator.
#define FERRY_ORT_MEMBER(slot, result, name, ...) result (*name)(__VA_ARGS__);
    FERRY_ORT_FUNCTIONS(FERRY_ORT_MEMBER)
#undef FERRY_ORT_MEMBER
} ferry_ort_api;

// An OrtAllocator, as far as FERRY_ORT_API_VERSION has it.
typedef struct ferry_ort_allocator {
    uint32_t version;
    void *(*Alloc)(OrtAllocator *self, size_t size_bytes);
    void (*Free)(OrtAllocator *self, void *data);
    const OrtMemoryInfo *(*Info)(const OrtAllocator *self);
    void *(*Reserve)(OrtAllocator *self, size_t size_bytes);
} ferry_ort_allocator;

// What the library's `OrtGetApiBase` returns.
typedef struct ferry_ort_api_base {
    const void *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ferry_ort_api_base;

#endif

// Ways to echo bytes in C. A process uses one link once, and ends on any failure.
#ifndef FERRY_BENCH_LINK_H
#define FERRY_BENCH_LINK_H

#include <stddef.h>

typedef struct bench_link {
    const char *name;
    // Calls `bench_answer` with its address, and serves. May put files in `directory`.
    void (*serve)(const char *directory, size_t size_bytes);
    void (*connect)(const char *address, size_t size_bytes);
    // Returns the reply's bytes, which live until the next call.
    const void *(*call)(const void *request, size_t size_bytes);
} bench_link;

extern const bench_link bench_link_ferry;
extern const bench_link bench_link_unix;
extern const bench_link bench_link_tcp;
extern const bench_link bench_link_tls;
extern const bench_link bench_link_memcpy;

// Sends the parent a string, which must need no escapes in JSON.
void bench_answer(const char *text);

// Memory whose pages are all present, and huge where the kernel allows, as NumPy's are.
void *bench_warm_buffer(size_t size_bytes);

#endif

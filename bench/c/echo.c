// The server and the client of a timed echo. They speak the protocol of ../processes.py, and the
// client times calls as `time_calls` in ../loads.py does.
#include "link.h"

#include <err.h>
#include <ferry/ferry.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

// A round ends early once it has timed this many blocks.
#define MAX_BLOCKS ((size_t)1 << 20)

typedef struct client {
    const bench_link *link;
    size_t size_bytes;
    size_t block;            // Calls for each reading of the clock.
    unsigned char *requests; // Two blocks of distinct requests, which take turns.
    size_t blocks_sent;
    int64_t *times_ns;
} client;

void bench_answer(const char *text) {
    printf("\"%s\"\n", text);
}

void *bench_warm_buffer(size_t size_bytes) {
    void *data = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        err(EXIT_FAILURE, "cannot map %zu bytes", size_bytes);
    }
    (void)madvise(data, size_bytes, MADV_HUGEPAGE);
    return memset(data, 0, size_bytes);
}

static unsigned char *make_requests(size_t total_bytes) {
    uint32_t *words = bench_warm_buffer(total_bytes);
    for (size_t i = 0; i < total_bytes / sizeof *words; i++) {
        words[i] = (uint32_t)i;
    }
    return (unsigned char *)words;
}

static int64_t time_block(client *self) {
    size_t size_bytes = self->size_bytes;
    size_t block_bytes = self->block * size_bytes;
    const unsigned char *first = self->requests + (self->blocks_sent++ % 2) * block_bytes;
    const unsigned char *last = first + block_bytes - size_bytes;

    int64_t start_ns = ferry_now_ns();
    for (const unsigned char *request = first; request < last; request += size_bytes) {
        self->link->call(request, size_bytes);
    }
    const void *reply = self->link->call(last, size_bytes);
    int64_t elapsed_ns = ferry_now_ns() - start_ns;

    if (memcmp(reply, last, size_bytes) != 0) {
        errx(EXIT_FAILURE, "%s gave a wrong reply", self->link->name);
    }
    return elapsed_ns;
}

static int compare_times(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left;
    int64_t b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static double median_call_seconds(client *self, double seconds) {
    int64_t end_ns = ferry_deadline_after((int64_t)(seconds * FERRY_SECOND));
    size_t count = 0;
    do {
        self->times_ns[count++] = time_block(self);
    } while (count < MAX_BLOCKS && ferry_now_ns() < end_ns);
    qsort(self->times_ns, count, sizeof *self->times_ns, compare_times);
    int64_t middle_two_ns = self->times_ns[(count - 1) / 2] + self->times_ns[count / 2];
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.TaintedDiv): `parse_count` refuses zero.
    return (double)middle_two_ns / 2 / FERRY_SECOND / (double)self->block;
}

static void run_client(const bench_link *link, size_t size_bytes, const char *address,
                       size_t block) {
    client self = {
        .link = link,
        .size_bytes = size_bytes,
        .block = block,
        .requests = make_requests(2 * block * size_bytes),
        .times_ns = bench_warm_buffer(MAX_BLOCKS * sizeof(int64_t)),
    };
    link->connect(address, size_bytes);
    bench_answer("ready");
    char order[64];
    while (fgets(order, sizeof order, stdin)) {
        printf("%.6e\n", median_call_seconds(&self, strtod(order, NULL)));
    }
}

static const bench_link *find_link(const char *name) {
    const bench_link *links[] = {&bench_link_ferry, &bench_link_unix, &bench_link_tcp,
                                 &bench_link_tls, &bench_link_memcpy};
    for (size_t i = 0; i < sizeof links / sizeof links[0]; i++) {
        if (strcmp(links[i]->name, name) == 0) {
            return links[i];
        }
    }
    errx(EXIT_FAILURE, "no link named %s", name);
}

static size_t parse_count(const char *text) {
    char *end = NULL;
    long count = strtol(text, &end, 10);
    if (count <= 0 || count > INT32_MAX || *end != '\0') {
        errx(EXIT_FAILURE, "%s is not a number from 1 to %d", text, INT32_MAX);
    }
    return (size_t)count;
}

int main(int argc, char **argv) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setlinebuf(stdout);
    if (argc == 5 && strcmp(argv[3], "serve") == 0) {
        find_link(argv[1])->serve(argv[4], parse_count(argv[2]));
    } else if (argc == 6 && strcmp(argv[3], "call") == 0) {
        run_client(find_link(argv[1]), parse_count(argv[2]), argv[4], parse_count(argv[5]));
    } else {
        errx(EXIT_FAILURE, "arguments: LINK BYTES (serve DIRECTORY | call ADDRESS BLOCK)");
    }
    return EXIT_SUCCESS;
}

// A method whose streams are made in steps. Its argument is how many numbers to send, from 0.
#ifndef FERRY_TESTS_COUNTING_H
#define FERRY_TESTS_COUNTING_H

#include "support.h"

#include <stdatomic.h>

// In place of a count. Any other that is negative never ends.
enum {
    COUNTING_BAD_START = -2,
    COUNTING_BAD_STEP = -3
};

typedef struct counting {
    atomic_int open; // States that were not dropped yet.
    atomic_int sent;
    atomic_size_t largest_step;
    counter dropped;
} counting;

ferry_status counting_bind(ferry_server *server, const char *name, counting *counts,
                           size_t batch_size, ferry_error *error);

#endif

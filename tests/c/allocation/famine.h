// Makes one allocation fail: of memory, a mapping, a thread or a descriptor. The linker sends all
// of the library's through here.
#ifndef FERRY_TESTS_FAMINE_H
#define FERRY_TESTS_FAMINE_H

#include "support.h"

// The `nth` allocation from now, on any thread, fails. The first is 1.
void famine_begin(int64_t nth);

// Both return whether it came to that allocation.
bool famine_has_struck(void);
bool famine_end(void);

// Evaluates to a value that the test makes for itself, and whose allocations do not count.
#define SPARED(value) (famine_spare(), famine_unspare(value))
void famine_spare(void);
ferry_value *famine_unspare(ferry_value *value);

// What is allocated now.
typedef struct holdings {
    int64_t blocks;
    int64_t mappings;
    int64_t descriptors;
} holdings;

holdings famine_holdings(void);

// How many different calls in the code have had an allocation fail.
size_t famine_site_count(void);

// Prints the call whose allocation failed last, as addr2line takes it.
void famine_print_site(void);

#endif

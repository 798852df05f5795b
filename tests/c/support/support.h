// What every C test uses. Assertions work only on the main thread of the main process.
//
// A program that uses the rig takes a link and a pattern: test_calls tcp4 '*deadline*'
#ifndef FERRY_TESTS_SUPPORT_H
#define FERRY_TESTS_SUPPORT_H

#include <ferry/ferry.h>

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

// cmocka does not tell the analyzer that a failed assertion never returns.
#ifdef __clang_analyzer__
#undef assert_true
#undef assert_non_null
#define assert_true(condition) ((condition) ? (void)0 : abort())
#define assert_non_null(pointer) assert_true(pointer)
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

// How long a test waits for what must happen, and for what must not.
#define PATIENCE_NS (30 * FERRY_SECOND)
#define MOMENT_NS (30 * FERRY_MILLISECOND)

static inline int64_t patiently(void) {
    return ferry_deadline_after(PATIENCE_NS);
}

static inline int64_t in_a_moment(void) {
    return ferry_deadline_after(MOMENT_NS);
}

// The main thread passes this to the library, so that a failed assertion can show the message.
extern ferry_error last_error;

#define assert_ok(status) assert_status(status, FERRY_OK)
#define assert_status(status, expected) check_status(status, expected, __FILE__, __LINE__)
#define assert_mentions(text) check_mentions(text, __FILE__, __LINE__)
void check_status(ferry_status status, ferry_status expected, const char *file, int line);
void check_mentions(const char *text, const char *file, int line);

// Takes over `expected`.
#define assert_value(value, expected) check_value(value, expected, __FILE__, __LINE__)
void check_value(const ferry_value *value, ferry_value *expected, const char *file, int line);

// Short constructors. TENSOR is int32: TENSOR(SHAPE(2, 1), 7, 8).
#define INT(number) ferry_int_create(number)
#define TEXT(text) ferry_string_create(text)
#define SHAPE(...) LENGTH(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})
#define TENSOR(shape, ...) ferry_tensor_create(FERRY_DTYPE_INT32, shape, (int32_t[]){__VA_ARGS__})
#define VECTOR(...) TENSOR(SHAPE(LENGTH(((int32_t[]){__VA_ARGS__}))), __VA_ARGS__)

// A tensor of strings: STRINGS(SHAPE(2), "a", "bc").
#define STRINGS(shape, ...)                                                                        \
    texts_create(FERRY_DTYPE_STRING, shape, (const char *[]){__VA_ARGS__, NULL})
ferry_value *texts_create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                          const char *const *texts);

// None inside `depth` lists.
ferry_value *nested_lists_create(int depth);

// Forks once the other threads sleep. ASan's allocator takes no care of a fork, so a child would
// inherit a lock that one of them held in there.
pid_t fork_at_rest(void);

// A number that threads raise and wait on.
typedef struct counter {
    pthread_mutex_t mutex;
    pthread_cond_t raised;
    int64_t count;
} counter;

#define COUNTER_INIT {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}

void counter_raise(counter *self);
int64_t counter_get(counter *self);

// Whether the count reached `least` before patience ran out.
bool counter_await(counter *self, int64_t least);

// A thread that reports to the main one. `run` returns how it went.
typedef struct task {
    ferry_status (*run)(struct task *self, ferry_error *error);
    void *context;
    int number;
    pthread_t thread;
    ferry_status status;
    ferry_error error;
} task;

void task_start(task *self);

// Leaves the task's error in `last_error`.
ferry_status task_join(task *self);

// Runs `count` numbered tasks at once, and asserts that all succeed.
void run_tasks(int count, ferry_status (*run)(task *, ferry_error *), void *context);

#endif

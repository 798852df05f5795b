#include "support.h"

#include <glob.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

ferry_error last_error;

void check_status(ferry_status status, ferry_status expected, const char *file, int line) {
    if (status != expected) {
        print_error("expected %s, got %s: %s\n", ferry_status_name(expected),
                    ferry_status_name(status), status == FERRY_OK ? "" : last_error.message);
        _fail(file, line);
    }
}

void check_mentions(const char *text, const char *file, int line) {
    if (!strstr(last_error.message, text)) {
        print_error("\"%s\" does not mention \"%s\"\n", last_error.message, text);
        _fail(file, line);
    }
}

void check_value(const ferry_value *value, ferry_value *expected, const char *file, int line) {
    bool is_equal = value && expected && ferry_value_equal(value, expected);
    ferry_value_release(expected);
    if (!is_equal) {
        print_error("the value is %s\n", value ? "not the expected one" : "NULL");
        _fail(file, line);
    }
}

ferry_value *texts_create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                          const char *const *texts) {
    ferry_text entries[16];
    for (size_t index = 0; index < LENGTH(entries) && texts[index]; index++) {
        entries[index] = (ferry_text){texts[index], strlen(texts[index])};
    }
    return ferry_text_tensor_create(dtype, rank, shape, entries);
}

ferry_value *nested_lists_create(int depth) {
    ferry_value *value = ferry_none_create();
    for (int i = 0; i < depth; i++) {
        value = FERRY_LIST(value);
    }
    return value;
}

void counter_raise(counter *self) {
    pthread_mutex_lock(&self->mutex);
    self->count++;
    pthread_cond_broadcast(&self->raised);
    pthread_mutex_unlock(&self->mutex);
}

int64_t counter_get(counter *self) {
    pthread_mutex_lock(&self->mutex);
    int64_t count = self->count;
    pthread_mutex_unlock(&self->mutex);
    return count;
}

bool counter_await(counter *self, int64_t least) {
    struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_NS / FERRY_SECOND};
    pthread_mutex_lock(&self->mutex);
    int failure = 0;
    while (self->count < least && !failure) {
        failure = pthread_cond_timedwait(&self->raised, &self->mutex, &deadline);
    }
    bool is_reached = self->count >= least;
    pthread_mutex_unlock(&self->mutex);
    return is_reached;
}

static void *task_main(void *context) {
    task *self = context;
    self->status = self->run(self, &self->error);
    return NULL;
}

void task_start(task *self) {
    assert_int_equal(pthread_create(&self->thread, NULL, task_main, self), 0);
}

ferry_status task_join(task *self) {
    assert_int_equal(pthread_join(self->thread, NULL), 0);
    if (self->status != FERRY_OK) {
        last_error = self->error;
    }
    return self->status;
}

void run_tasks(int count, ferry_status (*run)(task *, ferry_error *), void *context) {
    task tasks[32];
    assert_in_range(count, 1, LENGTH(tasks));
    for (int i = 0; i < count; i++) {
        tasks[i] = (task){.run = run, .context = context, .number = i};
        task_start(&tasks[i]);
    }
    ferry_status status = FERRY_OK;
    for (int i = 0; i < count; i++) {
        if (task_join(&tasks[i]) != FERRY_OK) {
            status = tasks[i].status;
        }
    }
    assert_ok(status);
}

static size_t count_awake_threads(void) {
    glob_t threads = {0};
    assert_int_equal(glob("/proc/self/task/*/stat", 0, NULL, &threads), 0);
    size_t count = 0;
    for (size_t index = 0; index < threads.gl_pathc; index++) {
        FILE *file = fopen(threads.gl_pathv[index], "r");
        if (file) {
            char state;
            count += fscanf(file, "%*s (%*[^)]) %c", &state) == 1 && state != 'S';
            fclose(file);
        }
    }
    globfree(&threads);
    return count;
}

pid_t fork_at_rest(void) {
    for (int look = 0; look < 1000 && count_awake_threads() > 1; look++) {
        usleep(1000);
    }
    return fork();
}

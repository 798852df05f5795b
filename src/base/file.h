// Regular files, and replacing one whole or not at all. Nothing here wants the lock held.
#ifndef FERRY_BASE_FILE_H
#define FERRY_BASE_FILE_H

#include "base/fork.h"

#include <limits.h>

// "cannot `verb` `path`: <errno's text>", with the code that ferry/file.h gives the cause.
ferry_status ferry_fail_file(ferry_error *error, const char *verb, const char *path);

// Opens a regular file for reading. The caller closes `*out_fd` unless it is negative.
FERRY_UNLOCKED ferry_status ferry_file_open(const char *path, int *out_fd, uint64_t *out_size_bytes,
                                            ferry_error *error);

// A file that is being written beside the one that it will replace.
typedef struct ferry_draft {
    const char *path; // As it was given.
    ferry_fork_hook fork_hook;
    int folder_fd;
    int fd;
    char name[NAME_MAX + 1];
    char draft_name[NAME_MAX + 1];
} ferry_draft;

// Also removes a draft that a killed process left. `ferry_draft_close` follows, on failure too.
FERRY_UNLOCKED ferry_status ferry_draft_open(ferry_draft *draft, const char *path,
                                             ferry_error *error);
FERRY_UNLOCKED ferry_status ferry_draft_write(ferry_draft *draft, const void *data,
                                              size_t size_bytes, ferry_error *error);

// Puts the draft on the disk, and in the file's place.
FERRY_UNLOCKED ferry_status ferry_draft_commit(ferry_draft *draft, ferry_error *error);

// Removes the draft unless it was committed.
void ferry_draft_close(ferry_draft *draft);

#endif

// Values in files. docs/files.md has the format.
//
// Saving and loading block, so they are not for inline methods or callbacks. They end early at
// their deadline or on an interrupt. Their other failures, which replay files share:
//
//     FERRY_NOT_FOUND            the file, or the folder to save in, is missing
//     FERRY_PERMISSION_DENIED    the process may not read or write there
//     FERRY_RESOURCE_EXHAUSTED   the disk or memory is full
//     FERRY_DATA_LOSS            the file is damaged, or is not one of ours
//     FERRY_INVALID_ARGUMENT     the path is no regular file, or holds the other kind
//     FERRY_FAILED_PRECONDITION  a newer version wrote it, or the system gave another error
#ifndef FERRY_FILE_H
#define FERRY_FILE_H

#include "ferry/value.h"

FERRY_BEGIN_DECLS

// Replaces the file at `path` whole or not at all, and returns once it is on the disk. `value`
// holds no handles or specs, and its tensors must not change meanwhile.
FERRY_API ferry_status ferry_value_save(const ferry_value *value, const char *path,
                                        int64_t deadline_ns, ferry_error *error);

// On FERRY_OK the caller owns `*out_value`.
FERRY_API ferry_status ferry_value_load(const char *path, int64_t deadline_ns,
                                        ferry_value **out_value, ferry_error *error);

FERRY_END_DECLS

#endif

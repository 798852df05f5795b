// Anonymous files that are safe to share: they cannot shrink under a mapping.
#ifndef FERRY_NET_MEMFD_H
#define FERRY_NET_MEMFD_H

#include "base/common.h"

// Makes and maps a zeroed file. With `is_read_only`, this mapping is the only one that can write.
// Returns NULL on failure, with errno set.
void *ferry_memfd_create(const char *name, size_t size_bytes, bool is_read_only, int *out_fd);

// Maps a peer's file, after checking its size and seal. Returns NULL on failure.
void *ferry_memfd_map(int fd, size_t size_bytes, bool is_read_only);

#endif

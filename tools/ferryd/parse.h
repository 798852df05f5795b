// The values of flags, as people type them. These may change `text`, and exit after a mistake.
#ifndef FERRYD_PARSE_H
#define FERRYD_PARSE_H

#include <ferry/ferry.h>

#define MAX_TOKEN_BYTES 4096

// In place.
char *trim(char *text);

// `flag` is its long name, for the message.
size_t parse_count(const char *flag, char *text);
int64_t parse_seconds(const char *flag, char *text); // In nanoseconds.

// K and KiB are 1,024 bytes, and KB is 1,000.
uint64_t parse_size(const char *flag, char *text, double least);

ferry_collate parse_collate(char *text);

// The token lies in `buffer`.
const char *read_token(const char *path, char buffer[MAX_TOKEN_BYTES + 1]);

#endif

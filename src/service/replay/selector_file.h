// A selector in the file of either replay buffer. docs/files.md has the format.
#ifndef FERRY_SERVICE_REPLAY_SELECTOR_FILE_H
#define FERRY_SERVICE_REPLAY_SELECTOR_FILE_H

#include "service/replay/selector.h"
#include "value/file/stream.h"

// Where a head has the two values that are the buffer's own.
enum {
    FERRY_HEAD_FIRST_OWN = 8,
    FERRY_HEAD_SECOND_OWN
};

// The value that a file begins with. Takes over the last two. NULL without memory.
ferry_value *ferry_selector_create_head(const ferry_selector_state *state, ferry_value *first_own,
                                        ferry_value *second_own);

// Whether the head is well formed, and says what a selector can come to.
bool ferry_selector_parse_head(const ferry_value *head, ferry_selector_state *out_state);

// The entries as a file has them, oldest first. NULL without memory.
ferry_buffer *ferry_selector_copy_entries(const ferry_selector *selector);

// Reads and checks those. `ferry_selector_finish_loading` follows if the file is sound.
void ferry_selector_read_entries(ferry_file_reader *reader, ferry_selector *selector);

#endif

// A setting that a flag, or an entry of the configuration file, gives as text.
#ifndef FERRYD_FLAG_H
#define FERRYD_FLAG_H

#include <ferry/ferry.h>

// The one pointer that is set says how the text is read, and where its value goes.
typedef struct flag {
    const char *name;
    char letter;  // Its short form, or 0.
    bool *is_set; // This and the next take no text.
    ferry_toggle *turns_off;
    const char **text;
    size_t *count;
    int64_t *duration_ns;
    int64_t *limit_ns; // A duration above 0.
    uint64_t *size_bytes;
    bool may_be_zero; // For a size.
    ferry_collate *collate;
    const ferry_value **value;
    const ferry_value **numbers; // A value that is a list even if it has one entry.
    const ferry_value **names;   // The same, whose entries stay text.
} flag;

static inline bool flag_takes_text(const flag *self) {
    return self->text || self->count || self->duration_ns || self->limit_ns || self->size_bytes ||
           self->collate || self->value || self->numbers || self->names;
}

// Exits after a mistake, whose message begins with `label`. `text` may be changed, and must last.
// NULL restores the default.
void flag_store(const flag *self, const char *label, char *text);

#endif

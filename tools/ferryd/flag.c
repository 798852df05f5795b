#include "flag.h"

#include "parse.h"
#include "say.h"

void flag_store(const flag *self, const char *label, char *text) {
    if (self->is_set) {
        *self->is_set = true;
    } else if (self->turns_off) {
        *self->turns_off = FERRY_TOGGLE_OFF;
    } else if (self->text) {
        *self->text = text;
    } else if (self->count) {
        *self->count = text ? parse_count(label, text) : 0;
    } else if (self->duration_ns) {
        *self->duration_ns = text ? parse_seconds(label, text) : 0;
    } else if (self->limit_ns) {
        *self->limit_ns = text ? parse_seconds(label, text) : 0;
        if (text && *self->limit_ns == 0) {
            MISUSE("%s takes a time above 0", label);
        }
    } else if (self->size_bytes) {
        *self->size_bytes = text ? parse_size(label, text, self->may_be_zero ? 0 : 1) : 0;
    } else if (self->collate) {
        *self->collate = text ? parse_collate(label, text) : FERRY_COLLATE_STACK;
    } else if (self->value) {
        *self->value = text ? parse_value(label, text, VALUE_ANY) : NULL;
    } else if (self->numbers) {
        *self->numbers = text ? parse_value(label, text, VALUE_NUMBERS) : NULL;
    } else if (self->names) {
        *self->names = text ? parse_value(label, text, VALUE_NAMES) : NULL;
    }
}

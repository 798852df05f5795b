#include "call/parameters.h"

#include <stdio.h>

#define MAX_NAME_BYTES 64

// The longest entry, and an ellipsis after it.
#define ENTRY_BYTES (sizeof "; its parameters are optionally \"\", ..." + MAX_NAME_BYTES)

ferry_parameters_phrase ferry_parameters_phrase_of(const ferry_value *names,
                                                   const ferry_value *optional) {
    ferry_parameters_phrase phrase = {""};
    size_t size = 0;
    for (size_t index = 0; index < names->size + ferry_value_count(optional); index++) {
        const ferry_value *name =
            ferry_value_item(names, index) ?: ferry_map_key(optional, index - names->size);
        if (name->size == 0) {
            return (ferry_parameters_phrase){""};
        }
        if (size + ENTRY_BYTES > sizeof phrase.text) {
            snprintf(phrase.text + size, sizeof phrase.text - size, ", ...");
            break;
        }
        bool is_first_optional = index == names->size;
        const char *joint = index == 0          ? "; its parameters are "
                            : is_first_optional ? " and "
                                                : ", ";
        size += (size_t)snprintf(phrase.text + size, sizeof phrase.text - size, "%s%s\"%.*s\"",
                                 joint, is_first_optional ? "optionally " : "", MAX_NAME_BYTES,
                                 ferry_string_get(name, NULL));
    }
    return phrase;
}

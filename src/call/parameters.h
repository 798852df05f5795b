// The names of a method's or a computation's parameters, for the messages of calls that miss them.
#ifndef FERRY_CALL_PARAMETERS_H
#define FERRY_CALL_PARAMETERS_H

#include "value/node.h"

typedef struct ferry_parameters_phrase {
    char text[320];
} ferry_parameters_phrase;

// Such as `; its parameters are "x", "y" and optionally "gain"`, or "" if none has a name. `names`
// is a tuple, and `optional` a map or NULL.
ferry_parameters_phrase ferry_parameters_phrase_of(const ferry_value *names,
                                                   const ferry_value *optional)
    __attribute__((cold));

#endif

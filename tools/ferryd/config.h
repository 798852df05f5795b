// JSON: the file of --config, and the values of flags that are nested. These exit after a mistake,
// and in a build without Jansson.
#ifndef FERRYD_CONFIG_H
#define FERRYD_CONFIG_H

#include "model.h"
#include "parse.h"

// Jansson's version, or why there is none.
const char *config_support(void);

// Sets the options of the models that the file names, and appends those that it has targets for.
void config_read(const char *path, model **first, const model *defaults);

ferry_value *config_parse_value(const char *label, const char *text, value_form form);

#endif

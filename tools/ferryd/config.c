#include "config.h"

#include "say.h"

#ifdef FERRYD_HAS_JANSSON

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

const char *config_support(void) {
    return "Jansson " JANSSON_VERSION;
}

static ferry_value *to_value(const char *label, json_t *json, value_form form) {
    if (json_is_string(json) && form == VALUE_NUMBERS) {
        return parse_word(label, json_string_value(json), form);
    }
    if (json_is_array(json) || json_is_object(json)) {
        size_t count = json_array_size(json) + 2 * json_object_size(json);
        ferry_value **items = needed(calloc(count + 1, sizeof(ferry_value *)));
        size_t index = 0;
        const char *key = NULL;
        json_t *item = NULL;
        json_array_foreach (json, index, item) {
            items[index] = to_value(label, item, form);
        }
        json_object_foreach (json, key, item) {
            items[index++] = ferry_string_create(key);
            items[index++] = to_value(label, item, form);
        }
        ferry_value *value = json_is_array(json) ? ferry_list_create(count, items)
                                                 : ferry_map_create(count / 2, items);
        free(items);
        return value;
    }
    return json_is_string(json)    ? ferry_string_create(json_string_value(json))
           : json_is_integer(json) ? ferry_int_create(json_integer_value(json))
           : json_is_real(json)    ? ferry_float_create(json_real_value(json))
           : json_is_boolean(json) ? ferry_bool_create(json_is_true(json))
                                   : ferry_none_create();
}

ferry_value *config_parse_value(const char *label, const char *text, value_form form) {
    json_error_t error;
    json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, &error);
    if (!json) {
        MISUSE("%s is not JSON: %s", label, error.text);
    }
    ferry_value *value = needed(to_value(label, json, form));
    json_decref(json);
    return value;
}

// Whether `key`, such as "batch_size", is the name of a flag, such as "batch-size".
static bool is_named(const char *key, const char *name) {
    for (; *key && (*key == *name || (*key == '_' && *name == '-')); key++) {
        name++;
    }
    return !*key && !*name;
}

// The key of a flag that turns something off, such as "no-check-rows", takes true or false.
static const char *key_of(const flag *row) {
    return row->name + (row->turns_off ? strlen("no-") : 0);
}

static void set_option(model *self, const char *label, const char *key, json_t *json) {
    const flag flags[] = {MODEL_FLAGS(self), {"num-threads", .count = &self->method.num_threads}};
    char known[512] = "target";
    for (const flag *row = flags; row < flags + sizeof flags / sizeof *flags; row++) {
        if (!is_named(key, key_of(row))) {
            snprintf(known + strlen(known), sizeof known - strlen(known), ", %s", key_of(row));
        } else if (flag_takes_text(row)) {
            char *text = json_is_null(json)     ? NULL
                         : json_is_string(json) ? needed(strdup(json_string_value(json)))
                                                : needed(json_dumps(json, JSON_ENCODE_ANY));
            flag_store(row, label, text);
            free(text);
            return;
        } else if (!json_is_boolean(json) && !json_is_null(json)) {
            MISUSE("%s takes true or false", label);
        } else if (row->is_set) {
            *row->is_set = json_is_true(json);
            return;
        } else {
            *row->turns_off = json_is_false(json) ? FERRY_TOGGLE_OFF : FERRY_TOGGLE_DEFAULT;
            return;
        }
    }
    for (char *dash = known; (dash = strchr(dash, '-'));) {
        *dash = '_';
    }
    MISUSE("%s is no option; there are %s", label, known);
}

// A relative path starts from the file's folder.
static const char *locate(const char *file, const char *target) {
    int folder_bytes = *target == '/' ? 0 : (int)(basename(file) - file);
    char *path = NULL;
    return needed(asprintf(&path, "%.*s%s", folder_bytes, file, target) < 0 ? NULL : path);
}

static void read_entry(const char *path, const char *name, json_t *entry, model **first,
                       const model *defaults) {
    json_t *target = json_object_get(entry, "target");
    model **place = model_find(first, name);
    if (!json_is_object(entry) || (target && !json_is_string(target))) {
        MISUSE("%s: write %s as \"%s\": {\"target\": \"MODEL.onnx\", \"batch_size\": 32}", path,
               name, name);
    }
    if (*place && target) {
        MISUSE("%s: %s has a target here and on the command line", path, name);
    }
    if (!*place && !target) {
        MISUSE("%s: %s has no target, here or on the command line", path, name);
    }
    if (target) {
        *place = model_create(defaults, name);
        (*place)->path = locate(path, json_string_value(target));
    }
    if (json_is_null(json_object_get(entry, "batch_size")
                         ?: json_object_get(entry, "batch-size"))) {
        model_unbatch(*place);
    }
    const char *key = NULL;
    json_t *json = NULL;
    json_object_foreach (entry, key, json) {
        char label[1024];
        snprintf(label, sizeof label, "%s: %s.%s", path, name, key);
        if (json != target) {
            set_option(*place, label, key, json);
        }
    }
}

void config_read(const char *path, model **first, const model *defaults) {
    FILE *file = fopen(path, "re");
    char *text = NULL;
    ssize_t size = file ? getdelim(&text, &(size_t){0}, 0, file) : -1;
    if (!file || ferror(file)) {
        QUIT(EXIT_FAILURE, "cannot read %s: %s", path, strerror(errno));
    }
    fclose(file);
    if (size > 0 && text[size - 1] == 0) {
        MISUSE("%s is not UTF-8 text", path);
    }
    json_error_t error;
    json_t *json = json_loads(size > 0 ? skip_bom(text) : "", JSON_REJECT_DUPLICATES, &error);
    free(text);
    if (!json) {
        MISUSE("%s, line %d: %s", path, error.line, error.text);
    }
    if (!json_is_object(json)) {
        MISUSE("%s must map each method's name to its options", path);
    }
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (json, name, entry) {
        read_entry(path, name, entry, first, defaults);
    }
    json_decref(json);
}

#else

const char *config_support(void) {
    return "no, since Jansson was not found when this was built";
}

void config_read(const char *path, model **first, const model *defaults) {
    config_parse_value("--config", path, VALUE_ANY);
}

ferry_value *config_parse_value(const char *label, const char *text, value_form form) {
    QUIT(EXIT_FAILURE, "%s needs JSON, and this ferryd was built without Jansson", label);
}

#endif

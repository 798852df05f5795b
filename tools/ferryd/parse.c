#include "parse.h"

#include "config.h"
#include "say.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

char *trim(char *text) {
    while (isspace((unsigned char)*text)) {
        text++;
    }
    for (size_t size = strlen(text); size > 0 && isspace((unsigned char)text[size - 1]); size--) {
        text[size - 1] = 0;
    }
    return text;
}

char *skip_bom(char *text) {
    return text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
}

size_t parse_count(const char *label, char *text) {
    char *end = NULL;
    double count = strtod(trim(text), &end);
    if (*end || !(count >= 1 && count < 9e18) || count != (double)(int64_t)count) {
        MISUSE("%s takes a whole number above 0, not '%s'", label, text);
    }
    return (size_t)count;
}

int64_t parse_seconds(const char *label, char *text) {
    char *unit = NULL;
    double number = strtod(text, &unit);
    bool is_milli = strcasecmp(trim(unit), "ms") == 0;
    if (unit == text || !(number >= 0) ||
        !(is_milli || !*trim(unit) || strcasecmp(trim(unit), "s") == 0)) {
        MISUSE("%s takes seconds, such as 2 or 500ms, not '%s'", label, text);
    }
    double nanoseconds = number * (double)(is_milli ? FERRY_MILLISECOND : FERRY_SECOND);
    return nanoseconds < 9e18 ? (int64_t)nanoseconds : FERRY_FOREVER;
}

uint64_t parse_size(const char *label, char *text, double least) {
    static const char prefixes[] = "KMGT";
    char *end = NULL;
    double bytes = strtod(text, &end);
    const char *unit = trim(end);
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    unit += prefix != NULL;
    bool is_decimal = strcasecmp(unit, "B") == 0;
    for (const char *each = prefixes; prefix && each <= prefix; each++) {
        bytes *= is_decimal ? 1000 : 1024;
    }
    bool has_unit = !*unit || is_decimal || (prefix && strcasecmp(unit, "iB") == 0);
    if (end == text || !has_unit || !(bytes >= least && bytes < 9e18)) {
        MISUSE("%s takes a size, such as 512MiB, not '%s'", label, text);
    }
    return (uint64_t)bytes;
}

ferry_collate parse_collate(const char *label, char *text) {
    if (strcasecmp(trim(text), "concat") == 0) {
        return FERRY_COLLATE_CONCAT;
    }
    if (strcasecmp(trim(text), "stack") != 0) {
        MISUSE("%s takes stack or concat, not '%s'", label, text);
    }
    return FERRY_COLLATE_STACK;
}

ferry_value *parse_word(const char *label, const char *word, value_form form) {
    if (form == VALUE_NAMES) {
        return ferry_string_create(word);
    }
    if (strcasecmp(word, "none") == 0 || strcasecmp(word, "null") == 0) {
        return ferry_none_create();
    }
    if (strcasecmp(word, "true") == 0 || strcasecmp(word, "false") == 0) {
        return ferry_bool_create(tolower(*word) == 't');
    }
    char *end = NULL;
    errno = 0;
    long long integer = strtoll(word, &end, 10);
    if (end != word && !*end && errno == 0) {
        return ferry_int_create(integer);
    }
    double real = strtod(word, &end);
    if (end == word || *end) {
        MISUSE("%s has '%s', which is no number", label, word);
    }
    return ferry_float_create(real);
}

ferry_value *parse_value(const char *label, char *text, value_form form) {
    text = trim(text);
    if (*text == '{' || *text == '[') {
        return config_parse_value(label, text, form);
    }
    bool is_map = strchr(text, '=');
    if (form == VALUE_ANY && !is_map && !strchr(text, ',')) {
        return needed(parse_word(label, text, form));
    }
    ferry_value **items = needed(calloc(2 * strlen(text) + 1, sizeof(ferry_value *)));
    size_t count = 0;
    for (char *entry = NULL; (entry = strsep(&text, ","));) {
        if (!*trim(entry)) {
            continue;
        }
        if (is_map) {
            const char *key = trim(strsep(&entry, "="));
            items[count] = needed(ferry_string_create(key));
            for (size_t other = 0; other < count; other += 2) {
                entry = ferry_value_equal(items[other], items[count]) ? NULL : entry;
            }
            if (!entry) {
                MISUSE("%s needs one value for '%s', as in %s=0", label, key, key);
            }
            count++;
        }
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an entry takes at least a byte.
        items[count++] = parse_word(label, trim(entry), form);
    }
    ferry_value *value =
        is_map ? ferry_map_create(count / 2, items) : ferry_list_create(count, items);
    free(items);
    return needed(value);
}

const char *read_token(const char *path, char buffer[MAX_TOKEN_BYTES + 1]) {
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(buffer, 1, MAX_TOKEN_BYTES + 1, file) : 0;
    if (!file || ferror(file)) {
        QUIT(EXIT_FAILURE, "cannot read the token file %s: %s", path, strerror(errno));
    }
    fclose(file);
    if (size > MAX_TOKEN_BYTES) {
        QUIT(EXIT_FAILURE, "the token file %s has over %d bytes", path, MAX_TOKEN_BYTES);
    }
    buffer[size] = 0; // NOLINT(clang-analyzer-security.ArrayBound): it was just checked.
    bool is_text = strlen(buffer) == size;
    const char *token = trim(skip_bom(buffer));
    for (const char *letter = token; *letter; letter++) {
        is_text &= !iscntrl((unsigned char)*letter);
    }
    if (!is_text) {
        QUIT(EXIT_FAILURE, "the token file %s must hold one line of UTF-8 text", path);
    }
    if (!*token) { // To the library, an empty token means none.
        QUIT(EXIT_FAILURE, "the token file %s is empty", path);
    }
    return token;
}

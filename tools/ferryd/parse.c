#include "parse.h"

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

size_t parse_count(const char *flag, char *text) {
    char *end = NULL;
    errno = 0;
    long long count = strtoll(trim(text), &end, 10);
    if (errno != 0 || *end || count < 1) {
        MISUSE("--%s takes a whole number above 0, not '%s'", flag, text);
    }
    return (size_t)count;
}

int64_t parse_seconds(const char *flag, char *text) {
    char *unit = NULL;
    double number = strtod(text, &unit);
    bool is_milli = strcasecmp(trim(unit), "ms") == 0;
    if (unit == text || !(number >= 0) ||
        !(is_milli || !*trim(unit) || strcasecmp(trim(unit), "s") == 0)) {
        MISUSE("--%s takes seconds, such as 2 or 500ms, not '%s'", flag, text);
    }
    double nanoseconds = number * (double)(is_milli ? FERRY_MILLISECOND : FERRY_SECOND);
    return nanoseconds < 9e18 ? (int64_t)nanoseconds : FERRY_FOREVER;
}

uint64_t parse_size(const char *flag, char *text, double least) {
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
        MISUSE("--%s takes a size, such as 512MiB, not '%s'", flag, text);
    }
    return (uint64_t)bytes;
}

ferry_collate parse_collate(char *text) {
    if (strcasecmp(trim(text), "concat") == 0) {
        return FERRY_COLLATE_CONCAT;
    }
    if (strcasecmp(trim(text), "stack") != 0) {
        MISUSE("--collate takes stack or concat, not '%s'", text);
    }
    return FERRY_COLLATE_STACK;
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
    const char *token = trim(buffer + (strncmp(buffer, "\xef\xbb\xbf", 3) == 0 ? 3 : 0));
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

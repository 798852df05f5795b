#include "library.h"

#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Where packages are, seen from the folder above the program's. pip puts a program in PREFIX/bin,
// but one from a self-contained wheel in a folder among the packages.
#define PACKAGES "{/lib*/python3*/*-packages,}"

char *find_wheel_library(void) {
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program)) {
        return NULL;
    }
    char pattern[2 * PATH_MAX + 128];
    size_t size = 0;
    for (const char *letter = dirname(dirname(program)); *letter; letter++) {
        if (strchr("*?[{},\\", *letter)) {
            pattern[size++] = '\\';
        }
        pattern[size++] = *letter;
    }
    snprintf(pattern + size, sizeof pattern - size,
             PACKAGES "/onnxruntime/capi/libonnxruntime.so*");
    glob_t found = {0};
    char *path = glob(pattern, GLOB_BRACE, NULL, &found) == 0 ? strdup(found.gl_pathv[0]) : NULL;
    globfree(&found);
    return path;
}

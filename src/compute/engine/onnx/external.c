// Finds the files that hold a model's external data.
//
// A symbolic link may lead out of the model's folder only to where caches keep their files: beside
// the model's own real file, or, from one of Hugging Face's snapshots, into a blobs/ above it. A
// downloaded model could otherwise read any file of its user.
#include "compute/engine/onnx/onnx.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>

typedef struct resolver {
    char folder[PATH_MAX]; // Like the next, it is real and ends with a slash.
    char file_folder[PATH_MAX];
    bool has_left_folder;
    ferry_status status;
    ferry_error *error;
} resolver;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_in_blobs(const resolver *self, const char *file) {
    size_t shared = 0;
    for (size_t index = 0; file[index] && file[index] == self->folder[index]; index++) {
        shared = file[index] == '/' ? index : shared;
    }
    return starts_with(file + shared, "/blobs/") && strstr(self->folder + shared, "/snapshots/");
}

// NULL, or a phrase for what is wrong.
static const char *find_file(resolver *self, ferry_proto_span location, char *out_file) {
    char path[PATH_MAX];
    if (location.size_bytes == 0 || location.data[0] == '/') {
        return "it must be a relative path";
    }
    if (snprintf(path, sizeof path, "%s%.*s", self->folder, (int)location.size_bytes,
                 location.data) >= (int)sizeof path) {
        return strerror(ENAMETOOLONG);
    }
    if (!realpath(path, out_file)) {
        return strerror(errno);
    }
    if (starts_with(out_file, self->folder)) {
        return NULL;
    }
    self->has_left_folder = true;
    return starts_with(out_file, self->file_folder) || is_in_blobs(self, out_file)
               ? NULL
               : "it escapes the model's folder";
}

static void write_entry(void *context, ferry_proto_span entry, ferry_proto_writer *out) {
    resolver *self = context;
    if (self->status != FERRY_OK ||
        !ferry_onnx_is(ferry_onnx_bytes(entry, ONNX_ENTRY_KEY), "location")) {
        ferry_proto_append(out, entry.data, entry.size_bytes);
        return;
    }
    ferry_proto_span location = ferry_onnx_bytes(entry, ONNX_ENTRY_VALUE);
    char file[PATH_MAX];
    const char *problem = find_file(self, location, file);
    if (problem) {
        self->status = ferry_fail(self->error, FERRY_INVALID_ARGUMENT,
                                  "cannot read the external data \"%.*s\": %s",
                                  (int)location.size_bytes, location.data, problem);
        return;
    }
    ferry_proto_put_string(out, ONNX_ENTRY_KEY, "location");
    ferry_proto_put_string(out, ONNX_ENTRY_VALUE, file + 1);
}

static bool find_folders(resolver *self, const char *path) {
    char inside[PATH_MAX];
    if (!realpath(path, self->file_folder) || !realpath(dirname(strdupa(path)), inside)) {
        return false;
    }
    strrchr(self->file_folder, '/')[1] = 0;
    errno = ENAMETOOLONG;
    return snprintf(self->folder, PATH_MAX, "%s%s", inside, inside[1] ? "/" : "") < PATH_MAX;
}

ferry_status ferry_onnx_follow_links(ferry_proto_span model, const char *path,
                                     ferry_proto_writer *out_model, ferry_error *error) {
    *out_model = (ferry_proto_writer){0};
    resolver self = {.error = error};
    if (!find_folders(&self, path)) {
        return ferry_fail_errno(error, path);
    }
    ferry_onnx_rewrite_external_data(model, write_entry, &self, out_model);
    if (self.status == FERRY_OK && out_model->has_failed) {
        self.status = ferry_fail_memory(error, "a graph");
    }
    if (self.status != FERRY_OK || !self.has_left_folder) {
        free(out_model->data);
        *out_model = (ferry_proto_writer){0};
    }
    return self.status;
}

#include "model.h"

#include "parse.h"
#include "say.h"

#include <string.h>
#include <unistd.h>

model **model_find(model **first, const char *name) {
    while (*first && strcmp((*first)->name, name) != 0) {
        first = &(*first)->next;
    }
    return first;
}

model *model_create(const model *defaults, const char *name) {
    model *self = needed(malloc(sizeof *self));
    *self = *defaults;
    self->name = needed(strdup(name));
    return self;
}

// An equals sign in a folder's name, as in runs/lr=0.1/model.onnx, does not end a NAME.
void model_add_target(model **first, const model *defaults, char *text) {
    char *equals = text + strcspn(text, "=/");
    bool has_name = *equals == '=' && access(text, F_OK) != 0;
    const char *file = basename(text);
    const char *dot = strrchr(file, '.') ?: strchr(file, 0);
    char *name = needed(has_name ? strndup(text, (size_t)(equals - text))
                                 : strndup(file, (size_t)(dot - file)));
    model *self = model_create(defaults, has_name ? trim(name) : name);
    free(name);
    self->path = has_name ? trim(equals + 1) : text;
    model **place = model_find(first, self->name);
    if (!*self->name) {
        MISUSE("write %s as NAME=MODEL.onnx", self->path);
    }
    if (*place) {
        MISUSE("two models are named %s; rename one with NAME=MODEL.onnx", self->name);
    }
    *place = self;
}

void model_unbatch(model *self) {
    self->method.batch_size = 0;
    self->method.collate = FERRY_COLLATE_STACK;
    self->method.max_wait_ns = 0;
    self->collating = (ferry_collate_options){0};
}

void model_finish(model *self) {
    const ferry_collate_options *collating = &self->collating;
    const char *option = self->method.collate != FERRY_COLLATE_STACK ? "--collate"
                         : self->method.max_wait_ns > 0              ? "--max-wait"
                         : collating->pad                            ? "--pad"
                         : collating->buckets                        ? "--buckets"
                         : collating->max_batch_elements             ? "--max-batch-elements"
                         : collating->in_axes                        ? "--in-axes"
                         : collating->out_axes                       ? "--out-axes"
                         : collating->allowed_batch_sizes            ? "--allowed-batch-sizes"
                                                                     : NULL;
    if (option && self->method.batch_size == 0) {
        MISUSE("options such as %s need --batch-size, which %s lacks", option, self->name);
    }
    const ferry_value *feedback = self->state.feedback;
    if (feedback && ferry_value_kind(feedback) != FERRY_KIND_MAP) {
        MISUSE("write the --state of %s as INPUT=OUTPUT, as in h_in=h_out", self->name);
    }
    self->method.collating = collating;
    self->method.state = feedback ? &self->state : NULL;
}

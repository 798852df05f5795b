// Keeping options for clients that are made later.
#include "rpc/client/client.h"

typedef struct copy {
    ferry_client_options options;
    ferry_tls_options tls;
    char texts[]; // What the two point at.
} copy;

ferry_client_options *ferry_client_options_copy(const ferry_client_options *options) {
    copy model = {.options = *options};
    model.tls = options->tls ? *options->tls : model.tls;
    const char **texts[] = {&model.options.token, &model.tls.cert_file, &model.tls.key_file,
                            &model.tls.ca_file, &model.tls.server_name};
    size_t text_bytes = 0;
    for (size_t index = 0; index < FERRY_LENGTH(texts); index++) {
        text_bytes += *texts[index] ? strlen(*texts[index]) + 1 : 0;
    }
    copy *made = malloc(sizeof *made + text_bytes);
    if (!made) {
        return NULL;
    }
    char *place = made->texts;
    for (size_t index = 0; index < FERRY_LENGTH(texts); index++) {
        if (*texts[index]) {
            size_t size_bytes = strlen(*texts[index]) + 1;
            *texts[index] = memcpy(place, *texts[index], size_bytes);
            place += size_bytes;
        }
    }
    made->options = model.options;
    made->options.tls = options->tls ? &made->tls : NULL;
    made->tls = model.tls;
    return &made->options;
}

ferry_status ferry_client_create_internal(const char *address, const ferry_client_options *options,
                                          ferry_client **out_client, ferry_error *error) {
    FERRY_TRY(ferry_client_create(address, options, out_client, error));
    ferry_lock();
    (*out_client)->is_internal = true;
    ferry_unlock();
    return FERRY_OK;
}

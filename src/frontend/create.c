// Every server speaks the native protocol.
#include "frontend/native/native.h"

ferry_status ferry_server_create(const char *address, const ferry_server_options *options,
                                 ferry_server **out_server, ferry_error *error) {
    return ferry_server_create_with(&ferry_native_frontend, address, options, out_server, error);
}

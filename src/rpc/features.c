// What this build can do.
#include "ferry/runtime.h"
#include "ferry/value.h"

#include <openssl/crypto.h>

#define TEXT ferry_string_create

ferry_value *ferry_features(void) {
    return FERRY_MAP(TEXT("transports"), TEXT("shm, unix, tcp, tls"), TEXT("tls"),
                     TEXT(OpenSSL_version(OPENSSL_VERSION)));
}

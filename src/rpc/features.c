// What this build can do.
#include "ferry/runtime.h"
#include "ferry/value.h"

#include <openssl/crypto.h>

#ifdef FERRY_HAS_NGHTTP2
#include <nghttp2/nghttp2ver.h>
#define GRPC "nghttp2 " NGHTTP2_VERSION
#else
#define GRPC "none: built without nghttp2"
#endif

#ifdef FERRY_HAS_ZSTD
#include <zstd.h>
#define COMPRESSION "zstd " ZSTD_VERSION_STRING
#else
#define COMPRESSION "none: built without zstd"
#endif

#define TEXT ferry_string_create

ferry_value *ferry_features(void) {
    return FERRY_MAP(TEXT("transports"), TEXT("shm, unix, tcp, tls"), TEXT("tls"),
                     TEXT(OpenSSL_version(OPENSSL_VERSION)), TEXT("grpc"), TEXT(GRPC),
                     TEXT("compression"), TEXT(COMPRESSION));
}

// SHA-256, by the functions that OpenSSL has deprecated. Its newer ones use global state, which it
// frees at exit under a thread that still hashes, and locks that a forked child may inherit held.
#ifndef FERRY_BASE_SHA256_H
#define FERRY_BASE_SHA256_H

#define OPENSSL_SUPPRESS_DEPRECATED

#include <openssl/sha.h>

#endif

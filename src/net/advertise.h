// The file in which a server leaves its address for clients. It may be on a slow file system, so
// call these without the lock.
#ifndef FERRY_NET_ADVERTISE_H
#define FERRY_NET_ADVERTISE_H

#include "net/address_list.h"

#include <sys/stat.h>

// Zeroed memory advertises nothing.
typedef struct ferry_advertisement {
    ferry_address file;
    struct stat written; // Tells the file from a successor's.
} ferry_advertisement;

// `place` is "file:///path", or NULL for none. In a folder, the server gets a file of its own.
ferry_status ferry_advertisement_init(ferry_advertisement *advertisement, const char *place,
                                      ferry_error *error);

// Replaces the file at once, so that no reader sees part of it. `postscript` is any lines that
// follow the address.
ferry_status ferry_advertisement_post(ferry_advertisement *advertisement, ferry_address address,
                                      const char *postscript, ferry_error *error);

// Removes the file if it is still the one that was posted.
void ferry_advertisement_withdraw(const ferry_advertisement *advertisement);

// Replaces a file's address with the one in it. FERRY_UNAVAILABLE while there is none. May block.
ferry_status ferry_address_follow(ferry_address *address, ferry_error *error);

// Whether it is a path that ends in a slash, or at which there is a folder now.
bool ferry_address_is_folder(const ferry_address *address);

// Adds the addresses in the folder's files, but for hidden files. FERRY_NOT_FOUND if it has none,
// or does not exist. After any other failure the list may lack some.
ferry_status ferry_folder_read(const ferry_address *folder, ferry_address_list *list,
                               ferry_error *error);

#endif

// Several addresses, as people type them. Nothing here needs the lock.
#ifndef FERRY_NET_ADDRESS_LIST_H
#define FERRY_NET_ADDRESS_LIST_H

#include "net/address.h"

#define FERRY_MAX_LISTED_ADDRESSES 1024

// No address is in it twice. Zeroed memory is an empty list, and its owner frees `items`.
typedef struct ferry_address_list {
    size_t count;
    ferry_address *items;
} ferry_address_list;

bool ferry_address_list_has(const ferry_address_list *list, const ferry_address *address);

// Does nothing for an address that the list has.
ferry_status ferry_address_list_add(ferry_address_list *list, const ferry_address *address,
                                    ferry_error *error);

// Adds the one or more addresses in `text`, which commas or white space part. Either is part of a
// path unless an address follows it.
ferry_status ferry_address_list_parse(ferry_address_list *list, const char *text,
                                      ferry_error *error);

#endif

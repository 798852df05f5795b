// The embedded group: rank 0 is the host, and every other rank a member that calls it.
//
// Collectives are numbered, and the host has one open at a time. It ends for all ranks alike: rank
// 0's thread finds everybody there and answers them, or else the host fails it. So a member's call
// has no deadline. When its time is up it asks the host to give up, and takes whichever answer
// comes. The host's own errors carry details, which tells them from those of the connection.
#ifndef FERRY_SERVICE_GROUP_EMBEDDED_H
#define FERRY_SERVICE_GROUP_EMBEDDED_H

#include "net/address.h"
#include "service/group/group.h"

// (run, world_size, rank) claims a rank, which is never given out again. `run` is the number on the
// second line of the host's file, or 0 without a file.
#define FERRY_GROUP_JOIN "group.join"
// () is parked until the host ends.
#define FERRY_GROUP_WATCH "group.watch"
// (number, kind, detail, value) gives a collective's result.
#define FERRY_GROUP_COLLECT "group.collect"
// (number, is_interrupted) fails that collective, unless it has been decided.
#define FERRY_GROUP_GIVE_UP "group.give_up"

ferry_status ferry_host_create(const ferry_address *address, size_t world_size,
                               const ferry_group_options *options, ferry_group **out_group,
                               ferry_error *error);

ferry_status ferry_member_create(const ferry_address *address, size_t rank, size_t world_size,
                                 const ferry_group_options *options, ferry_group **out_group,
                                 ferry_error *error);

#endif

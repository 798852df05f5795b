#include "service/group/embedded.h"

ferry_status ferry_group_create(const char *address, size_t rank, size_t world_size,
                                const ferry_group_options *options, ferry_group **out_group,
                                ferry_error *error) {
    options = options ? options : &(const ferry_group_options){0};
    ferry_address parsed;
    FERRY_TRY(ferry_address_parse(address, &parsed, error));
    if (parsed.scheme == FERRY_SCHEME_TCP && parsed.port == 0 && world_size > 1) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the ranks cannot find each other on port 0; name a port, or use "
                          "file:///path, where rank 0 writes the one that it picks");
    }
    return rank == 0 ? ferry_host_create(&parsed, world_size, options, out_group, error)
                     : ferry_member_create(&parsed, rank, world_size, options, out_group, error);
}

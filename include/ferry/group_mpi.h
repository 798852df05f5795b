// A group on MPI. It is in a library of its own, ferry::mpi, which -DFERRY_MPI=ON builds.
#ifndef FERRY_GROUP_MPI_H
#define FERRY_GROUP_MPI_H

#include "ferry/group.h"

#include <mpi.h>

FERRY_BEGIN_DECLS

// Sends nothing yet. MPI must be initialized, and `comm` must outlive the group.
//
// A deadline bounds the wait for the other ranks, but not a large reduction once all have come. MPI
// cannot take a collective back, so after a deadline `comm` is of no more use either. Its error
// handler applies, and the interrupt check does not.
FERRY_API ferry_status ferry_group_create_mpi(MPI_Comm comm, ferry_group **out_group,
                                              ferry_error *error);

FERRY_END_DECLS

#endif

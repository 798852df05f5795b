// What every kind of group must do.
#ifndef FERRY_TESTS_GROUP_SUITE_H
#define FERRY_TESTS_GROUP_SUITE_H

#include "support.h"

// Each of two or more ranks runs this, on any thread. A wrong result is FERRY_INTERNAL.
ferry_status group_suite_run(ferry_group *group, ferry_error *error);

#endif

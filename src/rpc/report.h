// What a server tells about itself, as values. Both return NULL when memory runs out.
#ifndef FERRY_RPC_REPORT_H
#define FERRY_RPC_REPORT_H

#include "rpc/method.h"

ferry_value *ferry_report_stats(const ferry_methods *methods, size_t connections,
                                bool with_buckets);
ferry_value *ferry_report_methods(const ferry_methods *methods);

#endif

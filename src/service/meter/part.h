// What a rank sends in a sync.
#ifndef FERRY_SERVICE_METER_PART_H
#define FERRY_SERVICE_METER_PART_H

#include "service/meter/meter.h"

typedef struct ferry_meter_part {
    bool is_newcomer; // Has no total, and nobody else can have its counts: it can build on any.
    double origin;    // For the total that this sync makes. Rank 0's is used.
    double id;
    ferry_anchor latest;
    ferry_anchor previous;
    ferry_meter_sources loaded;
} ferry_meter_part;

// A float64 vector, whose length goes by the settings. NULL when memory runs out.
ferry_value *ferry_meter_part_pack(const ferry_meter_settings *settings, ferry_meter_part *mine);

// Refuses the part of a meter with other settings, and impossible counts. `out_part` is zeroed
// memory.
ferry_status ferry_meter_part_unpack(const ferry_meter_settings *ours, const ferry_value *tensor,
                                     size_t rank, ferry_meter_part *out_part, ferry_error *error);

#endif

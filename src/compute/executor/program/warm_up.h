// A model's first run, in which its engine sets up what later runs reuse.
#ifndef FERRY_COMPUTE_EXECUTOR_PROGRAM_WARM_UP_H
#define FERRY_COMPUTE_EXECUTOR_PROGRAM_WARM_UP_H

#include "ferry/engine.h"

// Runs `model` on zeros and empty texts, with 1 for any length, and drops the outcome: a sound
// model may refuse those. A run that takes too long is cancelled. Without the lock.
void ferry_model_warm_up(ferry_model *model);

#endif

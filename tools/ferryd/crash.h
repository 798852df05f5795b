// What ferryd says when it crashes.
#ifndef FERRYD_CRASH_H
#define FERRYD_CRASH_H

// Has a fault or an abort print its thread's stack to standard error, and then end the process as
// it would have.
void crash_install(void);

#endif

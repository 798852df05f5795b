// Finding ONNX Runtime without Python.
#ifndef FERRYD_LIBRARY_H
#define FERRYD_LIBRARY_H

// That of the Python environment that this program is installed in, which the caller frees. NULL if
// there is none.
char *find_wheel_library(void);

#endif

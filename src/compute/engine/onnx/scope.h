// The names that one graph or function defines, and what can be told of each without an engine.
#ifndef FERRY_COMPUTE_ENGINE_ONNX_SCOPE_H
#define FERRY_COMPUTE_ENGINE_ONNX_SCOPE_H

#include "base/table.h"
#include "compute/engine/onnx/onnx.h"

typedef struct ferry_onnx_facts {
    // FERRY_DTYPE_COUNT if unknown. One floating dtype may stand for another.
    ferry_dtype dtype;
    bool is_safe_divisor; // A constant with no element of 0 or -1.
} ferry_onnx_facts;

typedef struct ferry_onnx_symbol {
    ferry_slot slot;
    struct ferry_onnx_symbol *older;
    ferry_proto_span name;
    ferry_onnx_facts facts;
    unsigned definitions;
} ferry_onnx_symbol;

// Starts as zeros, but for `outer`.
typedef struct ferry_onnx_scope {
    struct ferry_onnx_scope *outer;
    ferry_table table;
    ferry_onnx_symbol *newest;
    bool has_failed; // Memory ran out, and nothing is known of any name.
} ferry_onnx_scope;

// The symbol for `name` in this scope alone, which is new if it has no definitions. NULL when
// memory runs out.
ferry_onnx_symbol *ferry_onnx_scope_enter(ferry_onnx_scope *scope, ferry_proto_span name);

// Enters all that a graph or a function defines.
void ferry_onnx_scope_fill(ferry_onnx_scope *scope, ferry_proto_span body, bool is_function);
void ferry_onnx_scope_clear(ferry_onnx_scope *scope);

// Nothing is known of a name that is defined twice.
ferry_onnx_facts ferry_onnx_scope_find(ferry_onnx_scope *scope, ferry_proto_span name);

// Learns what follows for the node's first output from what is known of its inputs.
void ferry_onnx_scope_infer(ferry_onnx_scope *scope, ferry_proto_span node);

#endif

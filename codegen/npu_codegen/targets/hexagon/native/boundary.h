// Applies a program's limits and range checks, as `boundary.py` and `checks.py` do in Python.
#pragma once

#include "described.h"
#include "elements.h"

namespace npu::hexagon {

inline bool is_float(NpuType type) { return type.code == NPU_FLOAT || type.code == NPU_BFLOAT; }

// Converts `x` into `to`, clamped if it is a mask, and admits it. It gives the ends after clamping.
Ends narrow(const Tensor& to, const Tensor& x, const Limits& limits, bool is_watched);
// For an `x` that is no mask. It throws if narrowing would change its meaning.
void admit(const Tensor& x, Ends ends, const Limits& limits, bool is_watched);

// `measured` is laid out as `checks.py` says.
void check_ranges(const Program& program, const double* measured);

}  // namespace npu::hexagon

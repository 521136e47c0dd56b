// Calls ATen's kernels through PyTorch's stable C interface, with no torch header.
// Every argument and result is a 64-bit value; the dispatcher takes over the arguments.
#pragma once

#include "runtime.h"

namespace npu::aten {

// `name` is that of the function which returns the dtype's number.
i32 dtype(const char* name);
// Borrows `data`. `layout` is the rank, then the sizes, then the strides.
u64 tensor(void* data, i32 dtype, const i64* layout);
u64 real(double value);
u64 string(const char* text, u64 length);
u64 some(u64 value);
u64 list(const u64* items, u64 count);

// Leaves the results at the start of `stack`, or sets the fault and returns false.
bool call(Context& context, const char* name, const char* overload, u64* stack);
// Copies a result into `target` unless that is 0, and frees both.
void take(Context& context, u64 result, u64 target);

// Fills `mask` as `bernoulli` would, or returns false having drawn nothing. It is in draws.cpp.
bool draw_mask(double probability, i64 count, u8* mask);

}  // namespace npu::aten

// The scalar functions inside loops like the generated ones, for calling through ctypes.
#include "half.h"
#include "vector_math.h"

using namespace npu;

#define LOOP(name, From, To, function)                                                           \
  extern "C" __attribute__((visibility("default"))) void name(const From* from, To* to, i64 n) { \
    _Pragma("omp simd") for (i64 i = 0; i < n; i++) to[i] = function(from[i]);                   \
  }

LOOP(exp_loop, float, float, exp_f32)
LOOP(tanh_loop, float, float, tanh_f32)
LOOP(erf_loop, float, float, erf_f32)
LOOP(log_loop, float, float, log_f32)
LOOP(sigmoid_loop, float, float, sigmoid_f32)
LOOP(gelu_loop, float, float, gelu_f32)
LOOP(gelu_tanh_loop, float, float, gelu_tanh_f32)
LOOP(from_float16_loop, f16, float, widen)
LOOP(from_bfloat16_loop, bf16, float, widen)
LOOP(to_float16_loop, float, f16, to_f16)
LOOP(to_bfloat16_loop, float, bf16, to_bf16)

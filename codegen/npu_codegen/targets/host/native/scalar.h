// The Graph's pointwise ops on scalars, written so that loops over them vectorise.
#pragma once

#include "half.h"
#include "runtime.h"
#include "vector_math.h"

namespace npu {

using b8 = u8;  // 0 or 1: compilers vectorise bytes far better than bool
using f32 = float;
using f64 = double;
struct c64 {
  f32 real, imaginary;
};
struct c128 {
  f64 real, imaginary;
};

constexpr f64 kInfinity = __builtin_inf(), kNan = __builtin_nan("");

enum Fault : i32 {
  kBadIndex = 1,
  kZeroDivision = 2,
  kLibraryError = 3,
  kCustomError = 4,
  kMisfit = 5
};

template <class A, class B>
constexpr bool kIsSame = false;
template <class T>
constexpr bool kIsSame<T, T> = true;

template <class T>
constexpr bool kIsFloat = kIsSame<T, f32> || kIsSame<T, f64>;
template <class T>
constexpr bool kIsHalf = kIsSame<T, f16> || kIsSame<T, bf16>;

template <class To, class From>
NPU_INLINE To cast(From x) {
  if constexpr (kIsHalf<From>) {
    return cast<To>(widen(x));
  } else if constexpr (kIsSame<To, f16>) {
    return to_f16(f32(x));
  } else if constexpr (kIsSame<To, bf16>) {
    return to_bf16(f32(x));
  } else if constexpr (kIsFloat<From> && kIsSame<To, u8>) {
    return u8(i64(x));  // negative values wrap, as in PyTorch
  } else if constexpr (kIsFloat<From> && sizeof(To) < 4) {
    return To(i32(x));
  } else {
    return To(x);
  }
}

template <class T>
NPU_INLINE b8 is_true(T x) {
  if constexpr (kIsHalf<T>) {
    return widen(x) != 0;
  } else {
    return x != 0;
  }
}

#define NPU_FUNCTION(name, for_f32, for_f64)             \
  NPU_INLINE f32 op_##name(f32 x) { return for_f32(x); } \
  NPU_INLINE f64 op_##name(f64 x) { return for_f64(x); }
#define NPU_LIBM(name) NPU_FUNCTION(name, __builtin_##name##f, __builtin_##name)
#define NPU_LIBM2(name)                                                        \
  NPU_INLINE f32 op_##name(f32 a, f32 b) { return __builtin_##name##f(a, b); } \
  NPU_INLINE f64 op_##name(f64 a, f64 b) { return __builtin_##name(a, b); }

NPU_INLINE f64 sigmoid_f64(f64 x) { return 1 / (1 + __builtin_exp(-x)); }
NPU_INLINE f64 gelu_f64(f64 x) { return 0.5 * x * (1 + __builtin_erf(x * __builtin_sqrt(0.5))); }
NPU_INLINE f64 gelu_tanh_f64(f64 x) {
  constexpr f64 kSqrtTwoOverPi = 0.7978845608028654;
  return 0.5 * x * (1 + __builtin_tanh(kSqrtTwoOverPi * (x + 0.044715 * x * x * x)));
}

// clang-format off
NPU_FUNCTION(exp, exp_f32, __builtin_exp)
NPU_FUNCTION(log, log_f32, __builtin_log)
NPU_FUNCTION(tanh, tanh_f32, __builtin_tanh)
NPU_FUNCTION(erf, erf_f32, __builtin_erf)
NPU_FUNCTION(sigmoid, sigmoid_f32, sigmoid_f64)
NPU_FUNCTION(gelu, gelu_f32, gelu_f64)
NPU_FUNCTION(gelu_tanh, gelu_tanh_f32, gelu_tanh_f64)
NPU_FUNCTION(round, __builtin_rintf, __builtin_rint)
NPU_FUNCTION(abs, __builtin_fabsf, __builtin_fabs)
NPU_LIBM(exp2) NPU_LIBM(expm1) NPU_LIBM(log2) NPU_LIBM(log10) NPU_LIBM(log1p)
NPU_LIBM(sin) NPU_LIBM(cos) NPU_LIBM(tan) NPU_LIBM(asin) NPU_LIBM(acos) NPU_LIBM(atan)
NPU_LIBM(sinh) NPU_LIBM(cosh) NPU_LIBM(asinh) NPU_LIBM(acosh) NPU_LIBM(atanh)
NPU_LIBM(sqrt) NPU_LIBM(erfc) NPU_LIBM(floor) NPU_LIBM(ceil) NPU_LIBM(trunc)
NPU_LIBM2(atan2) NPU_LIBM2(copysign) NPU_LIBM2(hypot) NPU_LIBM2(fmod) NPU_LIBM2(pow)

template <class T> NPU_INLINE T op_add(T a, T b) { return a + b; }
template <class T> NPU_INLINE T op_mul(T a, T b) { return a * b; }
template <class T> NPU_INLINE T op_neg(T x) { return -x; }
template <class T> NPU_INLINE T op_abs(T x) { return x < 0 ? -x : x; }
template <class T> NPU_INLINE T op_maximum(T a, T b) { return (a < b) | (b != b) ? b : a; }
template <class T> NPU_INLINE T op_minimum(T a, T b) { return (b < a) | (b != b) ? b : a; }
// clang-format on

// For a bound that is not NaN. Each is one instruction, if the compiler can't see the bound's
// value: with a constant it compares and blends.
NPU_INLINE f32 at_least(f32 x, f32 bound) { return x < bound ? bound : x; }
NPU_INLINE f32 at_most(f32 x, f32 bound) { return bound < x ? bound : x; }
NPU_INLINE f32 hidden(f32 value) {
  asm("" : "+r"(value));
  return value;
}

// The lowest integer over -1 would trap.
template <class T>
NPU_INLINE T op_div(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    return b == -1 ? -a : a / b;
  }
}

template <class T>
NPU_INLINE T op_fmod(T a, T b) {
  return b == -1 ? 0 : a % b;
}

template <class T>
NPU_INLINE T op_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? (exponent & 1 ? -1 : 1) : 0;
  T power = 1;
  for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}

template <class T>
NPU_INLINE T op_shift_left(T x, T bits) {
  return u64(bits) < 8 * sizeof(T) ? T(u64(x) << bits) : 0;
}

template <class T>
NPU_INLINE T op_shift_right(T x, T bits) {
  return u64(bits) < 8 * sizeof(T) ? x >> bits : x < 0 ? -1 : 0;
}

NPU_INLINE i64 op_wrap_index(i64 index, i64 size) { return index < 0 ? index + size : index; }

NPU_INLINE i64 op_check_index(i64 index, i64 size, i32& fault) {
  fault |= u64(index) >= u64(size) ? kBadIndex : 0;
  return index;
}

template <class T>
NPU_INLINE T op_check_divisor(T x, i32& fault) {
  fault |= x == 0 ? kZeroDivision : 0;
  return x;
}

NPU_INLINE b8 op_check_fit(b8 fits, i32& fault) {
  fault |= fits ? 0 : kMisfit;
  return fits;
}

template <class T, int kCount>
NPU_INLINE void fill(T (&lanes)[kCount], T value) {
#pragma omp simd
  for (int lane = 0; lane < kCount; ++lane) lanes[lane] = value;
}

template <class T>
NPU_INLINE void fetch(const T* from, i64 count) {
  for (i64 at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at);
}

// Combines a power of two of partial results, half into half.
template <class T, T (*combine)(T, T), int kCount>
inline T fold(T (&lanes)[kCount]) {
#pragma GCC unroll 8
  for (int half = kCount / 2; half; half /= 2) {
#pragma omp simd
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[half + lane]);
  }
  return lanes[0];
}

// For lanes that gain nothing from staying in registers. It is compiled once, not in each kernel.
template <class T, T (*combine)(T, T), int kCount>
__attribute__((noinline)) T fold_apart(T (&lanes)[kCount]) {
  return fold<T, combine>(lanes);
}

}  // namespace npu

// How the matrix products cut their left operand into strips of rows, and read those.
#pragma once

#include "simd.h"

namespace npu {

// How many of the first rows to take in tall strips. None if they are whole pages apart, since they
// then share a set of the L1 cache, which may have only eight ways.
NPU_INLINE i64 tall_rows(i64 rows, i64 stride) {
  if (kTallStrip == kStrip || stride % 1024 == 0 || rows < kTallStrip) return 0;
  // A short strip has too few sums to hide the latency of a multiply-add.
  const i64 rest = rows % kTallStrip;
  return rows - rest - (rest > 0 && rest <= kStrip / 2 ? kTallStrip : 0);
}

// `tall` of the rows are in tall strips.
NPU_INLINE i64 count_strips(i64 rows, i64 tall) {
  return tall / kTallStrip + ceil_div(rows - tall, kStrip);
}

// An arithmetic has a `Sum` vector, which `add` adds a product of words to, and `to_float`.
struct FloatArithmetic {
  using Sum = Vec;
  static NPU_INLINE void add(Vec& sum, Vec a, Vec b) { add_product(sum, a, b); }
  static NPU_INLINE Vec to_float(Vec sum) { return sum; }
};

// Reaches every row of a strip from two bases and a few offsets, which all fit in registers.
// Adjacent rows need only one base.
template <int kRows, bool kAdjacent = false>
struct StripReader {
  static constexpr int kHalf = kAdjacent ? kRows : (kRows + 1) / 2;
  const float *top, *bottom;
  i64 offsets[kHalf];  // bytes

  NPU_INLINE StripReader(const float* first, i64 stride)
      : top(first), bottom(first + kHalf * stride) {
    NPU_UNROLL
    for (int i = 0; i < kHalf; i++) offsets[i] = i * stride * sizeof(float);
  }

  // Adds column `k` of the strip times a row of the right operand.
  template <class Arithmetic = FloatArithmetic, int kVectors>
  NPU_INLINE void add_outer_product(typename Arithmetic::Sum (&sums)[kRows][kVectors], i64 k,
                                    const float* right) {
    // Otherwise GCC works out the unrolled steps' addresses apart from their loads, and keeps them
    // in vector registers or on the stack.
    NPU_UNROLL
    for (int i = 1; i < (kAdjacent ? 0 : kHalf); i++) asm volatile("" : "+r"(offsets[i]));
    Vec vectors[kVectors];
    NPU_UNROLL
    for (int j = 0; j < kVectors; j++) vectors[j] = load(right + j * kLanes);
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      auto* row = reinterpret_cast<const char*>(i < kHalf ? top : bottom) + offsets[i % kHalf];
      const Vec word = broadcast(reinterpret_cast<const float*>(row) + k);
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) Arithmetic::add(sums[i][j], word, vectors[j]);
    }
  }

  NPU_INLINE void move(i64 step) {
    advance(top, step);
    if (kRows > kHalf) advance(bottom, step);
  }
};

}  // namespace npu

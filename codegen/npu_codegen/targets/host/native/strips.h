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

// An arithmetic has `add`, which adds the products of two vectors of words to a `Sum`, and these.
template <class Sums>
struct WordArithmetic {
  using Sum = Sums;
  // The words of the left operand that one of the right meets, each with a part of it.
  static constexpr int kParts = 1;
  static NPU_INLINE Vec right(const float* from, int) { return load(from); }
  static constexpr bool kFinishes = false;  // as `Unit::finishes`
  // What the sums of a row start at.
  static NPU_INLINE i16 start(const float*, i64) { return 0; }
};

struct FloatArithmetic : WordArithmetic<Vec> {
  static constexpr bool kFinishes = true;
  static NPU_INLINE void add(Vec& sum, Vec a, Vec b) { add_product(sum, a, b); }
};

NPU_INLINE Vec to_float(Vec sums) { return sums; }
NPU_INLINE Vec to_float(IntVec sums) { return __builtin_convertvector(sums, Vec); }

// Calls `visit(first, count)` for each strip. After the tall ones, they are of nearly equal height.
// A unit with tiles takes `tile_rows` at a time instead.
template <class Visit>
NPU_INLINE void for_each_strip(i64 rows, i64 stride, Visit visit, i64 tile_rows = 0) {
  const i64 tall = tall_rows(rows, stride), strips = greater<i64>(1, ceil_div(rows - tall, kStrip));
  i64 height = (rows - tall) / strips, taller = (rows - tall) % strips;
  for (i64 first = 0; first < rows;) {
    const i64 count = tile_rows      ? lesser(tile_rows, rows - first)
                      : first < tall ? kTallStrip
                                     : height + (taller-- > 0);
    visit(first, count);
    first += count;
  }
}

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
    for (int j = 0; j < kVectors; j++)
      vectors[j] = Arithmetic::right(right + j * kLanes, k % Arithmetic::kParts);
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

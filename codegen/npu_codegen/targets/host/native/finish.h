// Applies a `Finish` to sums that are still in registers.
#pragma once

#include "simd.h"
#include "tiled.h"

namespace npu {

template <int kRows, int kVectors>
NPU_INLINE void add_rows(const float* from, i64 stride, Vec (&sums)[kRows][kVectors]) {
  NPU_UNROLL
  for (int i = 0; i < kRows; i++, advance(from, stride)) {
    NPU_UNROLL
    for (int j = 0; j < kVectors; j++) sums[i][j] += load(from + j * kLanes);
  }
}

// `sums` are whole vectors of adjacent columns, from `row` and `column` of the result on.
// The same columns are fetched for the rows that are kAhead further on: stores wait in order, so
// each that misses the cache would stall all that follows.
template <int kRows, int kVectors, int kAhead = kRows>
NPU_INLINE void store_finished(const Finish& finish, i64 row, i64 column,
                               Vec (&sums)[kRows][kVectors]) {
  const auto each = [&](auto change) __attribute__((always_inline)) {
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) change(sums[i][j], j);
    }
  };
  if (const float* bias = finish.bias)
    each([&](Vec& sum, int j) { sum += load(bias + column + j * kLanes); });
  const auto fetch = [](const float* from, i64 stride) __attribute__((always_inline)) {
    from += kAhead * stride;
    NPU_UNROLL
    for (int i = 0; i < (kAhead ? kRows : 0); i++, advance(from, stride))
      for (int at = 0; at < kVectors * kLanes; at += kLineFloats) fetch_ahead(from + at);
  };
  if (finish.addend) {
    const float* from = finish.addend + row * finish.addend_stride + column;
    add_rows(from, finish.addend_stride, sums);
    fetch(from, finish.addend_stride);
  }
  if (finish.has_low) {
    const Vec low = broadcast(&finish.low);
    each([&](Vec& sum, int) { sum = sum < low ? low : sum; });
  }
  if (finish.has_high) {
    const Vec high = broadcast(&finish.high);
    each([&](Vec& sum, int) { sum = high < sum ? high : sum; });
  }
  const i64 stride = finish.stride;
  float* to = finish.target + row * stride + column;
  fetch(to, stride);
  each([&](Vec& sum, int j) {
    store(to + j * kLanes, sum);
    if (j == kVectors - 1) advance(to, stride);
  });
}

}  // namespace npu

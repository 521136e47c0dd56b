// Part of convolution.cpp: Winograd's transforms, with a different square in each lane.
#pragma once

#include "winograd_lines.h"

namespace npu::winograd {
namespace {

// Transforms the 3x3 filters of kLanes consecutive channels. Points are in column-major order.
template <int kSize>
NPU_INLINE void transform_filters(const float* weight, float* to, i64 stride) {
  Vec head[4], middle[4], tail[4], rows[3][kSize + 2];
  load_columns(weight, Stride{9}, head);
  load_columns(weight + 4, Stride{9}, middle);
  load_columns(weight + 5, Stride{9}, tail);
  Line<kSize>::filter({head[0], head[1], head[2]}, rows[0]);
  Line<kSize>::filter({head[3], middle[0], middle[1]}, rows[1]);
  Line<kSize>::filter({middle[2], middle[3], tail[3]}, rows[2]);
  NPU_UNROLL
  for (int x = 0; x < kSize + 2; x++) {
    Vec points[kSize + 2];
    Line<kSize>::filter({rows[0][x], rows[1][x], rows[2][x]}, points);
    store_points(points, to, stride);
  }
}

// Transforms the patches at from + corners[lane]. `inside` is false where a patch covers padding.
template <int kSize>
NPU_INLINE void transform_patches(const float* from, const i64 (&corners)[kLanes], i64 row_stride,
                                  const IntVec (&inside)[kSize + 2][kSize + 2], float* to,
                                  i64 stride) {
  constexpr int kSide = kSize + 2;
  Vec rows[kSide][kSide];
  for (int y = 0; y < kSide; y++, from += row_stride) {
    Vec head[4], tail[4], row[kSide];
    load_columns(from, corners, head);
    load_columns(from + kSide - 4, corners, tail);
    NPU_UNROLL
    for (int x = 0; x < kSide; x++)
      row[x] = Vec(IntVec(x < 4 ? head[x] : tail[x + 4 - kSide]) & inside[y][x]);
    Line<kSize>::input(row, rows[y]);
  }
  for (int x = 0; x < kSide; x++) store_column(rows, x, to, stride);
}

// Transforms products back, and stores each lane's square at to + corners[lane]. A lane of the
// returned vector is zero if all of its square is finite, and otherwise NaN.
template <int kSize>
NPU_INLINE Vec transform_products(const float* from, i64 stride, float* to,
                                  const i64 (&corners)[kLanes], i64 row_stride) {
  constexpr int kSide = kSize + 2;
  Vec columns[kSide][kSize], check = {};
  for (int x = 0; x < kSide; x++) {
    Vec points[kSide];
    NPU_UNROLL
    for (int y = 0; y < kSide; y++, advance(from, stride)) points[y] = load(from);
    Line<kSize>::output(points, columns[x]);
  }
  for (int y = 0; y < kSize; y++, to += row_stride) {
    Vec points[kSide], row[kSize], quads[4];
    NPU_UNROLL
    for (int x = 0; x < kSide; x++) points[x] = columns[x][y];
    Line<kSize>::output(points, row);
    NPU_UNROLL
    for (int x = 0; x < 4; x++) quads[x] = row[x % kSize];
    check += ((quads[0] + quads[1]) + (quads[2] + quads[3])) * 0.0f;
    transpose_quads(quads);
    NPU_UNROLL
    for (int lane = 0; lane < kLanes; lane++) {
      Vec vector = quads[lane % 4];
      int first = lane / 4 * 4;
      Quad quad = {vector[first], vector[first + 1], vector[first + 2], vector[first + 3]};
      __builtin_memcpy(to + corners[lane], &quad, kSize * sizeof(float));
    }
  }
  return check;
}

}  // namespace
}  // namespace npu::winograd

// Part of convolution.cpp: the transforms of Winograd's 3x3 convolution. A square of kSize outputs
// a side is an elementwise product of two transformed squares of kSize + 2 points a side: the
// filter, and the patch of input under it. Each lane holds a different square.
#pragma once

#include "simd.h"

namespace npu::winograd {
namespace {

// The one-dimensional transforms. They evaluate polynomials at a few points and interpolate the
// product; the divisions that this needs are all left to `output`.
template <int kSize>
struct Line;

// At 0, 1, -1 and infinity.
template <>
struct Line<2> {
  static NPU_INLINE void filter(const Vec (&g)[3], Vec (&u)[4]) {
    Vec even = g[0] + g[2];
    u[0] = g[0], u[1] = even + g[1], u[2] = even - g[1], u[3] = g[2];
  }

  static NPU_INLINE void input(const Vec (&d)[4], Vec (&v)[4]) {
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }

  static NPU_INLINE void output(const Vec (&m)[4], Vec (&y)[2]) {
    y[0] = m[0] + 0.5f * (m[1] + m[2]);
    y[1] = m[3] + 0.5f * (m[1] - m[2]);
  }
};

// At 0, a, -a, b, -b and infinity. Nearly reciprocal points round far less than the usual 1 and 2.
template <>
struct Line<4> {
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

  static NPU_INLINE void filter(const Vec (&g)[3], Vec (&u)[6]) {
    Vec even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
    u[0] = g[0], u[5] = g[2];
    u[1] = even_a + a * g[1], u[2] = even_a - a * g[1];
    u[3] = even_b + b * g[1], u[4] = even_b - b * g[1];
  }

  static NPU_INLINE void input(const Vec (&d)[6], Vec (&v)[6]) {
    Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] - (aa + bb) * d[2] + aa * bb * d[0];
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = d[5] - (aa + bb) * d[3] + aa * bb * d[1];
  }

  static NPU_INLINE void output(const Vec (&m)[6], Vec (&y)[4]) {
    constexpr float at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));
    Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = at_a * even_a + at_b * even_b + 1 / (aa * bb) * m[0];
    y[1] = a * at_a * odd_a + b * at_b * odd_b;
    y[2] = aa * at_a * even_a + bb * at_b * even_b;
    y[3] = m[5] + aa * a * at_a * odd_a + bb * b * at_b * odd_b;
  }
};

// Stores a vector for each point, `stride` apart.
template <int kCount>
NPU_INLINE void store_points(const Vec (&points)[kCount], float*& to, i64 stride) {
  NPU_UNROLL
  for (int i = 0; i < kCount; i++) {
    store(to, points[i]);
    advance(to, stride);
  }
}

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
  for (int x = 0; x < kSide; x++) {
    Vec column[kSide], points[kSide];
    NPU_UNROLL
    for (int y = 0; y < kSide; y++) column[y] = rows[y][x];
    Line<kSize>::input(column, points);
    store_points(points, to, stride);
  }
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

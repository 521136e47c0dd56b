// Winograd's 3x3 convolution makes a square of kSize outputs a side from an elementwise product of
// two transformed squares of kSize + 2 points a side: the filter, and the patch of input under it.
#pragma once

#include "simd.h"

namespace npu::winograd {
namespace {

// The one-dimensional transforms. They evaluate polynomials at a few points and interpolate the
// product; the divisions that this needs are all left to `output`. The filter transforms
// are also in ../weights/winograd.py.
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

// Finishes column `x` of a patch whose rows are transformed already, and stores its points.
template <int kSide>
NPU_INLINE void store_column(const Vec (&rows)[kSide][kSide], int x, float*& to, i64 stride) {
  Vec column[kSide], points[kSide];
  NPU_UNROLL
  for (int y = 0; y < kSide; y++) column[y] = rows[y][x];
  Line<kSide - 2>::input(column, points);
  store_points(points, to, stride);
}

}  // namespace
}  // namespace npu::winograd

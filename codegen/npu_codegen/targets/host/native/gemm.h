// The matrix product for operands that are not packed ahead of the call; packed.h has the one for
// frozen weights. The left operand is read where it lies, an element at a time. The right one is
// copied into panels of kPanel columns as it is used.
#pragma once

#include "simd.h"
#include "tiled.h"
#include "transpose.h"
#include "units.h"

namespace npu {

NPU_INLINE Matrix flipped(const Matrix& matrix) {
  return {matrix.data, matrix.element, matrix.batch_stride, matrix.column_stride,
          matrix.row_stride};
}

// Writes [ceil(columns / kPanel)][rows][kPanel], with zeros after the last column.
void pack_panels(const Matrix& matrix, i64 batch, Range rows, Range columns, float* panels);

// Memory that will be needed next, and that a product fetches while it computes.
struct Upcoming {
  const void* data;
  i64 rows, row_bytes, stride_bytes;
};

// A product small enough to stay in cache.
struct Block {
  i64 rows, columns, depth;
  const float* left;
  i64 left_row_stride, left_depth_stride;
  const float* panels;
  i64 panel_stride, panel_depth_stride;
  // If not null, the last `dot_columns(columns)` columns as [column][depth]. They take the place
  // of a mostly empty panel, and need a left_depth_stride of 1.
  const float* dots;
  float* result;  // with room for whole panels
  i64 result_stride;
  bool accumulate;
  Upcoming upcoming;
};
void multiply(const Block& block);

// The same for halves that stay whole. The left operand may have any layout.
constexpr i64 kMaxPairDepth = 1024, kPairRoom = kMaxPairDepth * kPanel;
struct PairBlock {
  const Matrix& left;
  i64 batch;
  Range rows, depth;  // of kMaxPairDepth at most
  i64 columns;
  const float* panels;
  float* result;  // with room for whole panels
  i64 result_stride;
  bool accumulate;
  float* room;  // kPairRoom floats
};

struct Pairs {
  const Unit* units;  // or null
  // As `pack_panels`, with two rows to a word. An odd last one is paired with zeros.
  void (*pack)(const Matrix& matrix, i64 batch, Range rows, Range columns, float* panels);
  // The thread must `release` the unit when it has no more blocks.
  void (*multiply)(const Unit& unit, const PairBlock& block);

  // Null if the processor can only multiply them as float32.
  const Unit* unit() const {
    return units && !first_granted(units).widens ? &first_granted(units) : nullptr;
  }
};

// How many of the last columns are cheaper as dot products than as a panel.
NPU_INLINE i64 dot_columns(i64 columns, i64 depth) {
  i64 leftover = columns % kPanel;
  // With eight rows, half a panel has sums enough to hide the latency of a multiply-add.
  if (kStrip == 8 && leftover == kPanel / 2) return 0;
  return leftover * (depth + 8 * kLanes) <= kPanel * depth * 3 / 4 ? leftover : 0;
}

// The panels that columns fill, not counting those that are dot products.
NPU_INLINE i64 panel_count(i64 columns, i64 depth) {
  return greater<i64>(1, ceil_div(columns - dot_columns(columns, depth), kPanel));
}

// One of `parts` nearly equal runs of `panels`. The last also takes any columns after them.
NPU_INLINE Range share_of_columns(i64 columns, i64 panels, i64 part, i64 parts) {
  i64 first = panels * part / parts * kPanel, end = panels * (part + 1) / parts * kPanel;
  return {first, (part + 1 == parts ? columns : end) - first};
}

// Produces a block of the right operand, in the form of `pack_panels`.
struct Packer {
  void (*pack)(const void* closure, i64 batch, i64 group, Range depth, Range columns,
               float* panels);
  const void* closure;
};

// [batch, groups * rows, depth] times [batch, depth, columns], where each group of rows may have
// its own right operand.
struct Gemm {
  i64 batch, groups, rows, columns, depth;
  Matrix left;
  Matrix right;        // used if there is no packer
  Packer packer;       // for a right operand that is not a matrix in memory
  bool transposed;     // the epilogue gets tiles of [batch, columns, rows]
  const Pairs* pairs;  // or null
};
void gemm(Context& context, const Gemm& problem, Epilogue epilogue);

}  // namespace npu

// Part of gemm.cpp: copies of operands into the layouts that the micro-kernels read.
#pragma once

#include "gemm.h"

namespace npu {
namespace {

NPU_INLINE i64 element_bytes(const Matrix& matrix) {
  return matrix.element == Element::f32 ? 4 : 2;
}

NPU_INLINE const void* address(const Matrix& matrix, i64 batch, i64 row, i64 column) {
  i64 index = batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride;
  return static_cast<const char*>(matrix.data) + index * element_bytes(matrix);
}

template <class Half>
void widen_run(const Half* from, i64 stride, i64 count, float* to) {
  i64 i = 0;
  if (stride == 1)
    for (; i + kLanes <= count; i += kLanes) store(to + i, load_widened(from + i));
  for (; i < count; i++) to[i] = widen(from[i * stride]);
}

// Copies a block of any type and layout to float32 rows.
__attribute__((noinline)) void copy_block(const Matrix& matrix, i64 batch, Range rows,
                                          Range columns, float* to, i64 to_stride) {
  i64 stride = matrix.column_stride;
  if (matrix.element == Element::f32 && matrix.row_stride == 1) {
    auto* from = static_cast<const float*>(address(matrix, batch, rows.first, columns.first));
    return transpose(from, stride, columns.count, rows.count, to, to_stride);
  }
  for (i64 row = 0; row < rows.count; row++, to += to_stride) {
    const void* from = address(matrix, batch, rows.first + row, columns.first);
    if (matrix.element == Element::f16) {
      widen_run(static_cast<const f16*>(from), stride, columns.count, to);
    } else if (matrix.element == Element::bf16) {
      widen_run(static_cast<const bf16*>(from), stride, columns.count, to);
    } else {
      for (i64 i = 0; i < columns.count; i++) to[i] = static_cast<const float*>(from)[i * stride];
    }
  }
}

// Whole panels of a row-major matrix. A few rows at a time, so that memory is read in long runs.
void pack_rows(const float* from, i64 stride, i64 rows, i64 panel_count, float* panels) {
  constexpr i64 kRowsAtOnce = 8;
  for (i64 first = 0; first < rows; first += kRowsAtOnce)
    for (i64 panel = 0; panel < panel_count; panel++)
      for (i64 row = first; row < lesser(first + kRowsAtOnce, rows); row++) {
        NPU_UNROLL
        for (i64 i = 0; i < kPanel; i += kLanes)
          store(panels + (panel * rows + row) * kPanel + i,
                load(from + row * stride + panel * kPanel + i));
      }
}

// One panel of a column-major 16-bit matrix, widened along its columns and then transposed.
void pack_half_columns(const Matrix& matrix, i64 batch, Range rows, Range columns, float* panel) {
  constexpr i64 kRun = 64;
  float widened[kPanel * kRun];
  for (i64 row = 0; row < rows.count; row += kRun) {
    i64 count = lesser(kRun, rows.count - row);
    copy_block(flipped(matrix), batch, columns, {rows.first + row, count}, widened, kRun);
    transpose(widened, kRun, columns.count, count, panel + row * kPanel, kPanel);
  }
}

}  // namespace

void pack_panels(const Matrix& matrix, i64 batch, Range rows, Range columns, float* panels) {
  bool is_float = matrix.element == Element::f32;
  auto* from = static_cast<const float*>(address(matrix, batch, rows.first, columns.first));
  i64 done = 0;
  if (is_float && matrix.column_stride == 1) {
    pack_rows(from, matrix.row_stride, rows.count, columns.count / kPanel, panels);
    done = columns.count / kPanel * kPanel;
  }
  for (; done < columns.count; done += kPanel) {
    float* panel = panels + done * rows.count;
    Range part = {columns.first + done, lesser(kPanel, columns.count - done)};
    if (part.count < kPanel) __builtin_memset(panel, 0, rows.count * kPanel * sizeof(float));
    if (!is_float && matrix.row_stride == 1) {
      pack_half_columns(matrix, batch, rows, part, panel);
    } else {
      copy_block(matrix, batch, rows, part, panel, kPanel);
    }
  }
}

}  // namespace npu

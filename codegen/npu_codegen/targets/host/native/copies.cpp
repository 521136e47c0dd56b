// Large copies and fills, a block of their last two axes at a time.
#include "program.h"
#include "transpose.h"

namespace npu {
namespace {

using Axis = Copy::Axis;

bool transposes(Axis rows, Axis columns) {
  return rows.from_stride == 1 && columns.to_stride == 1 && columns.from_stride != 0 &&
         lesser(rows.size, columns.size) >= 8;
}

void copy_rows(const float* from, float* to, Axis rows, Axis columns) {
  const bool is_dense = columns.to_stride == 1 && columns.size >= kLanes;
  for (i64 row = 0; row < rows.size; row++, from += rows.from_stride, to += rows.to_stride) {
    if (is_dense && columns.from_stride == 1) {
      copy_floats(from, columns.size, to);
    } else if (is_dense && columns.from_stride == 0) {
      const Vec value = broadcast(from);
      for (i64 i = 0; i < columns.size - kLanes; i += kLanes) store(to + i, value);
      store(to + columns.size - kLanes, value);
    } else {
      for (i64 i = 0; i < columns.size; i++)
        to[i * columns.to_stride] = from[i * columns.from_stride];
    }
  }
}

void copy_block(const float* from, float* to, Axis rows, Axis columns) {
  if (transposes(rows, columns))
    return transpose(from, columns.from_stride, columns.size, rows.size, to, rows.to_stride);
  if (columns.size < kLanes) return copy_rows(from, to, columns, rows);
  copy_rows(from, to, rows, columns);
}

}  // namespace

void copy_blocks(Context& context, const Copy& copy) {
  // A block's lines stay in the L1 cache until all of each has been used.
  constexpr i64 kSide = 64, kBlockFloats = kSide * kSide;
  const i64 outer = copy.rank - 2;
  const Axis rows = copy.axes[outer], columns = copy.axes[outer + 1];
  if (rows.size == 0 || columns.size == 0) return;
  const i64 width = lesser(columns.size, transposes(rows, columns) ? kSide : kBlockFloats);
  const i64 height = lesser(rows.size, kBlockFloats / width);
  const i64 across = ceil_div(columns.size, width), down = ceil_div(rows.size, height);
  i64 blocks = across * down;
  for (i64 axis = 0; axis < outer; axis++) blocks *= copy.axes[axis].size;
  for_rows(context, blocks, width * height / 2, [&](i64 item, i64) {
    const i64 column = item % across * width, row = item / across % down * height;
    const float* from = copy.from + row * rows.from_stride + column * columns.from_stride;
    float* to = copy.to + row * rows.to_stride + column * columns.to_stride;
    item /= across * down;
    for (i64 axis = outer; axis--; item /= copy.axes[axis].size) {
      const i64 index = item % copy.axes[axis].size;
      from += index * copy.axes[axis].from_stride;
      to += index * copy.axes[axis].to_stride;
    }
    copy_block(from, to, {lesser(height, rows.size - row), rows.from_stride, rows.to_stride},
               {lesser(width, columns.size - column), columns.from_stride, columns.to_stride});
  });
}

}  // namespace npu

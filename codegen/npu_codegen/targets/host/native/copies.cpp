// Copies that change which axis is adjacent in memory.
#include "program.h"
#include "transpose.h"

namespace npu {

void copy_transposed(Context& context, const Transposition& copy) {
  // A block's lines stay in the L1 cache until all of each has been used.
  constexpr i64 kSide = 64;
  const i64 width = copy.rows < kSide ? 4 * kSide : kSide;
  const i64 across = ceil_div(copy.columns, width), down = ceil_div(copy.rows, kSide);
  i64 matrices = 1;
  for (i64 axis = 0; axis < copy.rank; axis++) matrices *= copy.outer[axis].size;
  const i64 cycles = lesser(copy.rows, kSide) * lesser(copy.columns, width);
  for_rows(context, matrices * down * across, cycles, [&](i64 item, i64) {
    const i64 row = item % down * kSide, column = item / down % across * width;
    const float* from = copy.from + row * copy.from_stride + column;
    float* to = copy.to + column * copy.to_stride + row;
    item /= down * across;
    for (i64 axis = copy.rank; axis--; item /= copy.outer[axis].size) {
      const i64 index = item % copy.outer[axis].size;
      from += index * copy.outer[axis].from_stride;
      to += index * copy.outer[axis].to_stride;
    }
    transpose(from, copy.from_stride, lesser(kSide, copy.rows - row),
              lesser(width, copy.columns - column), to, copy.to_stride);
  });
}

}  // namespace npu

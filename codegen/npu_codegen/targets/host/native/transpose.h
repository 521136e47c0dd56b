// Transposing a block of floats, four columns of a vector's rows at a time.
#pragma once

#include "simd.h"

namespace npu {

// `from` is [rows, columns], and `to` is [columns, rows].
__attribute__((noinline)) inline void transpose(const float* from, i64 from_stride, i64 rows,
                                                i64 columns, float* to, i64 to_stride) {
  if (rows < kLanes || columns < 4) {
    for (i64 row = 0; row < rows; row++)
      for (i64 column = 0; column < columns; column++)
        to[column * to_stride + row] = from[row * from_stride + column];
    return;
  }
  // The last step in each direction overlaps the one before, in place of a scalar tail.
  for (i64 next_row = 0; next_row < rows; next_row += kLanes) {
    i64 row = lesser(next_row, rows - kLanes);
    const float* source = from + row * from_stride;
    float* target = to + row;
    for (i64 remaining = columns; remaining > 0; remaining -= 4, advance(source, 4)) {
      if (__builtin_expect(remaining < 4, 0)) {
        source -= 4 - remaining;
        target -= (4 - remaining) * to_stride;
      }
      Vec vectors[4];
      load_columns(source, Stride{from_stride}, vectors);
      NPU_UNROLL
      for (int i = 0; i < 4; i++, advance(target, to_stride)) store(target, vectors[i]);
    }
  }
}

}  // namespace npu

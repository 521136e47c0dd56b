// A `Finish` as an epilogue, for the tiles that a kernel does not finish by itself.
#include "finish.h"

namespace npu {
namespace {

template <int kVectors>
NPU_INLINE void store_run(const Finish& finish, const float* from, i64 row, i64 column) {
  Vec sums[1][kVectors];
  NPU_UNROLL
  for (int j = 0; j < kVectors; j++) sums[0][j] = load(from + j * kLanes);
  store_finished<1, kVectors, 0>(finish, row, column, sums);
}

void store_element(const Finish& finish, float sum, i64 row, i64 column) {
  if (finish.bias) sum += finish.bias[column];
  if (finish.addend) sum += finish.addend[row * finish.addend_stride + column];
  if (finish.has_low) sum = greater(sum, finish.low);
  if (finish.has_high) sum = lesser(sum, finish.high);
  finish.target[row * finish.stride + column] = sum;
}

void store_tile(const void* closure, const Tile& tile) {
  const Finish finish = *static_cast<const Finish*>(closure);  // a copy stays in registers
  const i64 first = tile.column, columns = tile.columns;
  const float* from = tile.data;
  for (i64 row = tile.row, end = row + tile.rows; row < end; row++, from += tile.stride) {
    i64 at = 0;
    for (; at + 4 * kLanes <= columns; at += 4 * kLanes)
      store_run<4>(finish, from + at, row, first + at);
    for (; at + kLanes <= columns; at += kLanes) store_run<1>(finish, from + at, row, first + at);
    for (; at < columns; at++) store_element(finish, from[at], row, first + at);
  }
}

}  // namespace

Epilogue finishing(const Finish& finish) { return {store_tile, &finish, &finish}; }

}  // namespace npu

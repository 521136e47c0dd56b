// What a matrix product asks of a micro-kernel. unit_table.h lists them.
//
// All read one layout, so a weight that is packed suits whichever of them runs. Operands are made
// of four-byte words, each a float32 or adjacent steps of depth of a narrower type. The left one is
// rows of words, and the right one is [panel][depth][kPanel] words. Sums leave as float32.
#pragma once

#include "finish.h"

namespace npu {

// Panels of a matrix, from some depth on.
struct Panels {
  const char* data;
  i64 stride;  // bytes
};

// A strip of rows times some panels, all small enough to stay in cache. Nothing is read beyond its
// rows and its depth, so neither operand needs padding there.
struct Product {
  const float* left;
  i64 left_stride, depth, count;  // `depth` is in words of the left operand
  Panels panels;
  float* sums;
  i64 sums_stride;
  bool accumulate;
  // Fetched meanwhile: `upcoming_bytes` of each of these panels, and the next rows.
  Panels upcoming;
  i64 upcoming_bytes;
  const float* upcoming_left;
  // A unit that `finishes` sends the first `finished` panels to `row` and `column` of the result.
  const Finish* finish;
  i64 finished, row, column;
  const float* offset;  // for unit_clipped.h
};

// How a unit likes its work cut up.
struct Blocking {
  i64 rows;   // the most in a strip
  i64 steps;  // words of depth that it takes at once
  i64 depth;  // the words beyond which it slows down
  i64 speed;  // words that it multiplies while the vector unit multiplies one float, roughly
};
constexpr Blocking kVectorBlocking = {kTallStrip, 1, 1 << 20, 1};

struct Unit {
  void (*multiply)(const Product& product, i64 rows);
  Blocking blocking = kVectorBlocking;
  // It takes a left operand of halves as float32, which makes that twice as many words deep.
  bool widens = false;
  bool (*is_granted)() = nullptr;  // by the system, if that has to be asked
  void (*release)() = nullptr;     // for a thread to call after a run of products
  bool finishes = false;

  // Or 0, for a unit whose sums are in vectors.
  i64 tile_rows() const { return blocking.rows > kTallStrip ? blocking.rows : 0; }
};

// `units` are those for one pair of types, the best first. The last needs no permission.
NPU_INLINE const Unit& first_granted(const Unit* units) {
  while (units->is_granted && !units->is_granted()) units++;
  return *units;
}

NPU_INLINE void release(const Unit& unit) {
  if (unit.release) unit.release();
}

}  // namespace npu

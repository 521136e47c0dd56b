// Products of whole bytes for a processor that has no instruction for them.
#include "panels.h"
#include "unit_table.h"

namespace npu {
namespace {

// A single row is bound by memory, so it has the time to take each byte as an int16.
struct OffsetRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    constexpr int kVectors = kCount * kPanelVectors;
    constexpr i64 kRun = 4096;  // steps whose sum can't overflow
    const Panels panels = panels_of(weights, spread);
    const i16 offset = *weights.zeros;
    for (i64 first = 0; first < weights.depth; first += kRun) {
      IntVec sums[kVectors] = {};
      for (i64 k = first, end = lesser(first + kRun, weights.depth); k < end; k++) {
        const Shorts word = Shorts(broadcast(row + k));
        const Vec even = Vec((word & 255) - offset), odd = Vec((word >> 8 & 255) - offset);
        NPU_UNROLL
        for (int v = 0; v < kVectors; v++) {
          auto* panel =
              reinterpret_cast<const float*>(panels.data + v / kPanelVectors * panels.stride);
          const Shorts right = Shorts(load(panel + k * kPanel + v % kPanelVectors * kLanes));
          PlainShorts::add(sums[v], even, Vec(right << 8 >> 8));
          PlainShorts::add(sums[v], odd, Vec(right >> 8));
        }
      }
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++)
        store(to + v * kLanes, (first ? load(to + v * kLanes) : Vec{}) + to_float(sums[v]));
    }
  }
};

}  // namespace

const Format kOffsetUint8Input = {
    32, 4, pack_elements<i8, 4>, table::kOffsetBytes, nullptr, multiply_row<OffsetRow>};

}  // namespace npu

// Products of whole bytes for a processor that has no instruction for them.
#include "panels.h"
#include "unit_table.h"

namespace npu {
namespace {

// A single row is bound by memory, so it has the time to take each byte as an int16.
struct OffsetRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    const Panels panels = panels_of(weights, spread);
    const i16 offset = *weights.zeros;
    const auto add_run = [&](i64 k, i64 end, auto& sums) __attribute__((always_inline)) {
      for (; k < end; k++) {
        const Shorts word = Shorts(broadcast(row + k));
        const Vec even = Vec((word & 255) - offset), odd = Vec((word >> 8 & 255) - offset);
        NPU_UNROLL
        for (int v = 0; v < kCount * kPanelVectors; v++) {
          const Shorts right = Shorts(load(vector_at<float>(panels, k, v)));
          PlainShorts::add(sums[v], even, Vec(right << 8 >> 8));
          PlainShorts::add(sums[v], odd, Vec(right >> 8));
        }
      }
    };
    sum_in_runs<IntVec, kCount>(weights.depth, kIntegerRun, add_run, to);
  }
};

}  // namespace

const Format kOffsetUint8Input = {
    32, 4, pack_elements<i8, 4>, table::kOffsetBytes, nullptr, multiply_row<OffsetRow>};

}  // namespace npu

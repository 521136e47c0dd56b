// Products whose operands are both halves. A step of depth is two elements.
#include "panels.h"
#include "unit_table.h"

namespace npu {
namespace {

template <class Half>
void widen_words(const float* words, i64 count, float* to) {
  auto* from = reinterpret_cast<const Half*>(words);
  i64 i = 0;
  for (; i + kLanes <= 2 * count; i += kLanes) store(to + i, load_widened(from + i));
  for (; i < 2 * count; i++) to[i] = widen(from[i]);
}

template <class Half>
bool widen_row(const Weights& weights, const float* row, float* to) {
  widen_words<Half>(row, weights.depth, to);
  return true;
}

// A word of bfloat16 holds both elements of a column. Float16 has no unit that would want that.
NPU_INLINE Vec load_part(const bf16* step, int vector, int part) {
  return WidenedBfloat16::right(reinterpret_cast<const float*>(step) + vector * kLanes, part);
}

NPU_INLINE Vec load_part(const f16* step, int vector, int part) {
  return load_widened(step + part * kPanel + vector * kLanes);
}

template <class Half>
struct HalfRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    constexpr int kVectors = kCount * kPanelVectors;
    constexpr i64 kRun = 256;  // so that a long sum rounds no worse than it does in blocks
    const Panels panels = panels_of(weights, spread);
    for (i64 first = 0; first < weights.depth; first += kRun) {
      Vec sums[kVectors] = {};
      for (i64 k = first, end = lesser(first + kRun, weights.depth); k < end; k++) {
        NPU_UNROLL
        for (int i = 0; i < 2 * kVectors; i++) {
          const int part = i / kVectors, v = i % kVectors;
          auto* panel =
              reinterpret_cast<const Half*>(panels.data + v / kPanelVectors * panels.stride);
          add_product(sums[v], splat(row[2 * k + part]),
                      load_part(panel + 2 * k * kPanel, v % kPanelVectors, part));
        }
      }
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++)
        store(to + v * kLanes, first ? load(to + v * kLanes) + sums[v] : sums[v]);
    }
  }
};

void expand_float16(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  auto* from = reinterpret_cast<const float*>(panels_of(weights, panel, first).data);
  widen_words<f16>(from, depth * kPanel, to);
}

constexpr Unit kWidenedFloat16s[] = {{multiply_float_strip, kVectorBlocking, true}};

}  // namespace

const Format kBfloat16Input = {32,
                               2,
                               pack_elements<bf16, 2>,
                               table::kBfloat16s,
                               nullptr,
                               multiply_row<HalfRow<bf16>>,
                               widen_row<bf16>,
                               widen_words<bf16>};
const Format kFloat16Input = {32,
                              2,
                              pack_elements<f16>,
                              kWidenedFloat16s,
                              expand_float16,
                              multiply_row<HalfRow<f16>>,
                              widen_row<f16>,
                              widen_words<f16>};

}  // namespace npu

// Many rows of bfloat16 times `kInt8` or `kInt4`, on the unit for bfloat16. Weights are rounded to
// that type, as the model itself rounds them.
#include "integer_weights.h"
#include "unit_table.h"

namespace npu {
namespace {

constexpr bool kHasUnit =
#if NPU_AVX512_BF16
    true;
#else
    false;
#endif
// Fewer would not fill a strip, and so not repay rounding the weights.
constexpr i64 kMinRows = 8;

// In the high half of each word. A NaN must have no low bits, which could carry into its sign.
NPU_INLINE Words rounded(Vec x) { return Words(x) + 0x7fff + (Words(x) >> 16 & 1); }

template <bool kPacked>
void expand_to_pairs(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  const char* from = panels_of(weights, panel, 0).data;
  const Groups groups(weights, panel);
  for (i64 word = first, group = first / weights.group; word < first + depth; group++) {
    Vec scales[kPanelVectors];
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++) {
      const Vec scale = groups.scale(group, j);
      scales[j] = scale == scale ? scale : splat(__builtin_nanf(""));
    }
    const i64 end = lesser(first + depth, (group + 1) * weights.group);
    for (; word < end; word += kNibbles / 2, to += kNibbles / 2 * kPanel) {
      NPU_UNROLL
      for (int v = 0; v < kNibbles / 2 * kPanelVectors; v++) {
        const int step = v / kPanelVectors * 2, j = v % kPanelVectors;
        const Words low = rounded(stored<kPacked>(from, 2 * word, step, j) * scales[j]);
        const Words high = rounded(stored<kPacked>(from, 2 * word, step + 1, j) * scales[j]);
        store(to + v * kLanes, Vec(low >> 16 | (high & 0xffff0000)));
      }
    }
  }
}

void narrow_row(const float* from, i64 words, float* to) {
#pragma omp simd
  for (i64 i = 0; i < 2 * words; i++)
    reinterpret_cast<u16*>(to)[i] = reinterpret_cast<const u32*>(from)[i] >> 16;
}

// The same storage, with two elements to a step.
template <bool kPacked>
constexpr Format kPairs = {
    kPacked ? 8 : 16, 2,       nullptr, table::kBfloat16s, expand_to_pairs<kPacked>, nullptr,
    nullptr,          nullptr, false,   narrow_row};

}  // namespace

void packed_matmul_of_bfloat16(Context& context, const float* left, i64 rows, i64 row_stride,
                               const Weights& weights, Epilogue epilogue) {
  if constexpr (kHasUnit) {
    const auto& [format, depth, columns, data, group, scales, zeros] = weights;
    if (rows >= kMinRows && !zeros && group % (2 * kDepthUnit) == 0) {
      const Format& pairs = &format == &kInt4 ? kPairs<true> : kPairs<false>;
      return packed_matmul(context, left, rows, row_stride,
                           {pairs, depth / 2, columns, data, group / 2, scales}, epilogue);
    }
  }
  packed_matmul_of_halves(context, left, rows, row_stride, weights, epilogue);
}

}  // namespace npu

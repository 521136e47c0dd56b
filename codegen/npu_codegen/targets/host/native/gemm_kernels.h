// Part of gemm.cpp: the micro-kernels, which keep a tile of sums in registers.
#pragma once

#include "gemm.h"
#include "strips.h"

namespace npu {
namespace {

// Spreads the fetching of upcoming memory evenly over a block's arithmetic. It walks kStrip rows
// side by side; a kernel fetches a line of each once in kLineFloats steps of depth.
struct Prefetcher {
  const char* rows;
  i64 stride, offset, step;
  i64 calls_per_strip, calls_left, strips_left;

  NPU_INLINE Prefetcher(const Upcoming& upcoming, i64 calls, i64 depth) {
    rows = static_cast<const char*>(upcoming.data);
    stride = upcoming.stride_bytes;
    offset = 0;
    strips_left = upcoming.rows;
    step = calls_left = calls_per_strip = 0;
    if (strips_left == 0) return;
    strips_left = ceil_div(upcoming.rows, kStrip);
    calls_left = calls_per_strip = greater<i64>(1, calls / strips_left);
    i64 fetches = calls_per_strip * ceil_div(greater<i64>(depth, 1), kLineFloats);
    step = lesser(ceil_div(upcoming.row_bytes, fetches), kLineBytes);
  }

  NPU_INLINE void finish_call(const char* reached) {
    offset = reached - rows;
    if (--calls_left != 0) return;
    calls_left = calls_per_strip;
    offset = 0;
    rows += kStrip * stride;
    if (--strips_left == 0) step = 0;
  }
};

NPU_INLINE void fetch_lines(const char* first, i64 stride) {
  NPU_UNROLL
  for (int i = 0; i < kStrip; i++, advance(first, stride)) fetch_ahead(first);
}

// What is known of the left operand, when the right one is packed. With that, steps are unrolled,
// which counts where another thread shares the core's decoder.
enum class Adjacent { unknown, depth, rows };

// kRows rows of the left operand times some panels, of which the first kVectors vectors are used.
template <int kRows, int kVectors, Adjacent kAdjacent = Adjacent::unknown>
__attribute__((noinline)) void multiply_panels(const Block& block, i64 row, Range panels,
                                               Prefetcher& prefetcher) {
  constexpr i64 kSteps = 8;
  const i64 row_stride = kAdjacent == Adjacent::rows ? 1 : block.left_row_stride;
  const i64 left_step = kAdjacent == Adjacent::depth ? 1 : block.left_depth_stride;
  const i64 right_step = kAdjacent == Adjacent::unknown ? block.panel_depth_stride : kPanel;
  for (i64 panel = panels.first; panel < panels.first + panels.count; panel++) {
    StripReader<kRows, kAdjacent == Adjacent::rows> left(block.left + row * row_stride, row_stride);
    const float* right = block.panels + panel * block.panel_stride;
    const char* upcoming = prefetcher.rows + prefetcher.offset;
    Vec sums[kRows][kVectors] = {};
    for (i64 remaining = block.depth; remaining > 0; remaining -= kLineFloats) {
      if (prefetcher.step) fetch_lines(upcoming, prefetcher.stride);
      upcoming += prefetcher.step;
      i64 k = lesser(remaining, kLineFloats);
      for (; kAdjacent != Adjacent::unknown && k >= kSteps; k -= kSteps) {
        NPU_UNROLL
        for (int i = 0; i < kSteps; i++) {
          left.add_outer_product(sums, kAdjacent == Adjacent::depth ? i : 0, right + i * kPanel);
          if (kAdjacent == Adjacent::rows) left.move(left_step);
        }
        if (kAdjacent == Adjacent::depth) left.move(kSteps);
        advance(right, kSteps * kPanel);
      }
      for (; k > 0; k--) {
        left.add_outer_product(sums, 0, right);
        left.move(left_step), advance(right, right_step);
      }
    }
    const i64 result_stride = block.result_stride;
    float* result = block.result + row * result_stride + panel * kPanel;
    if (block.accumulate) {
      const float* earlier = result;
      NPU_UNROLL
      for (int i = 0; i < kRows; i++, advance(earlier, result_stride)) {
        NPU_UNROLL
        for (int j = 0; j < kVectors; j++) sums[i][j] += load(earlier + j * kLanes);
      }
    }
    NPU_UNROLL
    for (int i = 0; i < kRows; i++, advance(result, result_stride)) {
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) store(result + j * kLanes, sums[i][j]);
    }
    prefetcher.finish_call(upcoming);
  }
}

// The unrolled kernels need whole packed panels.
template <int kRows>
NPU_INLINE void multiply_unrolled(const Block& block, i64 row, Range panels,
                                  Prefetcher& prefetcher) {
  if (block.left_depth_stride == 1)
    return multiply_panels<kRows, kPanelVectors, Adjacent::depth>(block, row, panels, prefetcher);
  multiply_panels<kRows, kPanelVectors, Adjacent::rows>(block, row, panels, prefetcher);
}

NPU_INLINE bool unrolls(const Block& block) {
  return block.panel_depth_stride == kPanel &&
         (block.left_depth_stride == 1 || block.left_row_stride == 1);
}

template <int kVectors>
NPU_INLINE void multiply_strip(const Block& block, Range rows, Range panels,
                               Prefetcher& prefetcher) {
  if (kVectors == kPanelVectors && rows.count >= kStrip && unrolls(block)) {
    if (rows.count == kStrip)
      return multiply_unrolled<kStrip>(block, rows.first, panels, prefetcher);
    return multiply_unrolled<kTallStrip>(block, rows.first, panels, prefetcher);
  }
  if (kVectors < kPanelVectors && rows.count == kTallStrip) {
    multiply_panels<kTallStrip, kPanelVectors / 2>(block, rows.first, panels, prefetcher);
  } else if (rows.count == kStrip) {
    multiply_panels<kStrip, kVectors>(block, rows.first, panels, prefetcher);
  } else if (rows.count == 4) {
    multiply_panels<4, kVectors>(block, rows.first, panels, prefetcher);
  } else if (rows.count == 2) {
    multiply_panels<2, kVectors>(block, rows.first, panels, prefetcher);
  } else {
    multiply_panels<1, kVectors>(block, rows.first, panels, prefetcher);
  }
}

// Up to kStrip rows times kColumns columns, with the lanes along the depth.
template <int kColumns>
__attribute__((noinline)) void multiply_dots(const Block& block, Range rows, i64 column,
                                             const float* right, Prefetcher& prefetcher) {
  const i64 depth = block.depth;
  const float* left[kStrip];  // a short strip repeats its last row
  NPU_UNROLL
  for (i64 i = 0; i < kStrip; i++)
    left[i] = block.left + (rows.first + lesser(i, rows.count - 1)) * block.left_row_stride;
  const char* upcoming = prefetcher.rows + prefetcher.offset;
  Vec sums[kStrip][kColumns] = {};
  i64 k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    if (k % kLineFloats == 0 && prefetcher.step) {
      fetch_lines(upcoming, prefetcher.stride);
      upcoming += prefetcher.step;
    }
    NPU_UNROLL
    for (int i = 0; i < kStrip; i++) {
      Vec vector = load(left[i] + k);
#if defined(__AVX__) && NPU_LANES == 8
      if (kColumns > 1) asm("" : "+x"(vector));  // or GCC loads it again for each column
#endif
      NPU_UNROLL
      for (int j = 0; j < kColumns; j++) sums[i][j] += vector * load(right + j * depth + k);
    }
  }
  prefetcher.finish_call(upcoming);
  constexpr int kCount = kStrip * kColumns;
  auto sum = [&](int i) __attribute__((always_inline)) {
    return sums[i % kCount / kColumns][i % kColumns];
  };
  float totals[kCount + 3];
  NPU_UNROLL
  for (int i = 0; i < kCount; i += 4)
    store_quad(totals + i, sum_lanes(sum(i), sum(i + 1), sum(i + 2), sum(i + 3)));
  for (; k < depth; k++)
    for (i64 i = 0; i < rows.count * kColumns; i++)
      totals[i] += block.left[(rows.first + i / kColumns) * block.left_row_stride + k] *
                   right[i % kColumns * depth + k];
  const i64 result_stride = block.result_stride;
  const bool accumulate = block.accumulate;
  float* result = block.result + rows.first * result_stride + column;
  for (i64 i = 0; i < rows.count; i++, result += result_stride) {
    NPU_UNROLL
    for (int j = 0; j < kColumns; j++)
      result[j] = totals[i * kColumns + j] + (accumulate ? result[j] : 0);
  }
}

// Four rows are the fewest that hide the latency of a multiply-add, so eight are split evenly.
NPU_INLINE i64 strip_rows(i64 remaining) {
  if (remaining >= kStrip && (remaining != 8 || kStrip == 8)) return kStrip;
  return remaining >= 4 ? 4 : lesser<i64>(remaining, 2);
}

}  // namespace

void multiply(const Block& block) {
  i64 dots = block.dots ? dot_columns(block.columns, block.depth) : 0;
  i64 half_panels = ceil_div(block.columns - dots, kPanel / 2), panels = half_panels / 2;
  i64 calls_per_strip = half_panels ? ceil_div(half_panels, 2) : ceil_div(dots, 2);
  const i64 tall = panels && unrolls(block) ? tall_rows(block.rows, block.left_row_stride) : 0;
  Prefetcher prefetcher(block.upcoming, calls_per_strip * count_strips(block.rows, tall),
                        block.depth);
  // Beside panels, dot products are too brief to take a share of the fetching.
  Prefetcher idle({}, 0, 0);
  Prefetcher& dot_prefetcher = half_panels ? idle : prefetcher;
  for (Range rows = {0, 0}; rows.first < block.rows; rows.first += rows.count) {
    i64 remaining = block.rows - rows.first;
    rows.count = rows.first < tall ? kTallStrip
                 : half_panels     ? strip_rows(remaining)
                                   : lesser<i64>(remaining, kStrip);
    if (panels) multiply_strip<kPanelVectors>(block, rows, {0, panels}, prefetcher);
    if (half_panels % 2) multiply_strip<kPanelVectors / 2>(block, rows, {panels, 1}, prefetcher);
    for (i64 dot = 0; dot < dots; dot += 2) {
      auto* kernel = dot + 1 < dots ? multiply_dots<2> : multiply_dots<1>;
      for (i64 row = 0; row < rows.count; row += kStrip)
        kernel(block, {rows.first + row, lesser<i64>(kStrip, rows.count - row)},
               block.columns - dots + dot, block.dots + dot * block.depth, dot_prefetcher);
    }
  }
}

}  // namespace npu

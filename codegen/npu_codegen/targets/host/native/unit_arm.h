// Arm's dot products of bytes, and its products of small matrices of bytes (i8mm) and bfloat16.
#pragma once

#include "strips.h"
#include "units.h"

#if defined(__aarch64__) && NPU_LANES == 4
namespace npu::arm {

#ifdef __ARM_FEATURE_DOTPROD
#define NPU_ARM_DOT 1
// No form of it multiplies unsigned bytes by signed ones. So the weights get 128 added, and each
// row's sums start at what makes up for that.
struct DotBytes : WordArithmetic<IntVec> {
  static NPU_INLINE Vec right(const float* from, int) {
    return Vec(IntVec(load(from)) ^ i32(0x80808080));
  }

  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
    asm("udot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  }

  static i32 start(const float* row, i64 depth) {
    const Vec added = Vec(IntVec{} + i32(0x80808080));
    IntVec sums = {}, rest = {};
    i64 k = 0;
    for (; k + kLanes <= depth; k += kLanes) add(sums, load(row + k), added);
    for (; k < depth; k++) add(rest, broadcast(row + k), added);
    return -(sums[0] + sums[1] + sums[2] + sums[3] + rest[0]);
  }
};
#endif

// These multiply two rows by two columns, each two words deep.
#ifdef __ARM_FEATURE_MATMUL_INT8
#define NPU_ARM_I8MM 1
struct MatrixBytes {
  using Sum = IntVec;
  static NPU_INLINE void add(IntVec& sum, Vec rows, Vec columns) {
    asm("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
  }
};
#endif

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define NPU_ARM_BF16 1
struct MatrixBfloat16 {
  using Sum = Vec;
  static NPU_INLINE void add(Vec& sum, Vec rows, Vec columns) {
    asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
  }
};
#endif

constexpr Blocking kMatrixBlocking = {kStrip, 2, kVectorBlocking.depth, 2};

// Adds one or two words of depth from `k` on. A missing one is zero on both sides.
template <class Arithmetic, int kWords, int kPairs>
NPU_INLINE void add_words(typename Arithmetic::Sum (&sums)[kPairs][2 * kPanelVectors],
                          const float* const (&rows)[2 * kPairs], i64 k, const float* right) {
  typedef u64 Doubles __attribute__((vector_size(16)));
  Vec left[kPairs];
  NPU_UNROLL
  for (int i = 0; i < kPairs; i++) {
    u64 upper = 0, lower = 0;
    __builtin_memcpy(&upper, rows[2 * i] + k, 4 * kWords);
    __builtin_memcpy(&lower, rows[2 * i + 1] + k, 4 * kWords);
    left[i] = Vec(Doubles{upper, lower});
  }
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++) {
    const Vec first = load(right + j * kLanes);
    const Vec second = kWords == 2 ? load(right + kPanel + j * kLanes) : Vec{};
    const Vec low = shuffle<Interleave<1, 0>>(first, second);
    const Vec high = shuffle<Interleave<1, 1>>(first, second);
    NPU_UNROLL
    for (int i = 0; i < kPairs; i++) {
      Arithmetic::add(sums[i][2 * j], left[i], low);
      Arithmetic::add(sums[i][2 * j + 1], left[i], high);
    }
    asm volatile("" ::: "memory");  // or all loads come first, and the sums are spilled
  }
}

template <class Arithmetic, int kPairs = kStrip / 2>
void multiply_matrices(const Product& product, i64 count) {
  if constexpr (kPairs > 1)
    if (count <= 2 * kPairs - 2) return multiply_matrices<Arithmetic, kPairs - 1>(product, count);
  const float* rows[2 * kPairs];  // an odd last row is repeated
  NPU_UNROLL
  for (i64 i = 0; i < 2 * kPairs; i++)
    rows[i] = product.left + lesser(i, count - 1) * product.left_stride;
  const i64 depth = product.depth;
  const i64 fetch_step = ceil_div(product.upcoming_bytes, greater<i64>(depth / 2, 1));
  for (i64 panel = 0; panel < product.count; panel++) {
    auto* right =
        reinterpret_cast<const float*>(product.panels.data + panel * product.panels.stride);
    const char* upcoming = product.upcoming.data + panel * product.upcoming.stride;
    typename Arithmetic::Sum sums[kPairs][2 * kPanelVectors] = {};
    for (i64 k = 0; k + 2 <= depth; k += 2, right += 2 * kPanel, upcoming += fetch_step) {
      fetch_ahead(upcoming);
      add_words<Arithmetic, 2>(sums, rows, k, right);
    }
    if (depth % 2) add_words<Arithmetic, 1>(sums, rows, depth - 1, right);
    NPU_UNROLL
    for (int i = 0; i < 2 * kPairs; i++) {
      if (i == count) break;
      float* to = product.sums + i * product.sums_stride + panel * kPanel;
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        const Vec low = to_float(sums[i / 2][2 * j]), high = to_float(sums[i / 2][2 * j + 1]);
        const Vec sum =
            i % 2 ? shuffle<Interleave<2, 1>>(low, high) : shuffle<Interleave<2, 0>>(low, high);
        store(to + j * kLanes, product.accumulate ? sum + load(to + j * kLanes) : sum);
      }
    }
  }
}

}  // namespace npu::arm
#endif

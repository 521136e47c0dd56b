// The micro-kernel for instructions that multiply vectors of words lane by lane.
#pragma once

#include "strips.h"
#include "units.h"

namespace npu {

template <int kFirst, int kEnd>
NPU_INLINE void fetch_lines(const char* start) {
  NPU_UNROLL
  for (int line = kFirst; line < kEnd; line++) fetch_ahead(start + line * kLineBytes);
}

template <class Arithmetic, int kRows>
__attribute__((noinline)) void multiply_rows(const Product& product) {
  using Sum = typename Arithmetic::Sum;
  constexpr i64 kSteps = 8, kParts = Arithmetic::kParts;
  // Half of the lines that a turn reads, so that two strips can fetch all that they will need.
  constexpr i64 kFetchLines = kLanes == 16 ? 8 : 4;
  const i64 stride = product.left_stride, turns = product.depth / kSteps;
  const i64 fetch_step =
      lesser(ceil_div(product.upcoming_bytes, greater<i64>(turns, 1)), kFetchLines * kLineBytes);
  Sum starts[kRows];
  NPU_UNROLL
  for (int i = 0; i < kRows; i++)
    starts[i] = Sum{} + Arithmetic::start(product.left + i * stride, product.depth);
  for (i64 panel = 0; panel < product.count; panel++) {
    StripReader<kRows> left(product.left, stride);
    auto* right =
        reinterpret_cast<const float*>(product.panels.data + panel * product.panels.stride);
    const char* upcoming = product.upcoming.data + panel * product.upcoming.stride;
    const float* next_rows = product.upcoming_left + 2 * panel % greater(kRows, kStrip) * stride;
    Sum sums[kRows][kPanelVectors];
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) sums[i][j] = starts[i];
    }
    for (i64 turn = turns; turn > 0; turn--) {
      fetch_ahead(upcoming);
      fetch_ahead(next_rows);
      NPU_UNROLL
      for (int k = 0; k < kSteps; k++) {
        if (k == kSteps / 2) {
          fetch_ahead(next_rows + stride);
          if (fetch_step > kLineBytes) fetch_lines<1, 4>(upcoming);
        }
        if (k == kSteps - 2 && fetch_step > 4 * kLineBytes) fetch_lines<4, kFetchLines>(upcoming);
        left.template add_outer_product<Arithmetic>(sums, k, right + k / kParts * kPanel);
      }
      left.move(kSteps), advance(next_rows, kSteps);
      advance(right, kSteps / kParts * kPanel), advance(upcoming, fetch_step);
    }
    for (i64 rest = product.depth % kSteps; rest > 0; rest -= kParts) {
      NPU_UNROLL
      for (int k = 0; k < kParts; k++) left.template add_outer_product<Arithmetic>(sums, k, right);
      left.move(kParts), advance(right, kPanel);
    }
    const i64 sums_stride = product.sums_stride;
    const bool accumulate = product.accumulate;
    float* to = product.sums + panel * kPanel;
    if constexpr (Arithmetic::kFinishes) {
      if (panel < product.finished) {
        if (accumulate) add_rows(to, sums_stride, sums);
        store_finished(*product.finish, product.row, product.column + panel * kPanel, sums);
        continue;
      }
    }
    NPU_UNROLL
    for (int i = 0; i < kRows; i++, advance(to, sums_stride)) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        Vec sum = to_float(sums[i][j]);
        store(to + j * kLanes, accumulate ? sum + load(to + j * kLanes) : sum);
      }
    }
  }
}

template <class Arithmetic, int kRows = kTallStrip>
void multiply_strip(const Product& product, i64 rows) {
  if (rows == kRows) return multiply_rows<Arithmetic, kRows>(product);
  if constexpr (kRows > 1)
    multiply_strip<Arithmetic, (kRows > kStrip ? kStrip : kRows - 1)>(product, rows);
}

// The arithmetic of processors that have no instruction for a type.

// Pairs of bfloat16 on the right, widened in registers. That takes no multiplier's time.
struct WidenedBfloat16 : FloatArithmetic {
  static constexpr int kParts = 2;
  static constexpr bool kFinishes = false;

  static NPU_INLINE Vec right(const float* from, int part) {
    if (part) return Vec(IntVec(load(from)) & ~0xffff);
#if NPU_FULL_X86_VECTORS
    IntVec words;  // GCC would keep them for the other part, in registers that the sums need
    asm("vmovups %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const UnalignedVec*>(from)));
    return Vec(words << 16);
#else
    return Vec(IntVec(load(from)) << 16);
#endif
  }
};

typedef i16 Shorts __attribute__((vector_size(4 * NPU_LANES)));

struct PlainShorts : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
#if NPU_FULL_X86_VECTORS
    // As one statement, or the compiler would hold several products at once, and spill the sums.
    IntVec product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
#elif defined(__aarch64__) && NPU_LANES == 4
    IntVec low, high;
    asm("smull %1.4s, %3.4h, %4.4h\n\tsmull2 %2.4s, %3.8h, %4.8h\n\t"
        "addp %1.4s, %1.4s, %2.4s\n\tadd %0.4s, %0.4s, %1.4s"
        : "+w"(sum), "=&w"(low), "=&w"(high)
        : "w"(a), "w"(b));
#else
    IntVec x = IntVec(a), y = IntVec(b);
    sum += (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
  }
};

// Any two products must add up to an int16, or AVX2's instruction saturates.
struct PlainSmallBytes : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
#if NPU_FULL_X86_VECTORS
    static const Shorts ones = Shorts{} + 1;  // there is no register to spare
    IntVec product;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(product)
        : "v"(a), "v"(b), "m"(ones));
#else
    const Shorts x = Shorts(a), y = Shorts(b);
    const IntVec pairs = IntVec((x & 255) * (y << 8 >> 8) + (x >> 8 & 255) * (y >> 8));
    sum += (pairs << 16 >> 16) + (pairs >> 16);
#endif
  }
};

// This is slower than 16-bit elements. Only what was compiled for another machine gets here.
struct PlainBytes : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
    const Shorts x = Shorts(a), y = Shorts(b);
    PlainShorts::add(sum, Vec(x & 255), Vec(y << 8 >> 8));
    PlainShorts::add(sum, Vec(x >> 8 & 255), Vec(y >> 8));
  }
};

}  // namespace npu

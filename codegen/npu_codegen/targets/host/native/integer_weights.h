// What the units for `kInt8` and `kInt4` share. Where they multiply integers, they cut a row into
// blocks, and write each as whole multiples of a power of two that suits its largest element.
#pragma once

#include "panels.h"

namespace npu {

// A word holds eight steps of depth of one column, each with 8 added: the first four in the low
// halves of its bytes, and the others in the high. Groups and the depth are multiples of eight.
constexpr int kNibbles = 8, kNibbleBias = 8;
constexpr int nibble_shift(int step) { return step % 4 * 8 + step / 4 * 4; }
typedef u32 Words __attribute__((vector_size(4 * NPU_LANES)));

// Stored as `kInt4` is. It rounds a single row to the digits that halves need.
extern const Format kInt4ByHalves;

// The scales and zeros of the panels from one on, by their vectors.
struct Groups {
  const float *scales, *zeros;
  i64 stride;

  Groups(const Weights& weights, i64 panel, i64 step = 1) {
    stride = panel_bytes(ceil_div(weights.depth, weights.group), 32) / sizeof(float);
    scales = weights.scales + panel * stride;
    zeros = weights.zeros ? weights.zeros + panel * stride : nullptr;
    stride *= step;
  }

  NPU_INLINE i64 offset(i64 group, int vector) const {
    return vector / kPanelVectors * stride + group * kPanel + vector % kPanelVectors * kLanes;
  }
  NPU_INLINE Vec scale(i64 group, int vector) const { return load(scales + offset(group, vector)); }
  NPU_INLINE Vec zero(i64 group, int vector) const {
    return zeros ? load(zeros + offset(group, vector)) : Vec{};
  }
};

NPU_INLINE IntVec load_bytes(const i8* from) {
  typedef i8 Bytes __attribute__((vector_size(NPU_LANES), aligned(1)));
  const Bytes& bytes = *reinterpret_cast<const Bytes*>(from);
#if NPU_FULL_X86_VECTORS
  IntVec widened;  // GCC would widen in several steps
  asm("vpmovsxbd %1, %0" : "=v"(widened) : "m"(bytes));
  return widened;
#else
  return __builtin_convertvector(bytes, IntVec);
#endif
}

// Vector `j` of a panel's integers, as floats, at `step` of the kNibbles that start at depth `k`.
// `kPacked` is for `kInt4`.
template <bool kPacked>
NPU_INLINE Vec stored(const char* panel, i64 k, int step, int j) {
  if (!kPacked)
    return to_float(
        load_bytes(reinterpret_cast<const i8*>(panel) + (k + step) * kPanel + j * kLanes));
  auto* from = reinterpret_cast<const float*>(panel) + u64(k) / kNibbles * kPanel + j * kLanes;
  // Without their bias, the nibbles only need their signs extended.
  return to_float(IntVec((Words(load(from)) ^ 0x88888888) << (28 - nibble_shift(step))) >> 28);
}

constexpr i64 kBlock = 32;

// Exponents here are a float's own field, which has 127 added.
NPU_INLINE float power_of(i32 exponent) { return bit_cast<float>(exponent << 23); }

// Adding this rounds a float below 2^22 to an integer, and leaves that in the sum's low bits.
constexpr float kIntegerRounder = 0x1.8p23f;

// The exponents of a row's elements: the largest, and the mean of those that aren't zero.
struct Exponents {
  i32 largest, typical;

  Exponents(const float* row, i64 depth) {
    i32 most = 0, sum = 0, count = 0;
#pragma omp simd reduction(max : most) reduction(+ : sum, count)
    for (i64 k = 0; k < depth; k++) {
      const i32 magnitude = reinterpret_cast<const i32*>(row)[k] & 0x7fffffff;
      most = most < magnitude ? magnitude : most, sum += magnitude >> 23, count += magnitude != 0;
    }
    largest = count ? most >> 23 : 127, typical = count ? sum / count : 127;
  }

  // Whether integers can stand for the row. They can't if it has a NaN or an infinity, is near the
  // ends of float's range, or has an outlier of more than 2^spread times its typical element.
  bool allow_integers(i32 spread) const {
    return largest < 127 + 90 && typical > 127 - 70 && largest - typical <= spread;
  }
};
constexpr i32 kLeastExponent = 127 - 100;  // for a block that is all but zero

typedef i32 IntQuad __attribute__((vector_size(16)));

// The exponent of the largest of `count` floats, which is a multiple of 8. One that is just short
// of a power of two counts as that, since it may be rounded to it.
NPU_INLINE i32 largest_exponent(const float* from, i64 count) {
  const auto larger = [](IntQuad a, IntQuad b) { return a > b ? a : b; };
  IntQuad most = {};
  for (i64 i = 0; i < count; i += 8)
    most = larger(most, larger(IntQuad(load_quad(from + i)) & 0x7fffffff,
                               IntQuad(load_quad(from + i + 4)) & 0x7fffffff));
  most = larger(most, IntQuad{most[2], most[3], most[0], most[1]});
  return greater((greater(most[0], most[1]) + 0x200) >> 23, kLeastExponent);
}

}  // namespace npu

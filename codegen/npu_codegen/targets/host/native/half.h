// The 16-bit floats, as storage only. Conversions round to nearest even, and use no branches so
// that loops over them vectorise.
#pragma once

#include "runtime.h"

namespace npu {

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

NPU_INLINE float widen(bf16 x) { return bit_cast<float>(u32{x.bits} << 16); }

NPU_INLINE float widen(f16 x) {
  i32 magnitude = (x.bits & 0x7fff) << 13;
  i32 rebias = (127 - 15) << 23;
  i32 normal = magnitude + (magnitude >= 0x7c00 << 13 ? 2 * rebias : rebias);
  // Scaling an integer avoids float32 subnormals, which are slow and may be flushed.
  i32 subnormal = bit_cast<i32>(static_cast<float>(magnitude) * 0x1p-37f);
  u32 bits = magnitude < 0x0400 << 13 ? subnormal : normal;
  return bit_cast<float>(bits | (x.bits & 0x8000u) << 16);
}

NPU_INLINE bf16 to_bf16(float x) {
  u32 bits = bit_cast<u32>(x);
  u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<u16>(x != x ? 0x7fc0 : rounded)};
}

NPU_INLINE f16 to_f16(float x) {
  u32 bits = bit_cast<u32>(x);
  i32 magnitude = bits & 0x7fffffff;
  // Floats near 0.5 are 2^-24 apart, as f16's subnormals are, so the addition does the rounding.
  i32 subnormal = bit_cast<i32>(__builtin_fabsf(x) + 0.5f) - 0x3f000000;
  i32 normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  i32 result = magnitude < (127 - 14) << 23 ? subnormal : lesser(normal, 0x7c00);
  result = magnitude > 0x7f800000 ? 0x7e00 : result;
  return {static_cast<u16>(result | (bits >> 16 & 0x8000))};
}

}  // namespace npu

// The bits of float16 and bfloat16. A float is rounded to the nearest, and a tie to the even one.
#pragma once

#include <cstdint>
#include <cstring>

namespace npu {

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float from_half(uint16_t bits) {
  const uint32_t size = bits & 0x7fff, sign = uint32_t(bits & 0x8000) << 16;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  const uint32_t subnormal = same_bits<uint32_t>(float(int(size)) * 0x1p-24f);
  return same_bits<float>(sign | (size < 0x400 ? subnormal : normal));
}

inline uint16_t to_half(float value) {
  const uint32_t bits = same_bits<uint32_t>(value), size = bits & 0x7fffffff;
  // Floats near 0.5 are as far apart as float16's subnormal numbers, so the sum rounds to those.
  const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - 0x3f000000;
  const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t half = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : beyond;
  return uint16_t((bits >> 16 & 0x8000) | half);
}

inline uint16_t to_bfloat(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  return value != value ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace npu

// Transcendental functions as straight-line scalar code, which compilers vectorise where a call to
// libm would stop them. The polynomials are weighted minimax fits.
#pragma once

#include "runtime.h"

namespace npu {
namespace math {

NPU_INLINE float fma(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Coefficients in rising order.
NPU_INLINE float polynomial(float, float constant) { return constant; }

template <class... Floats>
NPU_INLINE float polynomial(float x, float constant, Floats... higher) {
  return fma(polynomial(x, higher...), x, constant);
}

NPU_INLINE i32 bits_of(float x) { return bit_cast<i32>(x); }
NPU_INLINE float from_bits(u32 bits) { return bit_cast<float>(bits); }

// Adding this rounds a small float to an integer n, and leaves n + 127 in the sum's low bits.
constexpr float kRounder = 0x1.8p23f + 127;

NPU_INLINE float power_of_two(float rounded) { return from_bits(u32(bits_of(rounded)) << 23); }

// exp(x) = 2^n * (1 + fraction), where `rounded` is n + kRounder.
struct Exponential {
  float rounded, fraction;
};

NPU_INLINE Exponential split_exp(float x) {
  float rounded = fma(x, 1.44269504f, kRounder), n = rounded - kRounder;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  float r = fma(n, -1.42860677e-6f, fma(n, -0x1.62e4p-1f, x));
  float tail = polynomial(r, 0.5f, 0.16666545f, 0.041666403f, 0.008366403f, 0.0013940652f);
  return {rounded, fma(r * r, tail, r)};
}

// exp(x) - 1 for |x| < 87, accurate near zero too.
NPU_INLINE float bounded_expm1(float x) {
  Exponential e = split_exp(x);
  float scale = power_of_two(e.rounded);
  return fma(scale, e.fraction, scale - 1);
}

// 2^r for |r| <= 1/2.
constexpr float kExp2[] = {1.0f, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269406f};

// For low < 0 < high. Compilers make this two cheap instructions, but they would compare and blend
// floats. A NaN becomes one of the bounds.
NPU_INLINE float bounded(float x, float low, float high) {
  return from_bits(lesser<u32>(lesser(bits_of(x), bits_of(high)), bits_of(low)));
}

// 1 + 2^(n + r), where `rounded` is n + kRounder. It is 1 at n = -127, and infinity at 128.
NPU_INLINE float one_plus_exp2(float rounded, float r) {
  float power = polynomial(r, kExp2[0], kExp2[1], kExp2[2], kExp2[3], kExp2[4], kExp2[5]);
  return fma(power_of_two(rounded), power, 1);
}

// x / (1 + 2^exponent)
NPU_INLINE float gated(float x, float exponent) {
  exponent = bounded(exponent, -127, 128);
  float rounded = exponent + kRounder;
  return x / one_plus_exp2(rounded, exponent - (rounded - kRounder));
}

}  // namespace math

NPU_INLINE float exp_f32(float x) {
  using namespace math;
  Exponential e = split_exp(x);
  // 2^n as two factors, so that results overflow and turn subnormal where they should.
  i32 n = bits_of(e.rounded) - bits_of(kRounder), half = n >> 1;
  float first = from_bits(u32(half + 127) << 23), second = from_bits(u32(n - half + 127) << 23);
  float result = fma(first, e.fraction, first) * second;
  result = x < -104.0f ? 0.0f : result;
  return x > 89.0f ? __builtin_inff() : result;
}

NPU_INLINE float sigmoid_f32(float x) {
  using namespace math;
  float near = bounded(x, -88.7f, 88), rounded = fma(near, -1.44269504f, kRounder);
  float r = fma(near, -1.925963e-8f, fma(near, -1.44269504f, kRounder - rounded));
  return from_bits(bits_of(1) | -(x != x)) / one_plus_exp2(rounded, r);
}

NPU_INLINE float tanh_f32(float x) {
  float magnitude = __builtin_fabsf(x), e = math::bounded_expm1(2 * magnitude);
  return __builtin_copysignf(magnitude > 10 ? 1.0f : e / (e + 2), x);
}

NPU_INLINE float erf_f32(float x) {
  using namespace math;
  float a = __builtin_fabsf(x);
  float log_erfc = a * polynomial(a, -1.1283792f, -0.63661516f, -0.10282924f, 0.01937993f,
                                  -0.00030921286f, -0.0011614645f, 0.00034351958f, -3.482074e-05f);
  return __builtin_copysignf(a > 4 ? 1.0f : bounded_expm1(log_erfc), x);
}

NPU_INLINE float log_f32(float x) {
  using namespace math;
  bool subnormal = x < 0x1p-126f;
  i32 bits = bits_of(x * (subnormal ? 0x1p23f : 1.0f));
  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  i32 exponent = (bits - 0x3f3504f3) >> 23;
  float f = from_bits(bits - (u32(exponent) << 23)) - 1;
  float n = static_cast<float>(exponent) - (subnormal ? 23.0f : 0.0f);
  float tail = polynomial(f, -0.49999982f, 0.3333393f, -0.25002632f, 0.19963591f, -0.16551088f,
                          0.14882174f, -0.14430076f, 0.08986315f);
  float result = fma(n, 0.693147181f, fma(f * f, tail, f));
  result = x < __builtin_inff() ? result : x;
  result = x == 0 ? -__builtin_inff() : result;
  return x < 0 ? __builtin_nanf("") : result;
}

// x times the normal distribution function, whose log-odds are close to an odd polynomial.
NPU_INLINE float gelu_f32(float x) {
  using namespace math;
  return gated(x, x * polynomial(x * x, -2.3022094f, -0.10483512f, 9.404922e-05f, 0.00015957994f,
                                 -1.1439834e-05f, 3.816313e-07f, -5.0672373e-09f));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
NPU_INLINE float gelu_tanh_f32(float x) {
  using namespace math;
  return gated(x, x * fma(x * x, -0.10294324f, -2.3022082f));  // -2u / ln 2
}

}  // namespace npu

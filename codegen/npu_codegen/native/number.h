// The numbers of a plan's size expressions, with Python's arithmetic: an int, a Fraction or a
// float.
#pragma once

#include <cmath>
#include <numeric>

#include "failure.h"

namespace npu {

[[noreturn]] inline void too_large() { fail(NPU_BAD_ARGUMENT, "the call's sizes are too large"); }

inline i64 plus(i64 a, i64 b) {
  if (__builtin_add_overflow(a, b, &a)) too_large();
  return a;
}

inline i64 times(i64 a, i64 b) {
  if (__builtin_mul_overflow(a, b, &a)) too_large();
  return a;
}

struct Number {
  i64 top = 0, bottom = 1;  // in lowest terms. `bottom` is 0 for a float
  double real = 0;

  constexpr Number(i64 whole = 0) : top(whole) {}
  static Number of_float(double value) {
    Number number;
    number.bottom = 0;
    number.real = value;
    return number;
  }

  bool is_float() const { return bottom == 0; }
  bool is_true() const { return is_float() ? real != 0 : top != 0; }
  double to_float() const { return is_float() ? real : double(top) / double(bottom); }
  i64 to_int() const {
    if (is_float() && !(std::fabs(real) < 0x1p63)) too_large();
    return is_float() ? i64(real) : top / bottom;
  }
};

// One for each name in the table of `_run/expressions.py` that a deployed plan can call.
namespace python {

inline void require_divisor(Number divisor) {
  if (!divisor.is_true()) fail(NPU_BAD_ARGUMENT, "the call's sizes cause a division by zero");
}

inline Number fraction_(Number top, Number bottom) {
  require_divisor(bottom);
  if (bottom.top == 1) return top;
  if (top.top == INT64_MIN || bottom.top == INT64_MIN) too_large();
  const i64 common = std::gcd(top.top, bottom.top) * (bottom.top < 0 ? -1 : 1);
  Number number(top.top / common);
  number.bottom = bottom.top / common;
  return number;
}

inline Number int_(Number a) { return a.to_int(); }
inline Number trunc_(Number a) { return a.to_int(); }
inline Number float_(Number a) { return Number::of_float(a.to_float()); }
inline Number bool_(Number a) { return a.is_true(); }
inline Number not_(Number a) { return !a.is_true(); }
inline Number pos_(Number a) { return a; }
inline Number and_(Number a, Number b) { return a.top & b.top; }
inline Number or_(Number a, Number b) { return a.top | b.top; }

inline Number add_(Number a, Number b) {
  if (a.is_float() || b.is_float()) return Number::of_float(a.to_float() + b.to_float());
  return fraction_(plus(times(a.top, b.bottom), times(b.top, a.bottom)), times(a.bottom, b.bottom));
}

inline Number mul_(Number a, Number b) {
  if (a.is_float() || b.is_float()) return Number::of_float(a.to_float() * b.to_float());
  return fraction_(times(a.top, b.top), times(a.bottom, b.bottom));
}

inline Number neg_(Number a) { return mul_(a, -1); }
inline Number sub_(Number a, Number b) { return add_(a, neg_(b)); }

inline Number truediv_(Number a, Number b) {
  require_divisor(b);
  return Number::of_float(a.to_float() / b.to_float());
}

inline Number floor_(Number a) {
  if (a.is_float()) return Number::of_float(std::floor(a.real)).to_int();
  return a.top / a.bottom - (a.top % a.bottom < 0);
}

inline Number ceil_(Number a) { return neg_(floor_(neg_(a))); }
inline Number round_(Number a) { return Number::of_float(std::nearbyint(a.to_float())).to_int(); }

inline Number floordiv_(Number a, Number b) {
  if (a.is_float() || b.is_float()) return float_(floor_(truediv_(a, b)));
  return floor_(fraction_(times(a.top, b.bottom), times(a.bottom, b.top)));
}

inline Number mod_(Number a, Number b) { return sub_(a, mul_(floordiv_(a, b), b)); }

inline Number pow_(Number a, Number b) {
  if (a.is_float() || b.bottom != 1 || b.top < 0)
    return Number::of_float(std::pow(a.to_float(), b.to_float()));
  if (b.top == 0) return 1;
  const Number half = pow_(a, b.top / 2);
  return mul_(mul_(half, half), b.top % 2 ? a : Number(1));
}

#define NPU_COMPARISON(name, sign)                                           \
  inline Number name(Number a, Number b) {                                   \
    if (a.is_float() || b.is_float()) return a.to_float() sign b.to_float(); \
    return times(a.top, b.bottom) sign times(b.top, a.bottom);               \
  }
#define NPU_OF_FLOAT(name) \
  inline Number name##_(Number a) { return Number::of_float(std::name(a.to_float())); }
// clang-format off
NPU_COMPARISON(eq_, ==) NPU_COMPARISON(ne_, !=) NPU_COMPARISON(lt_, <)
NPU_COMPARISON(le_, <=) NPU_COMPARISON(gt_, >) NPU_COMPARISON(ge_, >=)
NPU_OF_FLOAT(sqrt) NPU_OF_FLOAT(log2) NPU_OF_FLOAT(sin)
NPU_OF_FLOAT(cos) NPU_OF_FLOAT(tan) NPU_OF_FLOAT(tanh)

inline Number min_(Number a, Number b) { return lt_(b, a).is_true() ? b : a; }
// clang-format on
inline Number max_(Number a, Number b) { return lt_(a, b).is_true() ? b : a; }
inline Number abs_(Number a) { return max_(a, neg_(a)); }

}  // namespace python
}  // namespace npu

#include "elements.h"

#include "half.h"

namespace npu::hexagon {
namespace {

struct Half {
  uint16_t bits;
  explicit Half(double value) : bits(to_half(float(value))) {}
  explicit operator double() const { return from_half(bits); }
};

struct BFloat {
  uint16_t bits;
  explicit BFloat(double value) : bits(to_bfloat(float(value))) {}
  explicit operator double() const { return same_bits<float>(uint32_t(bits) << 16); }
};

struct Bool {
  uint8_t byte;
  explicit Bool(double value) : byte(value != 0) {}
  explicit operator double() const { return byte != 0; }
};

// It wraps, as PyTorch's casts do.
template <class T>
struct Whole {
  T number;
  explicit Whole(double value) : number(T(std::fabs(value) < 0x1p63 ? i64(value) : INT64_MIN)) {}
  explicit operator double() const { return double(number); }
};

template <class Use>
void with_type(NpuType type, char* data, Use use) {
  const auto is = [&](int code, int bits) { return type.code == code && type.bits == bits; };
  if (is(NPU_FLOAT, 16)) return use(reinterpret_cast<Half*>(data));
  if (is(NPU_FLOAT, 32)) return use(reinterpret_cast<float*>(data));
  if (is(NPU_FLOAT, 64)) return use(reinterpret_cast<double*>(data));
  if (is(NPU_BFLOAT, 16)) return use(reinterpret_cast<BFloat*>(data));
  if (is(NPU_BOOL, 8)) return use(reinterpret_cast<Bool*>(data));
  if (is(NPU_UINT, 8)) return use(reinterpret_cast<Whole<uint8_t>*>(data));
  if (is(NPU_INT, 8)) return use(reinterpret_cast<Whole<int8_t>*>(data));
  if (is(NPU_INT, 16)) return use(reinterpret_cast<Whole<int16_t>*>(data));
  if (is(NPU_INT, 32)) return use(reinterpret_cast<Whole<int32_t>*>(data));
  if (is(NPU_INT, 64)) return use(reinterpret_cast<Whole<i64>*>(data));
  fail(NPU_DEVICE_ERROR, "the NPU takes no ", describe(type));
}

}  // namespace

void Ends::add(const double* numbers, i64 count) {
  double low = least, high = most;
  bool has_nan = false;
  for (i64 at = 0; at < count; at++) {
    const double number = numbers[at];
    low = number < low ? number : low;
    high = number > high ? number : high;
    has_nan |= number != number;
  }
  least = has_nan ? NAN : low;
  most = has_nan ? NAN : high;
}

Cursor::Cursor(const Tensor& x) : dtype_(x.dtype), next_(x.data()) {
  for (int axis = x.shape.size - 1; axis >= 0; axis--) {
    const int last = shape_.size - 1;
    if (x.shape[axis] == 1) continue;
    if (last >= 0 && x.strides[axis] == steps_[last] * shape_[last]) {
      shape_[last] *= x.shape[axis];
    } else {
      shape_.push(x.shape[axis]);
      steps_.push(x.strides[axis]);
    }
  }
  if (!shape_.size) shape_.push(1);
}

// Calls `step(first, done, length)` on each stretch of the innermost axis.
template <class Step>
void Cursor::advance(i64 count, Step step) {
  const i64 item = dtype_.bits / 8;
  for (i64 done = 0; done < count;) {
    const i64 length = std::min(count - done, shape_[0] - index_[0]);
    with_type(dtype_, next_ + index_[0] * steps_[0] * item,
              [&](auto* first) { step(first, done, length); });
    done += length;
    if ((index_[0] += length) < shape_[0]) continue;
    index_[0] = 0;
    for (int axis = 1; axis < shape_.size; axis++) {
      const bool wraps = ++index_[axis] == shape_[axis];
      next_ += (wraps ? 1 - shape_[axis] : 1) * steps_[axis] * item;
      if (!wraps) break;
      index_[axis] = 0;
    }
  }
}

void Cursor::read(double* numbers, i64 count) {
  advance(count, [numbers, step = steps_[0]](const auto* first, i64 done, i64 length) {
    for (i64 at = 0; at < length; at++) numbers[done + at] = double(first[at * step]);
  });
}

void Cursor::write(const double* numbers, i64 count) {
  advance(count, [numbers, step = steps_[0]](auto* first, i64 done, i64 length) {
    using Element = std::remove_pointer_t<decltype(first)>;
    for (i64 at = 0; at < length; at++) first[at * step] = Element(numbers[done + at]);
  });
}

Ends ends_of(const Tensor& x) {
  Ends ends;
  each_piece(x, [&](const double* numbers, i64 count) { ends.add(numbers, count); });
  return ends;
}

Ends convert(const Tensor& to, const Tensor& from) {
  Ends ends;
  Cursor target(to);
  each_piece(from, [&](const double* numbers, i64 count) {
    ends.add(numbers, count);
    target.write(numbers, count);
  });
  return ends;
}

}  // namespace npu::hexagon

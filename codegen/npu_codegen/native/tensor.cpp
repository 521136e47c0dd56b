#include "tensor.h"

#include <algorithm>
#include <cstring>

#include "half.h"

namespace npu {

bool operator==(const Sizes& a, const Sizes& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

std::string describe(const Sizes& shape) {
  std::string text;
  for (i64 size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe(NpuType type) {
  const char* const kinds[] = {"int", "uint", "float", nullptr, "bfloat", "complex", "bool"};
  if (type.code > NPU_BOOL || !kinds[type.code]) return "code " + std::to_string(type.code);
  const bool is_bool = type.code == NPU_BOOL && type.bits == 8;
  return kinds[type.code] + (is_bool ? "" : std::to_string(type.bits)) +
         (type.lanes == 1 ? "" : " in " + std::to_string(type.lanes) + " lanes");
}

i64 count_of(const Sizes& shape) {
  return std::accumulate(shape.begin(), shape.end(), i64(1), times);
}

Sizes dense_strides(const Sizes& shape) {
  Sizes strides = shape;
  for (i64 axis = shape.size - 1, step = 1; axis >= 0; axis--) {
    strides[axis] = step;
    step = times(step, std::max<i64>(shape[axis], 1));
  }
  return strides;
}

Tensor Tensor::of(const NpuTensor& given) {
  const Sizes shape(given.shape, given.ndim);
  const Sizes strides = given.strides ? Sizes(given.strides, given.ndim) : dense_strides(shape);
  char* const start = given.data ? static_cast<char*>(given.data) + given.byte_offset : nullptr;
  return {given.dtype, shape, strides, start};
}

NpuTensor Tensor::dlpack() {
  return {data(), {NPU_CPU_MEMORY, 0}, shape.size, dtype, shape.items, strides.items, 0};
}

i64 Tensor::span_bytes() const {
  i64 span = 1;
  for (int axis = 0; axis < shape.size; axis++) {
    if (shape[axis] == 0) return 0;
    span = plus(span, times(shape[axis] - 1, strides[axis]));
  }
  return times(span, item_bytes());
}

bool Tensor::has_strides(const Sizes& wanted) const {
  for (int axis = 0; axis < shape.size; axis++)
    if (shape[axis] > 1 && strides[axis] != wanted[axis]) return false;
  return true;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const auto first = uintptr_t(a.data()), second = uintptr_t(b.data());
  return std::max(first, second) < std::min(first + a.span_bytes(), second + b.span_bytes());
}

static i64 wrapped(i64 at, i64 count) { return at < 0 ? at + count : at; }

Tensor view(Tensor x, Sizes shape) {
  const Tensor old = x;
  const auto refuse = [&] {
    fail(NPU_BAD_ARGUMENT, describe(old.shape), " can't be viewed as ", describe(shape));
  };
  const i64 count = count_of(x.shape), product = count_of(shape);
  for (i64& size : shape.items) size = size == -1 && product ? count / -product : size;
  if (count_of(shape) != count) refuse();
  x.shape = shape;
  x.strides = dense_strides(shape);
  if (count <= 1) return x;
  // From the innermost axis out, each new axis takes its share of a run of evenly spaced elements.
  i64 left = 1, step = 1;
  for (int axis = shape.size - 1, source = old.shape.size - 1; axis >= 0; axis--) {
    for (; left % shape[axis]; left *= old.shape[source--]) {
      if (left == 1) step = old.strides[source];
      if (old.shape[source] != 1 && old.strides[source] != step * left) refuse();
    }
    x.strides[axis] = step;
    step *= shape[axis];
    left /= shape[axis];
  }
  return x;
}

Tensor permute(Tensor x, const Sizes& order) {
  const Tensor old = x;
  for (int axis = 0; axis < order.size; axis++) {
    x.shape[axis] = old.shape[wrapped(order[axis], order.size)];
    x.strides[axis] = old.strides[wrapped(order[axis], order.size)];
  }
  return x;
}

Tensor transpose(Tensor x, i64 first, i64 second) {
  if (x.shape.size < 2) return x;
  first = wrapped(first, x.shape.size), second = wrapped(second, x.shape.size);
  std::swap(x.shape[first], x.shape[second]);
  std::swap(x.strides[first], x.strides[second]);
  return x;
}

Tensor expand(Tensor x, Sizes shape) {
  while (x.shape.size < shape.size) x = unsqueeze(x, 0);
  for (int axis = 0; axis < shape.size; axis++) {
    if (shape[axis] == -1 || shape[axis] == x.shape[axis]) continue;
    if (x.shape[axis] != 1)
      fail(NPU_BAD_ARGUMENT, describe(x.shape), " can't be expanded to ", describe(shape));
    x.shape[axis] = shape[axis];
    x.strides[axis] = 0;
  }
  return x;
}

Tensor squeeze(Tensor x, const Sizes& axes) {
  const Tensor old = x;
  x.shape = x.strides = {};
  for (int axis = 0; axis < old.shape.size; axis++) {
    const auto is_this = [&](i64 named) { return wrapped(named, old.shape.size) == axis; };
    if (old.shape[axis] == 1 && std::any_of(axes.begin(), axes.end(), is_this)) continue;
    x.shape.push(old.shape[axis]);
    x.strides.push(old.strides[axis]);
  }
  return x;
}

Tensor unsqueeze(Tensor x, i64 axis) {
  axis = wrapped(axis, x.shape.size + 1);
  x.strides.push(axis < x.shape.size ? x.shape[axis] * x.strides[axis] : 1);
  x.shape.push(1);
  for (Sizes* sizes : {&x.shape, &x.strides})
    std::rotate(sizes->items + axis, sizes->items + sizes->size - 1, sizes->items + sizes->size);
  return x;
}

Tensor select(Tensor x, i64 axis, i64 index) {
  const i64 size = x.shape[wrapped(axis, x.shape.size)], at = wrapped(index, size);
  if (at < 0 || at >= size)
    fail(NPU_BAD_INDEX, "the index ", index, " is out of range for a size of ", size);
  return squeeze(slice(x, axis, at, at + 1, 1), {axis});
}

Tensor slice(Tensor x, i64 axis, i64 start, i64 end, i64 step) {
  axis = wrapped(axis, x.shape.size);
  const i64 size = x.shape[axis];
  start = std::clamp<i64>(wrapped(start, size), 0, size);
  end = std::clamp(wrapped(end, size), start, size);
  x.shape[axis] = end > start ? (end - start - 1) / step + 1 : 0;
  x.offset += end > start ? start * x.strides[axis] : 0;
  x.strides[axis] *= x.shape[axis] > 1 ? step : 1;
  return x;
}

Tensor diagonal(Tensor x, i64 offset, i64 first, i64 second) {
  first = wrapped(first, x.shape.size), second = wrapped(second, x.shape.size);
  x = slice(x, offset < 0 ? first : second, offset < 0 ? -offset : offset, INT64_MAX, 1);
  const i64 size = std::min(x.shape[first], x.shape[second]);
  const i64 stride = x.strides[first] + x.strides[second];
  x.shape[first] = x.shape[second] = 1;
  x = squeeze(x, {first, second});
  x.shape.push(size);
  x.strides.push(stride);
  return x;
}

Tensor unfold(Tensor x, i64 axis, i64 size, i64 step) {
  if (x.shape.size == 0) return slice(unsqueeze(x, 0), 0, 0, size, 1);
  axis = wrapped(axis, x.shape.size);
  if (size > x.shape[axis]) fail(NPU_BAD_ARGUMENT, describe(x.shape), " has no window of ", size);
  x.shape.push(size);
  x.strides.push(x.strides[axis]);
  x.shape[axis] = (x.shape[axis] - size) / step + 1;
  x.strides[axis] *= step;
  return x;
}

Sizes strides_like(const Tensor& x) {
  // Innermost first. An axis that repeats or has one element gives no evidence, and keeps its
  // place.
  const auto tells = [&](i64 axis) { return x.strides[axis] != 0 && x.shape[axis] != 1; };
  Sizes order, strides = x.strides;
  for (int axis = x.shape.size - 1; axis >= 0; axis--) order.push(axis);
  for (int a = 0; a < order.size; a++)
    for (int b = a + 1; b < order.size; b++)
      if (tells(order[a]) && tells(order[b]) && x.strides[order[b]] < x.strides[order[a]])
        std::swap(order[a], order[b]);
  i64 step = 1;
  for (i64 axis : order) {
    strides[axis] = step;
    step = times(step, std::max<i64>(x.shape[axis], 1));
  }
  return strides;
}

template <class T>
static T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
static void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Only little-endian CPUs are served, so a narrow integer is the first bytes of a wide one.
Number load_number(NpuType type, const void* from) {
  if (type.code == NPU_COMPLEX) fail(NPU_DEVICE_ERROR, "a complex number can't be converted");
  uint64_t bits = 0;
  std::memcpy(&bits, from, type.bits / 8);
  if (type.code == NPU_BFLOAT) bits <<= 16, type = {NPU_FLOAT, 32, 1};
  if (type.code == NPU_FLOAT) {
    return Number::of_float(type.bits == 16   ? from_half(uint16_t(bits))
                            : type.bits == 32 ? read<float>(&bits)
                                              : read<double>(&bits));
  }
  const int unused = type.code == NPU_INT ? 64 - type.bits : 0;
  return i64(bits << unused) >> unused;
}

void store_number(NpuType type, void* to, Number value) {
  if (type.code == NPU_COMPLEX) fail(NPU_DEVICE_ERROR, "a complex number can't be converted");
  const double real = value.to_float();
  if (type.code == NPU_BFLOAT) return write(to, to_bfloat(float(real)));
  if (type.code == NPU_FLOAT && type.bits == 16) return write(to, to_half(float(real)));
  if (type.code == NPU_FLOAT) return type.bits == 32 ? write(to, float(real)) : write(to, real);
  const bool fits = !value.is_float() || std::fabs(real) < 0x1p63;
  const i64 whole = type.code == NPU_BOOL ? value.is_true() : fits ? value.to_int() : INT64_MIN;
  std::memcpy(to, &whole, type.bits / 8);
}

// The axes from `outer` on are one piece of `bytes`.
static void copy_axes(const Tensor& to, const Tensor& from, int axis, int outer, i64 bytes,
                      char* target, const char* source) {
  if (axis < outer) {
    const i64 to_step = to.strides[axis] * to.item_bytes();
    const i64 from_step = from.strides[axis] * from.item_bytes();
    for (i64 at = 0, count = to_step ? to.shape[axis] : 1; at < count; at++)
      copy_axes(to, from, axis + 1, outer, bytes, target + at * to_step, source + at * from_step);
  } else if (!(to.dtype == from.dtype)) {
    store_number(to.dtype, target, load_number(from.dtype, source));
  } else if (bytes == 4) {
    std::memcpy(target, source, 4);
  } else {
    std::memcpy(target, source, bytes);
  }
}

void copy(const Tensor& to, const Tensor& from) {
  if (count_of(to.shape) == 0) return;
  int outer = to.shape.size;
  i64 count = 1;
  for (; outer > 0 && to.dtype == from.dtype; count *= to.shape[--outer]) {
    const bool adjoins = to.strides[outer - 1] == count && from.strides[outer - 1] == count;
    if (!adjoins && to.shape[outer - 1] != 1) break;
  }
  copy_axes(to, from, 0, outer, count * to.item_bytes(), to.data(), from.data());
}

}  // namespace npu

// A tensor in the CPU's memory, and what a plan does with one between its programs.
#pragma once

#include <initializer_list>

#include "number.h"

namespace npu {

// Lent, as an argument or as a row of a generated table.
template <class T>
struct List {
  const T* data = nullptr;
  i64 size = 0;

  constexpr List() = default;
  constexpr List(const T* data, i64 size) : data(data), size(size) {}
  template <size_t kSize>
  constexpr List(const T (&items)[kSize]) : data(items), size(kSize) {}
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](i64 at) const { return data[at]; }
};

// A shape, strides or axes.
struct Sizes {
  int size = 0;
  i64 items[NPU_MAX_RANK] = {};

  Sizes() = default;
  Sizes(const i64* first, i64 count) {
    while (size < count) push(first[size]);
  }
  Sizes(std::initializer_list<i64> sizes) : Sizes(sizes.begin(), sizes.size()) {}
  void push(i64 item) {
    if (size == NPU_MAX_RANK) fail(NPU_BAD_ARGUMENT, "a tensor has over ", NPU_MAX_RANK, " axes");
    items[size++] = item;
  }
  const i64* begin() const { return items; }
  const i64* end() const { return items + size; }
  i64& operator[](i64 at) { return items[at]; }
  i64 operator[](i64 at) const { return items[at]; }
};

bool operator==(const Sizes& a, const Sizes& b);
inline bool operator==(NpuType a, NpuType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}
std::string describe(const Sizes& shape);
std::string describe(NpuType type);

i64 count_of(const Sizes& shape);
Sizes dense_strides(const Sizes& shape);

struct Tensor {
  NpuType dtype = {};
  Sizes shape, strides;
  char* base = nullptr;
  i64 offset = 0;  // in elements
  NpuRole role = NPU_ARGUMENT;
  i64 block = -1;  // which of a call's blocks of memory `base` is, if it is one

  static Tensor of(const NpuTensor& tensor);
  NpuTensor dlpack();  // which points into this

  i64 item_bytes() const { return dtype.bits / 8; }
  char* data() const { return base + offset * item_bytes(); }
  i64 span_bytes() const;  // from its first element in memory to the end of its last
  // Whether it has these strides, on the axes where they matter.
  bool has_strides(const Sizes& wanted) const;
};

// Their ranges may cross though their elements never meet. No stride may be negative.
bool may_overlap(const Tensor& a, const Tensor& b);

// Each of these is the ATen op of the same name.
Tensor view(Tensor x, Sizes shape);
Tensor permute(Tensor x, const Sizes& order);
Tensor transpose(Tensor x, i64 first, i64 second);
Tensor expand(Tensor x, Sizes shape);
Tensor squeeze(Tensor x, const Sizes& axes);
Tensor unsqueeze(Tensor x, i64 axis);
Tensor select(Tensor x, i64 axis, i64 index);
Tensor slice(Tensor x, i64 axis, i64 start, i64 end, i64 step);
Tensor diagonal(Tensor x, i64 offset, i64 first, i64 second);
Tensor unfold(Tensor x, i64 axis, i64 size, i64 step);

// Those of a dense tensor whose axes lie in memory in the order that those of `x` do.
Sizes strides_like(const Tensor& x);

// The two have one shape, and share no memory. Complex numbers can't be converted.
void copy(const Tensor& to, const Tensor& from);
Number load_number(NpuType type, const void* from);
void store_number(NpuType type, void* to, Number value);

}  // namespace npu

// Reads and converts tensors of any strides, a short piece at a time. The numbers are doubles,
// which hold every float and every integer that the NPU can.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace npu::hexagon {

constexpr i64 kPiece = 256;

// The least and the greatest. Both are NaN if there is one.
struct Ends {
  double least = INFINITY, most = -INFINITY;

  void add(const double* numbers, i64 count);
  double largest() const { return std::max(most, -least); }
};

// Goes through a tensor in row-major order.
class Cursor {
 public:
  explicit Cursor(const Tensor& x);

  void read(double* numbers, i64 count);
  void write(const double* numbers, i64 count);

 private:
  template <class Step>
  void advance(i64 count, Step step);

  NpuType dtype_;
  Sizes shape_, steps_, index_;  // from the innermost axis out, with adjoining axes merged
  char* next_;
};

// Calls `visit(numbers, count)` on each piece.
template <class Visit>
void each_piece(const Tensor& x, Visit visit) {
  double numbers[kPiece];
  Cursor cursor(x);
  for (i64 left = count_of(x.shape); left > 0; left -= kPiece) {
    const i64 count = std::min(left, kPiece);
    cursor.read(numbers, count);
    visit(numbers, count);
  }
}

Ends ends_of(const Tensor& x);
// The two have as many elements. It gives the ends of `from`.
Ends convert(const Tensor& to, const Tensor& from);

}  // namespace npu::hexagon

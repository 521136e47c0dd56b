// The products in the middle of Winograd's method, for floats and for integers: one for each point.
#pragma once

#include "panels.h"

namespace npu {

// Each operand and the sums have a matrix for each point, a plane apart.
struct Points {
  i64 count, squares, words, filters;
  const float* patches;  // [squares][words]
  i64 patch_plane;
  const char *weights, *next_weights;  // packed. The next item's are fetched meanwhile
  i64 weight_plane;                    // bytes
  float* sums;
  i64 sums_stride, sums_plane;
};

NPU_INLINE void multiply_points(const Points& points, const Unit& unit) {
  const i64 squares = points.squares, words = points.words, stride = panel_bytes(words, 32);
  Product product = {nullptr, words, words, ceil_div(points.filters, kPanel)};
  product.sums_stride = points.sums_stride;
  product.upcoming_bytes = stride / count_strips(squares, tall_rows(squares, words));
  for (i64 point = 0; point < points.count; point++) {
    const char* own = points.weights + point * points.weight_plane;
    product.panels = {own, stride};
    product.upcoming = {point + 1 < points.count ? own + points.weight_plane : points.next_weights,
                        stride};
    for_each_strip(squares, words, [&](i64 row, i64 count) {
      product.left = points.patches + point * points.patch_plane + row * words;
      product.upcoming_left = product.left + count * words;
      product.sums = points.sums + point * points.sums_plane + row * points.sums_stride;
      unit.multiply(product, count);
      product.upcoming.data += product.upcoming_bytes;
    });
  }
}

}  // namespace npu

// Brings bfloat16 operands that are not packed ahead of the call to a unit that multiplies pairs.
#include "gemm.h"
#include "unit_table.h"

namespace npu {
namespace {

const u16* address(const Matrix& matrix, i64 batch, i64 row, i64 column) {
  return static_cast<const u16*>(matrix.data) + batch * matrix.batch_stride +
         row * matrix.row_stride + column * matrix.column_stride;
}

NPU_INLINE IntVec load_halves(const u16* from) {
  return __builtin_convertvector(*reinterpret_cast<const HalfVec*>(from), IntVec);
}

void pack_panel(const Matrix& matrix, i64 batch, Range depth, Range columns, float* panel) {
  const u16* from = address(matrix, batch, depth.first, columns.first);
  const i64 step = matrix.row_stride, stride = matrix.column_stride, pairs = depth.count / 2;
  if (columns.count < kPanel) __builtin_memset(panel, 0, ceil_div(depth.count, 2) * kPanel * 4);
  i64 k = 0;
  if (step == 1 && stride % 2 == 0) {
    transpose(reinterpret_cast<const float*>(from), stride / 2, columns.count, pairs, panel,
              kPanel);
    k = 2 * pairs;
  }
  for (; k < depth.count; k += 2) {
    const u16 *even = from + k * step, *odd = even + step;
    const bool both = k + 1 < depth.count;
    float* to = panel + k / 2 * kPanel;
    i64 i = 0;
    for (; both && stride == 1 && i + kLanes <= columns.count; i += kLanes)
      store(to + i, Vec(load_halves(even + i) | load_halves(odd + i) << 16));
    for (; i < columns.count; i++)
      reinterpret_cast<u32*>(to)[i] = even[i * stride] | (both ? u32{odd[i * stride]} << 16 : 0);
  }
}

void pack_pairs(const Matrix& matrix, i64 batch, Range depth, Range columns, float* panels) {
  for (i64 done = 0; done < columns.count; done += kPanel)
    pack_panel(matrix, batch, depth, {columns.first + done, lesser(kPanel, columns.count - done)},
               panels + done * ceil_div(depth.count, 2));
}

void multiply_words(const Unit& unit, Product product, i64 rows) {
  const float* const left = product.left;
  float* const sums = product.sums;
  const auto visit = [&](i64 row, i64 count) {
    product.left = left + row * product.left_stride;
    product.upcoming_left = product.left + count * product.left_stride;
    product.sums = sums + row * product.sums_stride;
    unit.multiply(product, count);
  };
  for_each_strip(rows, product.left_stride, visit, unit.tile_rows());
}

void multiply_pairs(const Unit& unit, const PairBlock& block) {
  const auto& [left, batch, rows, depth, columns, panels, result, stride, accumulate, room] = block;
  const i64 words = ceil_div(depth.count, 2);
  const Panels right = {reinterpret_cast<const char*>(panels), words * kPanel * 4};
  Product product = {nullptr, words,      words, ceil_div(columns, kPanel), right, result,
                     stride,  accumulate, right};
  if (left.column_stride == 1 && left.row_stride % 2 == 0 && depth.count % 2 == 0) {
    product.left = reinterpret_cast<const float*>(address(left, batch, rows.first, depth.first));
    product.left_stride = left.row_stride / 2;
    return multiply_words(unit, product, rows.count);
  }
  // Rows in any other layout are paired as columns would be, and turned back.
  float* const turned = room + kPairRoom / 2;
  product.left = turned;
  for (i64 row = 0; row < rows.count; row += kPanel, product.sums += kPanel * stride) {
    const i64 count = lesser(kPanel, rows.count - row);
    pack_panel(flipped(left), batch, depth, {rows.first + row, count}, room);
    transpose(room, kPanel, words, count, turned, words);
    multiply_words(unit, product, count);
  }
}

// Without a unit for them, gemm.cpp widens halves as it copies them, and nothing here is built.
constexpr bool kHasUnit = !table::kBfloat16s[0].widens;

}  // namespace

const Pairs kBfloat16Pairs =
    kHasUnit ? Pairs{table::kBfloat16s, pack_pairs, multiply_pairs} : Pairs{};

}  // namespace npu

// Chooses which operand of a matrix product is read in place, and which is packed.
#include "gemm.h"

namespace npu {
namespace {

// Roughly, the elements that are moved rather than multiplied. A left operand is read in place
// only if its depth is contiguous; a right one is cheapest to pack if its columns are.
i64 copying_cost(const Gemm& gemm) {
  i64 left = gemm.left.column_stride == 1 ? 0 : 4 * gemm.rows * gemm.depth;
  i64 right = (gemm.right.column_stride == 1 ? 1 : 2) * gemm.columns * gemm.depth;
  return left + right + (gemm.transposed ? gemm.rows * gemm.columns : 0);
}

}  // namespace

void matmul(Context& context, const Matmul& problem, Epilogue epilogue) {
  auto [batch, m, n, k, a, b, pairs] = problem;
  // The stride of a single row or column means nothing, and must not hide a contiguous layout.
  if (m == 1) a.row_stride = a.column_stride == 1 ? k : 1;
  if (n == 1) b.column_stride = b.row_stride == 1 ? k : 1;
  Gemm direct = {batch, 1, m, n, k, a, b, {}, false, pairs};
  Gemm swapped = {batch, 1, n, m, k, flipped(b), flipped(a), {}, true, pairs};
  gemm(context, copying_cost(swapped) < copying_cost(direct) ? swapped : direct, epilogue);
}

}  // namespace npu

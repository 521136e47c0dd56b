// Some elements of a matrix product, each as a dot product of its own.
#include "simd.h"
#include "tiled.h"

namespace npu {
namespace {

constexpr i64 kRows = 16, kColumns = 128;
constexpr int kAtOnce = 8;

struct Job {
  const Sampled& problem;
  Epilogue epilogue;
};

NPU_INLINE void dot_products(const float* row, const float* const* columns, i64 depth, float* to) {
  Vec sums[kAtOnce] = {};
  i64 k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    const Vec left = load(row + k);
    NPU_UNROLL
    for (int i = 0; i < kAtOnce; i++) sums[i] += left * load(columns[i] + k);
  }
  NPU_UNROLL
  for (int i = 0; i < kAtOnce; i += 4)
    store_quad(to + i, sum_lanes(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
  for (; k < depth; k++) {
    NPU_UNROLL
    for (int i = 0; i < kAtOnce; i++) to[i] += row[k] * columns[i][k];
  }
}

void compute_tile(const void* closure, i64 item, i64) {
  const auto& [problem, epilogue] = *static_cast<const Job*>(closure);
  const auto [a, b, picks] = problem.strides;
  const i64 column = take_index(item, ceil_div(problem.n, kColumns)) * kColumns;
  const i64 row = take_index(item, ceil_div(problem.m, kRows)) * kRows, batch = item;
  const i64 rows = lesser(kRows, problem.m - row), count = lesser(kColumns, problem.n - column);
  const float* right = problem.b + batch * b[0];
  const i64 depth = problem.k, stride = b[1], step = picks[2];
  const float* left = problem.a + batch * a[0] + row * a[1];
  const auto fetch = [depth](const float* from) {
    for (i64 k = 0; k < depth; k += kLineFloats) fetch_ahead(from + k);
  };
  // All the addresses come first, so that their cache misses overlap.
  const float* columns[kRows][kColumns];
  i64 lowest = __INT64_MAX__, highest = 0;
  for (i64 r = 0; r < rows; r++) {
    const i64* picked = problem.picks + batch * picks[0] + (row + r) * picks[1] + column * step;
    for (i64 c = 0; c < count; c++, picked += step) {
      columns[r][c] = right + *picked * stride;
      lowest = lesser(lowest, *picked), highest = greater(highest, *picked);
    }
    for (i64 c = count; c % kAtOnce; c++) columns[r][c] = columns[r][0];
    fetch(left + r * a[1]);
  }
  for (i64 at = lowest; at <= highest && highest - lowest < 2 * kColumns; at++)
    fetch(right + at * stride);
  float tile[kRows][kColumns];
  // Neighbouring rows tend to pick the same columns, which then stay in the L1 cache.
  for (i64 c = 0; c < count; c += kAtOnce)
    for (i64 r = 0; r < rows; r++)
      dot_products(left + r * a[1], columns[r] + c, depth, tile[r] + c);
  epilogue.store(epilogue.closure, {tile[0], kColumns, batch, row, rows, column, count});
}

}  // namespace

void sampled_product(Context& context, const Sampled& problem, Epilogue epilogue) {
  const Job job = {problem, epilogue};
  parallel(context, problem.batch * ceil_div(problem.m, kRows) * ceil_div(problem.n, kColumns),
           problem.batch * problem.m * problem.n * (problem.k / kLanes + 2), compute_tile, &job);
}

}  // namespace npu

// Attention's gradients, with the probabilities made again a block at a time. One thread takes all
// that adds to a key head's gradients, so sums have the same order on any number of threads.
#include "gemm.h"
#include "gradients.h"
#include "vector_math.h"

namespace npu {
namespace {

constexpr i64 kQueries = 96, kKeys = 128;
// With a line added, a column of scores doesn't fall into a few sets of the cache.
constexpr i64 kScoreStride = kKeys + kLineFloats;

struct Scratch {
  // Panels. The first two are of transposed blocks.
  float key_columns[kMaxGradientDepth * kKeys], value_columns[kMaxGradientDepth * kKeys];
  float key[kKeys * kMaxGradientDepth], query[kQueries * kMaxGradientDepth];
  float grad[kQueries * kMaxGradientDepth];
  // Rows.
  float shares[kQueries * kScoreStride], to_scores[kQueries * kScoreStride];
  float to_query[kQueries * kMaxGradientDepth];
  float to_key[kKeys * kMaxGradientDepth], to_value[kKeys * kMaxGradientDepth];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

// One head's rows and columns.
struct Plane {
  float* data;
  i64 row_stride, column_stride;

  float* row(i64 index) const { return data + index * row_stride; }
  Plane from(i64 index) const { return {row(index), row_stride, column_stride}; }
  Plane flipped() const { return {data, column_stride, row_stride}; }
};

Plane plane_of(const Heads& heads, i64 batch, i64 head) {
  if (!heads.data) return {};
  const i64* strides = heads.strides;
  return {static_cast<float*>(heads.data) + batch * strides[0] + head * strides[1], strides[2],
          strides[3]};
}

void pack(Plane plane, i64 rows, i64 columns, float* panels) {
  const Matrix matrix = {plane.data, Element::f32, 0, plane.row_stride, plane.column_stride};
  pack_panels(matrix, 0, {0, rows}, {0, columns}, panels);
}

void product(i64 rows, i64 columns, i64 depth, Plane left, const float* panels, Plane result,
             bool accumulate) {
  Block block = {rows, columns, depth};
  block.left = left.data;
  block.left_row_stride = left.row_stride;
  block.left_depth_stride = left.column_stride;
  block.panels = panels;
  block.panel_stride = depth * kPanel;
  block.panel_depth_stride = kPanel;
  block.result = result.data;
  block.result_stride = result.row_stride;
  block.accumulate = accumulate;
  multiply(block);
}

// A gradient's columns are adjacent. One that nothing reads has no memory.
void write(Plane from, i64 rows, i64 columns, Plane to, bool accumulate) {
  for (i64 row = 0; to.data && row < rows; row++) {
    const float* source = from.row(row);
    float* target = to.row(row);
#pragma omp simd
    for (i64 i = 0; i < columns; i++) target[i] = source[i] + (accumulate ? target[i] : 0);
  }
}

// From the scores and the shares' gradients, to the shares and the scores' gradients.
void differentiate(const AttentionGradients& problem, i64 batch, i64 head, Range queries,
                   Range keys, Scratch& scratch) {
  const Attention& forward = problem.forward;
  const Plane mask = plane_of(forward.mask, batch, head);
  const Plane totals = plane_of(forward.logsumexp, batch, head);
  const Plane means = plane_of(problem.mean, batch, head);
  const float scale = forward.scale;
  for (i64 row = 0; row < queries.count; row++) {
    const i64 query = queries.first + row;
    float* shares = scratch.shares + row * kScoreStride;
    float* to_scores = scratch.to_scores + row * kScoreStride;
    const i64 reach = forward.causal ? greater<i64>(query + 1 - keys.first, 0) : keys.count;
    const i64 seen = lesser(reach, keys.count);
#pragma omp simd
    for (i64 i = 0; i < seen; i++) shares[i] *= scale;
    if (mask.data) {
      const float* added = mask.row(query) + keys.first * mask.column_stride;
#pragma omp simd
      for (i64 i = 0; i < seen; i++) shares[i] += added[i * mask.column_stride];
    }
    const float mean = *means.row(query), given = *totals.row(query);
    const float total = given == -__builtin_inff() ? 0 : given;
#pragma omp simd
    for (i64 i = 0; i < seen; i++) {
      shares[i] = exp_f32(shares[i] - total);
      to_scores[i] = shares[i] * (to_scores[i] - mean) * scale;
    }
    for (i64 i = seen; i < keys.count; i++) shares[i] = to_scores[i] = 0;
  }
}

void take_keys(const AttentionGradients& problem, i64 batch, i64 key_head, Range keys,
               Scratch& scratch) {
  const Attention& forward = problem.forward;
  const i64 depth = forward.depth, value_depth = forward.value_depth;
  const Plane key = plane_of(forward.key, batch, key_head).from(keys.first);
  const Plane value = plane_of(forward.value, batch, key_head).from(keys.first);
  pack(key, keys.count, depth, scratch.key);
  pack(key.flipped(), depth, keys.count, scratch.key_columns);
  pack(value.flipped(), value_depth, keys.count, scratch.value_columns);
  const Plane shares = {scratch.shares, kScoreStride, 1};
  const Plane to_scores = {scratch.to_scores, kScoreStride, 1};
  const Plane to_query = {scratch.to_query, round_up(depth, kPanel), 1};
  const Plane to_key = {scratch.to_key, round_up(depth, kPanel), 1};
  const Plane to_value = {scratch.to_value, round_up(value_depth, kPanel), 1};
  __builtin_memset(to_key.data, 0, keys.count * to_key.row_stride * sizeof(float));
  __builtin_memset(to_value.data, 0, keys.count * to_value.row_stride * sizeof(float));

  const i64 group = forward.heads / forward.key_heads;
  for (i64 head = key_head * group; head < (key_head + 1) * group; head++)
    for (i64 first = forward.causal ? keys.first : 0; first < forward.queries; first += kQueries) {
      const i64 count = lesser(kQueries, forward.queries - first);
      const Plane query = plane_of(forward.query, batch, head).from(first);
      const Plane grad = plane_of(problem.grad, batch, head).from(first);
      pack(query, count, depth, scratch.query);
      pack(grad, count, value_depth, scratch.grad);
      product(count, keys.count, depth, query, scratch.key_columns, shares, false);
      product(count, keys.count, value_depth, grad, scratch.value_columns, to_scores, false);
      differentiate(problem, batch, head, {first, count}, keys, scratch);
      product(keys.count, value_depth, count, shares.flipped(), scratch.grad, to_value, true);
      product(keys.count, depth, count, to_scores.flipped(), scratch.query, to_key, true);
      product(count, depth, keys.count, to_scores, scratch.key, to_query, false);
      write(to_query, count, depth, plane_of(problem.to_query, batch, head).from(first),
            keys.first > 0);
    }
  write(to_key, keys.count, depth, plane_of(problem.to_key, batch, key_head).from(keys.first),
        false);
  write(to_value, keys.count, value_depth,
        plane_of(problem.to_value, batch, key_head).from(keys.first), false);
}

}  // namespace

void attention_backward(Context& context, const AttentionGradients& problem) {
  struct Job {
    const AttentionGradients& problem;
    char* scratch;
  } job = {problem, context.scratch};
  const Body body = [](const void* closure, i64 item, i64 thread) {
    const Job& job = *static_cast<const Job*>(closure);
    const Attention& forward = job.problem.forward;
    Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
    for (i64 first = 0; first < forward.keys; first += kKeys)
      take_keys(job.problem, item / forward.key_heads, item % forward.key_heads,
                {first, lesser(kKeys, forward.keys - first)}, scratch);
  };
  const Attention& forward = problem.forward;
  const i64 scores = forward.batch * forward.heads * forward.queries * forward.keys;
  const i64 cycles = scores * (3 * forward.depth + 2 * forward.value_depth + 40) / (2 * kLanes);
  parallel(context, forward.batch * forward.key_heads, cycles, body, &job);
}

}  // namespace npu

// The hand-written kernels that only backward passes call. What tiled.h says holds for them too.
#pragma once

#include "tiled.h"

namespace npu {

// Several axes that are counted as one, in row-major order. Unused leading ones have size 1.
struct Axes {
  i64 sizes[4], strides[4];
};

// [batch, groups * rows, positions] times each group's [batch, positions, columns]. The right
// operand is windows of an image, which overlap, so its positions and columns have several axes.
struct WindowProduct {
  i64 batch, groups, rows;
  Matrix left;
  const float* windows;
  i64 batch_stride, group_stride;
  Axes positions, columns;
};
void window_product(Context& context, const WindowProduct& problem, Epilogue epilogue);

// Of queries, keys and values, which must not be empty. `forward.output` is not used.
constexpr i64 kMaxGradientDepth = 256;
struct AttentionGradients {
  Attention forward;
  Heads grad;                        // of the output
  Heads mean;                        // [batch, heads, queries, 1]: each row of grad times output
  Heads to_query, to_key, to_value;  // with adjacent columns, or null data
};
void attention_backward(Context& context, const AttentionGradients& problem);

}  // namespace npu

// The hand-written kernels. They take their sizes at run time, so each is built once per machine;
// generated code supplies the sizes and an epilogue. Strides count elements, and may be anything,
// zero and negative included. Any size may be zero.
#pragma once

#include "runtime.h"

namespace npu {

// A finished block of a [batch, rows, columns] result, still in cache. Element (row + r,
// column + c) is data[r * stride + c].
struct Tile {
  const float* data;
  i64 stride;
  i64 batch, row, rows, column, columns;
};

// The commonest epilogues, as data, so that a kernel can apply them to sums that are in registers.
// Each part that is there is applied, in this order. The target is none of the operands.
struct Finish {
  float* target;
  i64 stride;
  const float* bias;    // for each column, or null
  const float* addend;  // a matrix, or null
  i64 addend_stride;
  bool has_low;
  float low;
  bool has_high;
  float high;
};

// Generated: applies the fused bias, norm, activation and residual, and stores the tile. Tiles
// cover the result exactly once, and may be handed over by several threads at a time.
struct Epilogue {
  void (*store)(const void* closure, const Tile& tile);
  const void* closure;
  const Finish* finish;  // if not null, a kernel may apply this in place of calling `store`
};
Epilogue finishing(const Finish& finish);

enum class Element : i32 { f32, f16, bf16 };

struct Matrix {
  const void* data;
  Element element;
  i64 batch_stride, row_stride, column_stride;
};

// Given for two operands of bfloat16, it lets a matrix unit multiply them.
struct Pairs;
extern const Pairs kBfloat16Pairs;

// [batch, m, k] times [batch, k, n], summed in float32.
struct Matmul {
  i64 batch, m, n, k;
  Matrix a, b;
  const Pairs* pairs;  // or null
};
void matmul(Context& context, const Matmul& problem, Epilogue epilogue);

// Element [h, i, j] is row [h, i] of `a` times row [h, picks[h, i, j]] of `b`. Those rows are `k`
// adjacent floats.
struct Sampled {
  i64 batch, m, n, k;
  const float *a, *b;
  const i64* picks;
  i64 strides[3][3];  // of those three
};
void sampled_product(Context& context, const Sampled& problem, Epilogue epilogue);

// A window sliding over [batch, channels, depth, height, width]. One- and two-dimensional
// problems have leading spatial sizes of 1. `padding` is the leading padding; `output` implies
// the trailing one. Tiles have output channels as rows and row-major output positions as columns.
struct Window {
  const float* data;
  i64 batch, channels;
  i64 batch_stride, channel_stride;
  i64 input[3], input_strides[3], output[3];
  i64 kernel[3], stride[3], padding[3], dilation[3];
};

// `weight` is contiguous: [filters, channels / groups, *kernel].
void convolution(Context& context, const Window& window, const float* weight, i64 filters,
                 i64 groups, Epilogue epilogue);

// A convolution with a group per channel. `filters` is a multiple of the channels.
void depthwise(Context& context, const Window& window, const float* weight, i64 filters,
               Epilogue epilogue);

// Padding counts as -inf for the maximum, which keeps NaN, and as 0 for the sum.
void window_max(Context& context, const Window& window, Epilogue epilogue);
void window_sum(Context& context, const Window& window, Epilogue epilogue);

// [batch, heads, rows, columns]. Only keys and values may be halves.
struct Heads {
  void* data;
  i64 strides[4];
  Element element;
};

// softmax(scale * query key^T + mask) value, one block of scores at a time. Query head h uses key
// head h / (heads / key_heads). A row whose scores are all -inf gives zeros, as in PyTorch.
struct Attention {
  i64 batch, heads, key_heads, queries, keys, depth, value_depth;
  Heads query, key, value;
  Heads mask;  // [batch, heads, queries, keys], or null data
  Heads output;
  Heads logsumexp;  // [batch, heads, queries, 1], or null data
  float scale;
  bool causal;  // query i sees keys 0 to i
};
void attention(Context& context, const Attention& problem);

}  // namespace npu

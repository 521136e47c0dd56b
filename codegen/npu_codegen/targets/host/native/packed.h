// The hand-written kernels for weights that are packed ahead of their use, and for images whose
// channels are adjacent. Tiles have positions as rows, over all of the batch, and filters as
// columns.
#pragma once

#include "tiled.h"

namespace npu {

// How weights are stored and multiplied. `kInt4` holds -8 to 7. The last three multiply int8
// weights by an integer input, and a step of their depth is one word of it: two int16, or four
// uint8. With `kUint8Input`, any two products must add up to an int16. `kFullUint8Input` has no
// such limit.
struct Format;
extern const Format kFloat32, kFloat16, kBfloat16, kInt8, kInt4, kInt16Input, kUint8Input,
    kFullUint8Input;
// As `kFullUint8Input`, but quick without VNNI. Its `zeros` are one number from 0 to 128, which is
// taken off the input. Elements from there to 127 above it cost the least.
extern const Format kOffsetUint8Input;
// For an input of the same half as the weights. A step of their depth is two elements.
extern const Format kBfloat16Input, kFloat16Input;

// The layout depends on the processor, but the room that it needs doesn't: a matrix has its depth
// and columns rounded up to these.
constexpr i64 kDepthUnit = 8, kColumnUnit = 32;

// [count, depth, columns], of the format's own type.
struct Unpacked {
  const void* data;
  i64 sizes[3], strides[3];
};
// Does nothing if `packed` is null, which says that another program has packed them already.
void pack(Context& context, const Format& format, const Unpacked& matrices, void* packed);

// A packed [depth, columns] matrix. A weight of `kInt8` or `kInt4` is (stored - zero) * scale,
// where both are packed float32 matrices with a row for each `group` steps of depth. `kInt16Input`
// has no scales, and at most one row of zeros.
struct Weights {
  const Format& format;
  i64 depth, columns;
  const void* data;
  i64 group;
  const float* scales;
  const float* zeros;  // or null
};

// Sizes and strides of a left operand count four-byte words.
void packed_matmul(Context& context, const void* left, i64 rows, i64 row_stride,
                   const Weights& weights, Epilogue epilogue);

// The same for `kInt8` or `kInt4`, and floats that came from halves. Where it is faster, they are
// multiplied as 16-bit integers.
void packed_matmul_of_halves(Context& context, const float* left, i64 rows, i64 row_stride,
                             const Weights& weights, Epilogue epilogue);
// The same for a product that the model makes in bfloat16, whose weights may be rounded to that.
void packed_matmul_of_bfloat16(Context& context, const float* left, i64 rows, i64 row_stride,
                               const Weights& weights, Epilogue epilogue);

// A window sliding over [batch, height, width, channels]. `padding` is the leading padding.
struct Image {
  const float* data;
  i64 batch, channels, batch_stride;
  i64 input[2], input_strides[2], output[2];
  i64 kernel[2], stride[2], padding[2], dilation[2];
  u8 filler;  // each byte of the padding
};

// The weights' depth is [*kernel, channels].
void packed_convolution(Context& context, const Image& image, const Weights& weights,
                        Epilogue epilogue);

// The same for float32, reading windows where they lie. `weights` is the first of `groups` packed
// matrices, each for its share of the channels. One window, with its gaps, spans at most
// kMaxWindowFloats of a group's input.
constexpr i64 kMaxWindowFloats = 128 << 10;
void packed_direct(Context& context, const Image& image, i64 channel_stride, i64 groups,
                   const Weights& weights, Epilogue epilogue);

// The same for a 3x3 window with steps of 1 over adjacent channels, in squares of `size` (2 or 4)
// outputs a side. For each group, `transformed` has a packed [channels, filters] matrix for each
// point, in row-major order.
constexpr i64 kMaxWinogradChannels = 768;  // in a group, and at least kMinChannels
void packed_winograd(Context& context, const Image& image, i64 groups, const Weights& weights,
                     i64 size, const float* transformed, Epilogue epilogue);

// The same for an image of uint8, in squares of 2. The weights are the 16 points, of
// `kInt16Points`, with `zeros` as for `kOffsetUint8Input` or null. It needs twice kMinChannels.
extern const Format kInt16Points;
void packed_integer_winograd(Context& context, const Image& image, const Weights& weights,
                             Epilogue epilogue);

// These three need kMinChannels. `weight` is [*kernel, channels]. Padding is skipped.
constexpr i64 kMinChannels = 16;
void channelwise_product(Context& context, const Image& image, const float* weight,
                         Epilogue epilogue);
void channelwise_max(Context& context, const Image& image, Epilogue epilogue);
void channelwise_sum(Context& context, const Image& image, Epilogue epilogue);

}  // namespace npu

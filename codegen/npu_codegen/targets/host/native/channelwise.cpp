// Depthwise convolution and pooling of images whose channels are adjacent: a channel in each lane,
// and a few neighbouring outputs in registers.
#include "packed.h"
#include "simd.h"

namespace npu {
namespace {

static_assert(kMinChannels >= kLanes);

constexpr int kPixels = 7;  // common widths are multiples of it
constexpr i64 kMaxChannels = 512;

struct WeightedSum {
  static constexpr bool kWeighted = true;
  static NPU_INLINE Vec identity() { return Vec{}; }
  static NPU_INLINE Vec add(Vec total, Vec value, Vec weight) { return total + value * weight; }
};

struct Sum {
  static constexpr bool kWeighted = false;
  static NPU_INLINE Vec identity() { return Vec{}; }
  static NPU_INLINE Vec add(Vec total, Vec value, Vec) { return total + value; }
};

struct Maximum {
  static constexpr bool kWeighted = false;
  static NPU_INLINE Vec identity() { return splat(-__builtin_inff()); }
  // Setting every bit makes a NaN, which no later comparison replaces.
  static NPU_INLINE Vec add(Vec total, Vec value, Vec) {
    return Vec(IntVec(value > total ? value : total) | (value != value));
  }
};

// kPixels outputs of one row, for some channels.
struct Patch {
  const Image& image;
  const float *corner, *weight;  // at the first tap of the first row that is not padding
  i64 rows, left, channels;
  float* tile;  // [kPixels][channels]
};

// With kWidth, the window has that width and kStride, and no dilation, so that an input is loaded
// once for all the outputs that it reaches.
template <class Reduction, int kWidth, int kStride>
void reduce_patch(const Patch& patch) {
  const Image& image = patch.image;
  const i64 stride = image.input_strides[1], row_step = image.dilation[0] * image.input_strides[0];
  const i64 channels = patch.channels, left = patch.left, tap_stride = image.channels;
  const u64 width = image.input[1];
  for (i64 next = 0; next < channels; next += kLanes) {
    const i64 channel = lesser(next, channels - kLanes);  // the last vector may overlap
    const float *row = patch.corner + channel, *weight = patch.weight + channel;
    auto next_weight = [&]() __attribute__((always_inline)) {
      if (!Reduction::kWeighted) return Vec{};
      Vec loaded = load(weight);
      advance(weight, tap_stride);
      return loaded;
    };
    Vec totals[kPixels];
    NPU_UNROLL
    for (int i = 0; i < kPixels; i++) totals[i] = Reduction::identity();
    for (i64 rows = patch.rows; rows > 0; rows--, row += row_step) {
      if constexpr (kWidth > 0) {
        Vec weights[kWidth];
        NPU_UNROLL
        for (int tap = 0; tap < kWidth; tap++) weights[tap] = next_weight();
        const float* from = row;
        _Pragma("GCC unroll 32") for (int x = 0; x < (kPixels - 1) * kStride + kWidth;
                                      x++, advance(from, stride)) {
          if (__builtin_expect(u64(left + x) >= width, 0)) continue;
          const Vec value = load(from);
          NPU_UNROLL
          for (int i = 0; i < kPixels; i++)
            if (int tap = x - i * kStride; tap >= 0 && tap < kWidth)
              totals[i] = Reduction::add(totals[i], value, weights[tap]);
        }
      } else {
        for (i64 tap = 0; tap < image.kernel[1]; tap++) {
          const Vec factor = next_weight();
          i64 x = tap * image.dilation[1];
          NPU_UNROLL
          for (int i = 0; i < kPixels; i++, x += image.stride[1])
            if (u64(left + x) < width)
              totals[i] = Reduction::add(totals[i], load(row + x * stride), factor);
        }
      }
    }
    float* to = patch.tile + channel;
    NPU_UNROLL
    for (int i = 0; i < kPixels; i++, advance(to, channels)) store(to, totals[i]);
  }
}

struct Job {
  const Image& image;
  const float* weight;
  void (*reduce)(const Patch&);
  Epilogue epilogue;
  char* scratch;
  i64 channel_blocks;
};

void compute_row(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Image& image = job.image;
  const i64 line = item / job.channel_blocks, block = item % job.channel_blocks;
  const i64 units = image.channels / kMinChannels;
  const i64 first = units * block / job.channel_blocks * kMinChannels;
  const i64 end = block + 1 == job.channel_blocks
                      ? image.channels
                      : units * (block + 1) / job.channel_blocks * kMinChannels;
  const i64 top = line % image.output[0] * image.stride[0] - image.padding[0];
  const i64 skipped = ceil_div(greater<i64>(-top, 0), image.dilation[0]);
  const i64 reached = ceil_div(greater<i64>(image.input[0] - top, 0), image.dilation[0]);
  const float* row = image.data + line / image.output[0] * image.batch_stride + first +
                     (top + skipped * image.dilation[0]) * image.input_strides[0];
  Patch patch = {image,
                 nullptr,
                 job.weight + skipped * image.kernel[1] * image.channels + first,
                 lesser(reached, image.kernel[0]) - skipped,
                 0,
                 end - first,
                 reinterpret_cast<float*>(job.scratch + thread * kScratchBytes)};
  for (i64 x = 0; x < image.output[1]; x += kPixels) {
    patch.left = x * image.stride[1] - image.padding[1];
    patch.corner = row + patch.left * image.input_strides[1];
    job.reduce(patch);
    job.epilogue.store(job.epilogue.closure,
                       {patch.tile, patch.channels, 0, line * image.output[1] + x,
                        lesser<i64>(kPixels, image.output[1] - x), first, patch.channels});
  }
}

void slide(Context& context, const Image& image, const float* weight, void (*reduce)(const Patch&),
           Epilogue epilogue) {
  const Job job = {image,    weight,          reduce,
                   epilogue, context.scratch, ceil_div(image.channels, kMaxChannels)};
  const i64 lines = image.batch * image.output[0], taps = image.kernel[0] * image.kernel[1];
  parallel(context, lines * job.channel_blocks,
           lines * image.output[1] * image.channels * (taps + 8) / (2 * kLanes), compute_row, &job);
}

bool is_window(const Image& image, i64 width, i64 stride) {
  return image.kernel[1] == width && image.stride[1] == stride && image.dilation[1] == 1;
}

}  // namespace

void channelwise_product(Context& context, const Image& image, const float* weight,
                         Epilogue epilogue) {
  auto* reduce = is_window(image, 3, 1)   ? reduce_patch<WeightedSum, 3, 1>
                 : is_window(image, 3, 2) ? reduce_patch<WeightedSum, 3, 2>
                 : is_window(image, 5, 1) ? reduce_patch<WeightedSum, 5, 1>
                 : is_window(image, 5, 2) ? reduce_patch<WeightedSum, 5, 2>
                 : is_window(image, 7, 1) ? reduce_patch<WeightedSum, 7, 1>
                                          : reduce_patch<WeightedSum, 0, 0>;
  slide(context, image, weight, reduce, epilogue);
}

void channelwise_max(Context& context, const Image& image, Epilogue epilogue) {
  slide(context, image, nullptr, reduce_patch<Maximum, 0, 0>, epilogue);
}

void channelwise_sum(Context& context, const Image& image, Epilogue epilogue) {
  slide(context, image, nullptr, reduce_patch<Sum, 0, 0>, epilogue);
}

}  // namespace npu

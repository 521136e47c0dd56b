// Depthwise convolution and pooling of images whose channels are adjacent: a channel in each lane,
// and a few neighbouring outputs in registers.
#include "finish.h"
#include "packed.h"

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
  float* tile;           // [kPixels][channels]
  const Finish* finish;  // if not null, the outputs go to `row` and `column` of the result instead
  i64 row, column;
  const float* upcoming;  // the inputs that the next patch will be the first to read
};

// Only with so few taps does finishing in registers repay the time that it takes to compile.
constexpr i64 kFinishingWidth = 3;

template <bool kFinishes = false>
NPU_INLINE void hand_over(const Patch& patch, i64 channel, Vec (&totals)[kPixels][1]) {
  if constexpr (kFinishes)
    if (patch.finish)
      return store_finished(*patch.finish, patch.row, patch.column + channel, totals);
  const i64 stride = patch.channels;
  float* to = patch.tile + channel;
  NPU_UNROLL
  for (int i = 0; i < kPixels; i++, advance(to, stride)) store(to, totals[i][0]);
}

template <class Reduction>
void reduce_any(const Patch& patch) {
  const Image& image = patch.image;
  const i64 stride = image.input_strides[1], row_step = image.dilation[0] * image.input_strides[0];
  const i64 channels = patch.channels, left = patch.left;
  const u64 width = image.input[1];
  for (i64 next = 0; next < channels; next += kLanes) {
    const i64 channel = lesser(next, channels - kLanes);  // the last vector may overlap
    const float *row = patch.corner + channel, *weight = patch.weight + channel;
    Vec totals[kPixels][1];
    NPU_UNROLL
    for (int i = 0; i < kPixels; i++) totals[i][0] = Reduction::identity();
    for (i64 rows = patch.rows; rows > 0; rows--, row += row_step)
      for (i64 tap = 0; tap < image.kernel[1]; tap++, weight += image.channels) {
        const Vec factor = Reduction::kWeighted ? load(weight) : Vec{};
        i64 x = tap * image.dilation[1];
        NPU_UNROLL
        for (int i = 0; i < kPixels; i++, x += image.stride[1])
          if (u64(left + x) < width)
            totals[i][0] = Reduction::add(totals[i][0], load(row + x * stride), factor);
      }
    hand_over(patch, channel, totals);
  }
}

// For a window of kWidth and kStride without dilation. An input is loaded once for all the outputs
// that it reaches. Only half a window at each end of the patch may be padding.
template <class Reduction, int kWidth, int kStride>
void reduce_known(const Patch& patch) {
  constexpr int kSpan = (kPixels - 1) * kStride + kWidth, kEdge = kWidth / 2;
  constexpr i64 kFetched = kPixels * kStride * kLanes;
  const Image& image = patch.image;
  const i64 stride = image.input_strides[1], row_step = image.dilation[0] * image.input_strides[0];
  const i64 channels = patch.channels, tap_stride = image.channels;
  const i64 begin = -patch.left, end = image.input[1] - patch.left;
  for (i64 next = 0; next < channels; next += kLanes) {
    const i64 channel = lesser(next, channels - kLanes);
    const float *row = patch.corner + channel, *weight = patch.weight + channel;
    Vec totals[kPixels][1];
    NPU_UNROLL
    for (int i = 0; i < kPixels; i++) totals[i][0] = Reduction::identity();
    // The processor would not foresee so many short runs.
    const float* upcoming = patch.upcoming + next * kPixels * kStride;
    for (i64 rows = patch.rows; rows > 0; rows--, row += row_step) {
      if (rows <= kStride) {
        NPU_UNROLL
        for (i64 at = 0; at < kFetched; at += kLineFloats) fetch_ahead(upcoming + at);
        upcoming -= row_step;
      }
      Vec weights[kWidth] = {};
      NPU_UNROLL
      for (int tap = 0; tap < kWidth * Reduction::kWeighted; tap++, advance(weight, tap_stride))
        weights[tap] = load(weight);
      const float* from = row;
      _Pragma("GCC unroll 32") for (int x = 0; x < kSpan; x++, advance(from, stride)) {
        if (__builtin_expect((x < kEdge && x < begin) || (x >= kSpan - kEdge && x >= end), 0))
          continue;
        const Vec value = load(from);
        NPU_UNROLL
        for (int i = 0; i < kPixels; i++)
          if (int tap = x - i * kStride; tap >= 0 && tap < kWidth)
            totals[i][0] = Reduction::add(totals[i][0], value, weights[tap]);
      }
    }
    hand_over<Reduction::kWeighted && kWidth == kFinishingWidth>(patch, channel, totals);
  }
}

using Reduce = void (*)(const Patch&);

struct Job {
  const Image& image;
  const float* weight;
  Reduce any, known;  // `known` may be null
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
  const auto [row_stride, stride] = image.input_strides;
  const float* row = image.data + line / image.output[0] * image.batch_stride + first +
                     (top + skipped * image.dilation[0]) * row_stride;
  Patch patch = {image,
                 nullptr,
                 job.weight + skipped * image.kernel[1] * image.channels + first,
                 lesser(reached, image.kernel[0]) - skipped,
                 0,
                 end - first,
                 reinterpret_cast<float*>(job.scratch + thread * kScratchBytes)};
  const i64 width = image.output[1], edge = image.kernel[1] / 2;
  const i64 span = (kPixels - 1) * image.stride[1] + image.kernel[1];
  const bool finishes = job.known && job.weight && image.kernel[1] == kFinishingWidth;
  patch.column = first;
  patch.upcoming = row + (patch.rows - 1) * image.dilation[0] * row_stride +
                   first * (kPixels * image.stride[1] - 1);
  for (i64 next = 0; next < width; next += kPixels) {
    const i64 x = lesser(next, greater<i64>(width - kPixels, 0));  // the last patch may overlap
    patch.left = x * image.stride[1] - image.padding[1], patch.row = line * width + x;
    patch.corner = row + patch.left * stride;
    patch.upcoming += kPixels * image.stride[1] * stride;
    if (next + kPixels >= width) patch.upcoming += (image.stride[0] - 1) * row_stride;
    const bool fits = patch.left >= -edge && patch.left + span <= image.input[1] + edge;
    patch.finish = finishes && fits && width >= kPixels ? job.epilogue.finish : nullptr;
    (job.known && fits ? job.known : job.any)(patch);
    if (!patch.finish)
      job.epilogue.store(
          job.epilogue.closure,
          {patch.tile + (next - x) * patch.channels, patch.channels, 0, line * width + next,
           lesser<i64>(kPixels, width - next), first, patch.channels});
  }
}

void slide(Context& context, const Image& image, const float* weight, Reduce any, Reduce known,
           Epilogue epilogue) {
  const Job job = {
      image, weight, any, known, epilogue, context.scratch, ceil_div(image.channels, kMaxChannels)};
  const i64 lines = image.batch * image.output[0], taps = image.kernel[0] * image.kernel[1];
  parallel(context, lines * job.channel_blocks,
           lines * image.output[1] * image.channels * (taps + 8) / (2 * kLanes), compute_row, &job);
}

template <class Reduction, int kWidth, int kStride>
Reduce if_known(const Image& image, Reduce otherwise = nullptr) {
  const bool is_it =
      image.kernel[1] == kWidth && image.stride[1] == kStride && image.dilation[1] == 1;
  return is_it ? reduce_known<Reduction, kWidth, kStride> : otherwise;
}

}  // namespace

void channelwise_product(Context& context, const Image& image, const float* weight,
                         Epilogue epilogue) {
  Reduce known = if_known<WeightedSum, 3, 1>(image);
  known = if_known<WeightedSum, 3, 2>(image, known);
  known = if_known<WeightedSum, 5, 1>(image, known);
  known = if_known<WeightedSum, 5, 2>(image, known);
  known = if_known<WeightedSum, 7, 1>(image, known);
  slide(context, image, weight, reduce_any<WeightedSum>, known, epilogue);
}

void channelwise_max(Context& context, const Image& image, Epilogue epilogue) {
  slide(context, image, nullptr, reduce_any<Maximum>, if_known<Maximum, 3, 2>(image), epilogue);
}

void channelwise_sum(Context& context, const Image& image, Epilogue epilogue) {
  slide(context, image, nullptr, reduce_any<Sum>, nullptr, epilogue);
}

}  // namespace npu

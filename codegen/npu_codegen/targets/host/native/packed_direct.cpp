// Convolution that copies no windows. That pays where few filters would read each copy, or where a
// window's runs are short: in groups, and in an image's first layer. Each output pixel has a
// pointer to its window, and one table gives every step of depth its offset from that.
#include "finish.h"
#include "panels.h"

namespace npu {
namespace {

// The pixels whose sums are in registers, by the vectors of filters. Each also needs a pointer.
constexpr int pixels_at_once(int vectors) {
  return kLanes == 16 || vectors == 1 ? 8 : 12 / vectors;
}
constexpr i64 kRun = 24;  // a multiple of all those
constexpr i64 kBandPixels = 10 * kRun, kBlockFilters = 96, kBlockDepth = 256;
static_assert(kBlockFilters % kPanel == 0);

struct Scratch {
  float sums[kBandPixels * kBlockFilters];
  float staged[kMaxWindowFloats];
  i64 offsets[kMaxWindowFloats];
  const float* windows[kBandPixels + kRun];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Image& image;
  const Weights& weights;
  Epilogue epilogue;
  char* scratch;
  i64 channel_stride, groups;
  i64 band[2], bands[2];  // a band is whole rows of outputs, or part of one row
  i64 blocks;             // of a group's filters
};

// The inputs that a band reads.
struct Source {
  const float* corner;
  i64 strides[2], channel_stride;
};

// Some pixels times some filters, over one block of depth.
struct Strip {
  const float* const* windows;
  const i64* offsets;
  i64 depth;
  const float* weights[3];  // for each vector
  float* sums;
  bool accumulate;
  const Finish* finish;  // if not null, the sums go to `row` and `column` of the result
  i64 row, column;
};

template <int kVectors>
void multiply_windows(const Strip& strip) {
  constexpr int kPixels = pixels_at_once(kVectors);
  const float *windows[kPixels], *weights[kVectors];
  NPU_UNROLL
  for (int i = 0; i < kPixels; i++) windows[i] = strip.windows[i];
  NPU_UNROLL
  for (int j = 0; j < kVectors; j++) weights[j] = strip.weights[j];
  Vec sums[kPixels][kVectors] = {};
  const i64 *offset = strip.offsets, *end = offset + strip.depth;
  _Pragma("GCC unroll 2") for (i64 at = 0; offset < end; offset++, at += kPanel) {
    Vec filters[kVectors];
    NPU_UNROLL
    for (int j = 0; j < kVectors; j++) filters[j] = load(weights[j] + at);
    const i64 place = *offset;
    NPU_UNROLL
    for (int i = 0; i < kPixels; i++) {
      const Vec input = broadcast(windows[i] + place);
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) add_product(sums[i][j], input, filters[j]);
    }
  }
  float* const kept = strip.sums;
  if (strip.accumulate) add_rows(kept, kBlockFilters, sums);
  if (strip.finish)
    return store_finished<kPixels, kVectors, kRun>(*strip.finish, strip.row, strip.column, sums);
  NPU_UNROLL
  for (int i = 0; i < kPixels; i++) {
    NPU_UNROLL
    for (int j = 0; j < kVectors; j++) store(kept + i * kBlockFilters + j * kLanes, sums[i][j]);
  }
}

i64 reach(const Image& image, int axis, i64 outputs) {
  return (outputs - 1) * image.stride[axis] + (image.kernel[axis] - 1) * image.dilation[axis] + 1;
}

// `from` is the image's first pixel. A band that meets padding is copied along with that.
Source source_of(const Job& job, const float* from, const Range (&band)[2], float* staged) {
  const Image& image = job.image;
  i64 size[2], begin[2], end[2];  // of the band's inputs, and of those that are inside the image
  bool padded = false;
  for (int axis = 0; axis < 2; axis++) {
    const i64 start = band[axis].first * image.stride[axis] - image.padding[axis];
    size[axis] = reach(image, axis, band[axis].count);
    begin[axis] = lesser(greater<i64>(-start, 0), size[axis]);
    end[axis] = greater(lesser(image.input[axis] - start, size[axis]), begin[axis]);
    padded |= end[axis] - begin[axis] < size[axis];
    from += start * image.input_strides[axis];
  }
  const auto [row_stride, stride] = image.input_strides;
  if (!padded) return {from, {row_stride, stride}, job.channel_stride};

  // Channels stay adjacent, or stay in planes of their own.
  const i64 channels = image.channels / job.groups, pixel = job.channel_stride == 1 ? channels : 1;
  const i64 pitch = size[1] * pixel, plane = size[0] * pitch, count = end[1] - begin[1];
  __builtin_memset(staged, 0, size[0] * size[1] * channels * sizeof(float));
  for (i64 channel = 0; channel < channels; channel += pixel)
    for (i64 y = begin[0]; y < end[0]; y++) {
      const float* row = from + channel * job.channel_stride + y * row_stride + begin[1] * stride;
      float* to = staged + channel * plane + y * pitch + begin[1] * pixel;
      if (stride == pixel) {
        copy_floats(row, count * pixel, to);
      } else {
        for (i64 x = 0; x < count; x++) copy_floats(row + x * stride, pixel, to + x * pixel);
      }
    }
  return {staged, {pitch, pixel}, job.channel_stride == 1 ? 1 : plane};
}

void fill_tables(const Job& job, const Source& source, const Range (&band)[2], Scratch& scratch) {
  const Image& image = job.image;
  const auto [row_stride, stride] = source.strides;
  i64* offset = scratch.offsets;
  for (i64 y = 0, channels = image.channels / job.groups; y < image.kernel[0]; y++)
    for (i64 x = 0; x < image.kernel[1]; x++) {
      const i64 tap = y * image.dilation[0] * row_stride + x * image.dilation[1] * stride;
      for (i64 channel = 0; channel < channels; channel++)
        *offset++ = tap + channel * source.channel_stride;
    }
  const float** window = scratch.windows;
  for (i64 y = 0, step = image.stride[1] * stride; y < band[0].count; y++) {
    const float* row = source.corner + y * image.stride[0] * row_stride;
    for (i64 x = 0; x < band[1].count; x++) *window++ = row + x * step;
  }
  for (i64 i = 0; i < kRun; i++) window[i] = source.corner;  // fills up the last strip
}

// `strip` is at the first of up to kRun pixels, and at the first filter of `panels`.
void multiply_run(const Strip& start, i64 pixels, Panels panels, i64 vectors) {
  Strip strip = start;
  for (i64 vector = 0, count; vector < vectors; vector += count) {
    count = vectors - vector == 1 ? 1 : (vectors - vector) % 2 ? 3 : 2;
    for (i64 j = 0, at = vector; j < count; j++, at++)
      strip.weights[j] =
          reinterpret_cast<const float*>(panels.data + at / kPanelVectors * panels.stride) +
          at % kPanelVectors * kLanes;
    auto* multiply = count == 1   ? multiply_windows<1>
                     : count == 2 ? multiply_windows<2>
                                  : multiply_windows<3>;
    strip.column = start.column + vector * kLanes;
    for (i64 pixel = 0, step = pixels_at_once(count); pixel < pixels; pixel += step) {
      strip.windows = start.windows + pixel, strip.row = start.row + pixel;
      strip.sums = start.sums + pixel * kBlockFilters + vector * kLanes;
      multiply(strip);
    }
  }
}

void compute_band(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Image& image = job.image;
  const Weights& weights = job.weights;
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  const i64 filter = take_index(item, job.blocks) * kBlockFilters;
  const i64 group = take_index(item, job.groups);
  Range band[2];
  for (int axis = 1; axis >= 0; axis--) {
    const i64 first = take_index(item, job.bands[axis]) * job.band[axis];
    band[axis] = {first, lesser(job.band[axis], image.output[axis] - first)};
  }
  const float* input = image.data + item * image.batch_stride +
                       group * (image.channels / job.groups) * job.channel_stride;
  fill_tables(job, source_of(job, input, band, scratch.staged), band, scratch);

  const i64 pixels = band[0].count * band[1].count;
  const i64 row = (item * image.output[0] + band[0].first) * image.output[1] + band[1].first;
  const i64 filters = lesser(kBlockFilters, weights.columns - filter);
  const i64 group_bytes = matrix_bytes(weights.depth, weights.columns, 32);
  const i64 block_depth = ceil_div(weights.depth, ceil_div(weights.depth, kBlockDepth));
  const i64 step_bytes = kPanel * sizeof(float);
  const i64 fetched = ceil_div(block_depth * step_bytes, ceil_div(pixels, kRun));
  Strip strip = {};
  strip.column = group * weights.columns + filter;
  for (i64 first = 0; first < weights.depth; first += block_depth) {
    strip.offsets = scratch.offsets + first, strip.accumulate = first > 0;
    strip.depth = lesser(block_depth, weights.depth - first);
    const bool last = first + strip.depth == weights.depth;
    Panels panels = panels_of(weights, filter / kPanel, first);
    panels.data += group * group_bytes;
    const char* upcoming =
        panels.data + (last ? group_bytes - first * step_bytes : block_depth * step_bytes);
    for (i64 pixel = 0; pixel < pixels; pixel += kRun, upcoming += fetched) {
      // Each weight is needed for just a moment, so those of the next block or group are fetched.
      for (i64 panel = 0; job.groups > 1 && panel * kPanel < filters; panel++)
        for (i64 at = 0; at < fetched; at += kLineBytes)
          fetch_ahead(upcoming + panel * panels.stride + at);
      const i64 count = lesser(kRun, pixels - pixel);
      strip.windows = scratch.windows + pixel, strip.row = row + pixel;
      strip.sums = scratch.sums + (first == 0 && last ? 0 : pixel * kBlockFilters);
      strip.finish = last && count == kRun && filters % kLanes == 0 ? job.epilogue.finish : nullptr;
      multiply_run(strip, count, panels, ceil_div(filters, kLanes));
      if (last && !strip.finish)
        job.epilogue.store(job.epilogue.closure,
                           {strip.sums, kBlockFilters, 0, strip.row, count, strip.column, filters});
    }
  }
}

}  // namespace

void packed_direct(Context& context, const Image& image, i64 channel_stride, i64 groups,
                   const Weights& weights, Epilogue epilogue) {
  const auto [height, width] = image.output;
  const i64 pixels = image.batch * height * width;
  if (pixels == 0) return;
  Job job = {image, weights, epilogue, context.scratch, channel_stride, groups};
  job.blocks = ceil_div(weights.columns, kBlockFilters);
  // Several items for each thread even out their finish.
  const i64 share = pixels * groups * job.blocks / (4 * context.threads);
  const i64 most = lesser(kBandPixels, round_up(share + 1, kRun));
  i64 columns = lesser(width, most), rows = ceil_div(height, ceil_div(height, most / columns));
  while (reach(image, 0, rows) * reach(image, 1, columns) * (image.channels / groups) >
         kMaxWindowFloats)
    (rows > 1 ? rows : columns) /= 2;
  job.band[0] = rows, job.band[1] = columns;
  job.bands[0] = ceil_div(height, rows), job.bands[1] = ceil_div(width, columns);
  parallel(context, image.batch * job.bands[0] * job.bands[1] * groups * job.blocks,
           pixels * groups * ceil_div(weights.columns, kLanes) * (weights.depth + 4) / 2,
           compute_band, &job);
}

}  // namespace npu

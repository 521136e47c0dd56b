// Windows that slide over each channel by itself: depthwise convolution and pooling. A band of the
// input is first staged in scratch, padded and with its columns sorted by their remainder modulo
// the stride, so that every tap is a plain vector load.
#include "simd.h"
#include "tiled.h"

namespace npu {
namespace {

constexpr i64 kBandPositions = 2048;
constexpr i64 kTileFloats = 8192;
constexpr i64 kStagedFloats = 512 * 1024;
constexpr i64 kMaxTaps = 4096;
constexpr int kVectorsAtOnce = 8;

enum class Reduction { weighted_sum, sum, max };

// Where one vector of outputs finds its first tap, and where it goes.
struct Move {
  i32 from, to;
};

struct Scratch {
  float staged[kStagedFloats];
  float tile[kTileFloats + kLineFloats];
  Move moves[kBandPositions + kVectorsAtOnce];
  i32 tap_offsets[kMaxTaps];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Window& window;
  Reduction reduction;
  const float* weight;
  i64 filters;
  Epilogue epilogue;
  char* scratch;
  i64 taps;
  // A band is whole rows of one output plane, or part of a single row.
  i64 band_rows, band_columns, tile_filters;
  i64 row_bands, column_bands, filter_blocks;
  // The staged band is [kernel depth][staged_rows][column stride][phase_length].
  bool staged;
  i64 staged_rows, phase_length;
};

struct Band {
  i64 z, y, x, rows, columns;
};

NPU_INLINE float identity(Reduction reduction) {
  return reduction == Reduction::max ? -__builtin_inff() : 0.0f;
}

template <class T>
NPU_INLINE T combine(Reduction reduction, T total, T value, const float* weight, i64 tap) {
  if (reduction == Reduction::max) return ((value > total) | (value != value)) ? value : total;
  return reduction == Reduction::sum ? total + value : total + value * weight[tap];
}

struct Span {
  i64 begin, end;
};

// The i below `count` for which start + i * step lies in [0, size).
NPU_INLINE Span span_inside(i64 start, i64 step, i64 count, i64 size) {
  i64 last = start + (count - 1) * step;
  return {start >= 0 ? 0 : ceil_div(-start, step),
          last < size ? count : ceil_div(greater<i64>(size - start, 0), step)};
}

NPU_INLINE void copy_strided(const float* from, i64 step, i64 count, float* to) {
  if (step == 1) {
    copy_floats(from, count, to);
  } else if (step == 2 && count >= kLanes) {
    for (i64 i = 0; i < count - kLanes; i += kLanes) store(to + i, load_every_other(from + 2 * i));
    store(to + count - kLanes, load_every_other(from + 2 * (count - kLanes)));
  } else {
    for (i64 i = 0; i < count; i++) to[i] = from[i * step];
  }
}

// Copies the part of the band that is not padding. The rest is the same for every channel.
void stage(const Job& job, const Band& band, const float* channel, float* staged) {
  const Window& window = job.window;
  const i64 phases = window.stride[2], pitch = phases * job.phase_length;
  const i64 row_stride = window.input_strides[1], step = phases * window.input_strides[2];
  i64 top = band.y * window.stride[1] - window.padding[1];
  Span rows = span_inside(top, 1, job.staged_rows, window.input[1]);
  for (i64 slice = 0; slice < window.kernel[0]; slice++) {
    i64 z = band.z * window.stride[0] - window.padding[0] + slice * window.dilation[0];
    if (z < 0 || z >= window.input[0]) continue;
    for (i64 phase = 0; phase < phases; phase++) {
      i64 left = band.x * phases - window.padding[2] + phase;
      Span columns = span_inside(left, phases, job.phase_length, window.input[2]);
      const float* from = channel + z * window.input_strides[0] + top * row_stride +
                          left * window.input_strides[2] + columns.begin * step;
      float* to =
          staged + slice * job.staged_rows * pitch + phase * job.phase_length + columns.begin;
      for (i64 row = rows.begin; row < rows.end; row++)
        copy_strided(from + row * row_stride, step, columns.end - columns.begin, to + row * pitch);
    }
  }
}

// Fills in the padding and the tables for a band, and returns the number of moves.
i64 prepare(const Job& job, const Band& band, Scratch& scratch) {
  const Window& window = job.window;
  i64 phases = window.stride[2], pitch = phases * job.phase_length;
  Vec padding = splat(identity(job.reduction));
  for (i64 i = 0, end = window.kernel[0] * job.staged_rows * pitch + kLanes; i < end; i += kLanes)
    store(scratch.staged + i, padding);
  i32* offset = scratch.tap_offsets;
  for (i64 z = 0; z < window.kernel[0]; z++)
    for (i64 y = 0; y < window.kernel[1]; y++)
      for (i64 x = 0; x < window.kernel[2]; x++) {
        i64 row = z * job.staged_rows + y * window.dilation[1], column = x * window.dilation[2];
        *offset++ = row * pitch + column % phases * job.phase_length + column / phases;
      }
  i64 count = 0;
  for (i64 y = 0; y < band.rows; y++)
    for (i64 x = 0; x < band.columns; x += kLanes)
      scratch.moves[count++] = {i32(y * window.stride[1] * pitch + x), i32(y * band.columns + x)};
  for (; count % kVectorsAtOnce; count++) scratch.moves[count] = scratch.moves[count - 1];
  return count;
}

// A row's last vector spills into the next row, which is written after it.
template <Reduction kReduction>
void reduce_staged(const Scratch& scratch, i64 move_count, i64 taps, const float* weight,
                   float* result) {
  for (const Move* moves = scratch.moves; move_count > 0;
       moves += kVectorsAtOnce, move_count -= kVectorsAtOnce) {
    Vec totals[kVectorsAtOnce];
    NPU_UNROLL
    for (int i = 0; i < kVectorsAtOnce; i++) totals[i] = splat(identity(kReduction));
    for (i64 tap = 0; tap < taps; tap++) {
      const float* from = scratch.staged + scratch.tap_offsets[tap];
      NPU_UNROLL
      for (int i = 0; i < kVectorsAtOnce; i++)
        totals[i] = combine(kReduction, totals[i], load(from + moves[i].from), weight, tap);
    }
    NPU_UNROLL
    for (int i = 0; i < kVectorsAtOnce; i++) store(result + moves[i].to, totals[i]);
  }
}

// For windows too large to stage, and outputs too narrow to fill a vector.
float reduce_window(const Job& job, const float* channel, const float* weight,
                    const i64 (&position)[3]) {
  const Window& window = job.window;
  Span spans[3];
  i64 steps[3];
  for (int axis = 0; axis < 3; axis++) {
    i64 corner = position[axis] * window.stride[axis] - window.padding[axis];
    spans[axis] =
        span_inside(corner, window.dilation[axis], window.kernel[axis], window.input[axis]);
    steps[axis] = window.dilation[axis] * window.input_strides[axis];
    channel += corner * window.input_strides[axis];
  }
  // Summing each row by itself limits the rounding error, and lets rows overlap in the processor.
  Reduction across_rows = job.reduction == Reduction::max ? Reduction::max : Reduction::sum;
  float total = identity(job.reduction);
  for (i64 z = spans[0].begin; z < spans[0].end; z++)
    for (i64 y = spans[1].begin; y < spans[1].end; y++) {
      const float* row = channel + z * steps[0] + y * steps[1];
      i64 first_tap = (z * window.kernel[1] + y) * window.kernel[2];
      float row_total = identity(job.reduction);
      for (i64 x = spans[2].begin; x < spans[2].end; x++)
        row_total = combine(job.reduction, row_total, row[x * steps[2]], weight, first_tap + x);
      total = combine(across_rows, total, row_total, nullptr, 0);
    }
  return total;
}

void compute_item(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Window& window = job.window;
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  Band band;
  band.x = take_index(item, job.column_bands) * job.band_columns;
  band.y = take_index(item, job.row_bands) * job.band_rows;
  band.z = take_index(item, window.output[0]);
  band.rows = lesser(job.band_rows, window.output[1] - band.y);
  band.columns = lesser(job.band_columns, window.output[2] - band.x);
  i64 first_filter = take_index(item, job.filter_blocks) * job.tile_filters, batch = item;
  i64 filters = lesser(job.tile_filters, job.filters - first_filter);
  i64 positions = band.rows * band.columns, multiplier = job.filters / window.channels;

  auto* reduce = job.reduction == Reduction::max   ? reduce_staged<Reduction::max>
                 : job.reduction == Reduction::sum ? reduce_staged<Reduction::sum>
                                                   : reduce_staged<Reduction::weighted_sum>;
  i64 move_count = job.staged ? prepare(job, band, scratch) : 0;
  for (i64 i = 0; i < filters; i++) {
    i64 filter = first_filter + i;
    const float* channel =
        window.data + batch * window.batch_stride + filter / multiplier * window.channel_stride;
    const float* weight = job.weight ? job.weight + filter * job.taps : nullptr;
    float* result = scratch.tile + i * positions;
    if (job.staged) {
      if (i == 0 || filter % multiplier == 0) stage(job, band, channel, scratch.staged);
      reduce(scratch, move_count, job.taps, weight, result);
      continue;
    }
    for (i64 y = band.y; y < band.y + band.rows; y++)
      for (i64 x = band.x; x < band.x + band.columns; x++)
        *result++ = reduce_window(job, channel, weight, {band.z, y, x});
  }
  i64 column = (band.z * window.output[1] + band.y) * window.output[2] + band.x;
  job.epilogue.store(job.epilogue.closure,
                     {scratch.tile, positions, batch, first_filter, filters, column, positions});
}

void slide(Context& context, const Window& window, Reduction reduction, const float* weight,
           i64 filters, Epilogue epilogue) {
  const i64 *output = window.output, *kernel = window.kernel;
  i64 outputs = window.batch * filters * output[0] * output[1] * output[2];
  if (outputs == 0) return;
  Job job = {window, reduction, weight, filters, epilogue, context.scratch};
  job.taps = kernel[0] * kernel[1] * kernel[2];
  job.band_columns = lesser(output[2], kBandPositions);
  job.column_bands = ceil_div(output[2], job.band_columns);
  job.row_bands = ceil_div(output[1], kBandPositions / job.band_columns);
  job.band_rows = ceil_div(output[1], job.row_bands);
  job.tile_filters = lesser(kTileFloats / (job.band_rows * job.band_columns),
                            ceil_div(filters, 4 * context.threads));
  job.filter_blocks = ceil_div(filters, job.tile_filters);

  job.staged_rows =
      (job.band_rows - 1) * window.stride[1] + (kernel[1] - 1) * window.dilation[1] + 1;
  job.phase_length = job.band_columns + (kernel[2] - 1) * window.dilation[2] / window.stride[2];
  i64 staged_floats = kernel[0] * job.staged_rows * window.stride[2] * job.phase_length;
  job.staged = output[2] > 1 && job.taps > 0 && job.taps <= kMaxTaps &&
               staged_floats + 2 * kLanes <= kStagedFloats;

  i64 items = window.batch * job.filter_blocks * output[0] * job.row_bands * job.column_bands;
  parallel(context, items, outputs * (job.taps + 8) / (job.staged ? kLanes : 1), compute_item,
           &job);
}

}  // namespace

void depthwise(Context& context, const Window& window, const float* weight, i64 filters,
               Epilogue epilogue) {
  slide(context, window, Reduction::weighted_sum, weight, filters, epilogue);
}

void window_max(Context& context, const Window& window, Epilogue epilogue) {
  slide(context, window, Reduction::max, nullptr, window.channels, epilogue);
}

void window_sum(Context& context, const Window& window, Epilogue epilogue) {
  slide(context, window, Reduction::sum, nullptr, window.channels, epilogue);
}

}  // namespace npu

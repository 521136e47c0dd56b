// 3x3 convolution with up to four times fewer multiplications, for filters transformed beforehand.
// With a channel in each lane, the transforms need no shuffles.
#include "winograd_lines.h"
#include "winograd_points.h"

namespace npu::winograd {
namespace {

constexpr i64 kMaxPoints = 36, kMaxSquares = 4 * kStrip, kBlockFilters = 64;
// Lines between planes keep the points from falling into the same sets of the cache.
constexpr i64 kProductPlane = kMaxSquares * kBlockFilters + kLineFloats;

struct Scratch {
  alignas(kLineBytes) i64 patches_block;  // which group of which squares `patches` holds
  alignas(kLineBytes) float products[kMaxPoints * kProductPlane];
  float output[4 * 4 * kBlockFilters];
  float window[9 * kMaxWinogradChannels];
  float patches[kMaxPoints * (kMaxSquares * kMaxWinogradChannels + kLineFloats)];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Image& image;
  const Weights& weights;
  const char* transformed;
  Epilogue epilogue;
  char* scratch;
  i64 groups, size, across, down, squares, square_blocks, filter_blocks;
};

struct Square {
  i64 batch, y, x;
};

Square square_at(const Job& job, i64 index) {
  i64 line = index / job.across;
  return {line / job.down, line % job.down * job.size, index % job.across * job.size};
}

// Writes [point][channel], with the points `plane` apart.
template <int kSize>
void transform_patch(const Image& image, Square square, float* to, i64 plane) {
  constexpr int kSide = kSize + 2;
  const i64 top = square.y - image.padding[0], left = square.x - image.padding[1];
  const i64 row_stride = image.input_strides[0], stride = image.input_strides[1];
  const u64 height = image.input[0], width = image.input[1];
  const float* corner =
      image.data + square.batch * image.batch_stride + top * row_stride + left * stride;
  for (i64 next = 0; next < image.channels; next += kLanes) {
    const i64 channel = lesser(next, image.channels - kLanes);  // the last vector may overlap
    Vec rows[kSide][kSide];
    for (int y = 0; y < kSide; y++) {
      const float* from = corner + y * row_stride + channel;
      const u64 visible = u64(top + y) < height ? width : 0;
      Vec row[kSide];
      NPU_UNROLL
      for (int x = 0; x < kSide; x++, advance(from, stride))
        row[x] = u64(left + x) < visible ? load(from) : Vec{};
      Line<kSize>::input(row, rows[y]);
    }
    for (int x = 0; x < kSide; x++) {
      float* target = to + x * plane + channel;
      store_column(rows, x, target, kSide * plane);
    }
  }
}

// Writes [y][x][kBlockFilters], and returns whether all of that is finite.
template <int kSize>
bool transform_products(const float* products, i64 filters, float* output) {
  constexpr int kSide = kSize + 2;
  Vec check = {};
  for (i64 filter = 0; filter < filters; filter += kLanes) {
    Vec rows[kSide][kSize];
    for (int y = 0; y < kSide; y++) {
      Vec points[kSide];
      NPU_UNROLL
      for (int x = 0; x < kSide; x++)
        points[x] = load(products + (y * kSide + x) * kProductPlane + filter);
      Line<kSize>::output(points, rows[y]);
    }
    for (int x = 0; x < kSize; x++) {
      Vec points[kSide], column[kSize];
      NPU_UNROLL
      for (int y = 0; y < kSide; y++) points[y] = rows[y][x];
      Line<kSize>::output(points, column);
      Vec sum = column[0];
      NPU_UNROLL
      for (int y = 0; y < kSize; y++) {
        store(output + (y * kSize + x) * kBlockFilters + filter, column[y]);
        if (y) sum += column[y];
      }
      check += sum * 0.0f;
    }
  }
  return sum_lanes(check, check, check, check)[0] == 0;
}

// The transforms mix neighbouring pixels, and turn infinities into NaN. So a square that is not
// finite is computed again the plain way.
void redo_directly(const Job& job, const Image& image, i64 group, Scratch& scratch, Square square,
                   Spread panels) {
  Weights weights = job.weights;
  weights.data = static_cast<const char*>(weights.data) +
                 group * matrix_bytes(weights.depth, weights.columns, 32);
  for (i64 pixel = 0; pixel < job.size * job.size; pixel++) {
    gather_window(image, square.batch, square.y + pixel / job.size, square.x + pixel % job.size, 0,
                  job.weights.depth, scratch.window);
    weights.format.multiply_row(weights, panels, scratch.window,
                                scratch.output + pixel * kBlockFilters);
  }
}

template <int kSize>
void compute_item(const void* closure, i64 item, i64 thread) {
  constexpr i64 kPoints = (kSize + 2) * (kSize + 2);
  const Job& job = *static_cast<const Job*>(closure);
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  const i64 patches = item / job.filter_blocks, group = patches % job.groups;
  const i64 block = patches / job.groups, first = job.squares * block / job.square_blocks;
  Image image = job.image;
  image.channels /= job.groups, image.data += group * image.channels;
  const i64 squares = job.squares * (block + 1) / job.square_blocks - first;
  const i64 channels = image.channels, plane = squares * channels + kLineFloats;
  if (scratch.patches_block != patches)
    for (i64 i = 0; i < squares; i++)
      transform_patch<kSize>(image, square_at(job, first + i), scratch.patches + i * channels,
                             plane);
  scratch.patches_block = patches;

  const i64 filter = item % job.filter_blocks * kBlockFilters;
  const i64 filters = lesser(kBlockFilters, job.weights.columns - filter);
  const i64 stride = panel_bytes(channels, 32),
            matrix = matrix_bytes(channels, job.weights.columns, 32);
  const auto weights_of = [&](i64 item) {
    return job.transformed + item / job.filter_blocks % job.groups * kPoints * matrix +
           item % job.filter_blocks * kBlockFilters / kPanel * stride;
  };
  multiply_points({kPoints, squares, channels, filters, scratch.patches, plane, weights_of(item),
                   weights_of(item + 1), matrix, scratch.products, kBlockFilters, kProductPlane},
                  kFloatUnits[0]);

  const auto [height, width] = image.output;
  for (i64 i = 0; i < squares; i++) {
    const Square square = square_at(job, first + i);
    if (!transform_products<kSize>(scratch.products + i * kBlockFilters, filters, scratch.output))
      redo_directly(job, image, group, scratch, square,
                    {filter / kPanel, 1, ceil_div(filters, kPanel)});
    for (i64 y = 0; y < lesser<i64>(kSize, height - square.y); y++)
      job.epilogue.store(
          job.epilogue.closure,
          {scratch.output + y * kSize * kBlockFilters, kBlockFilters, 0,
           (square.batch * height + square.y + y) * width + square.x,
           lesser<i64>(kSize, width - square.x), group * job.weights.columns + filter, filters});
  }
}

}  // namespace
}  // namespace npu::winograd

void npu::packed_winograd(Context& context, const Image& image, i64 groups, const Weights& weights,
                          i64 size, const float* transformed, Epilogue epilogue) {
  using namespace winograd;
  constexpr i64 kStripsOfTiling[kTilingCount] = {3, 2, 4, 1, 3, 4};
  Job job = {image,  weights, reinterpret_cast<const char*>(transformed), epilogue, context.scratch,
             groups, size};
  job.down = ceil_div(image.output[0], size), job.across = ceil_div(image.output[1], size);
  job.squares = image.batch * job.down * job.across;
  if (job.squares == 0) return;
  job.filter_blocks = ceil_div(weights.columns, kBlockFilters);
  job.square_blocks = ceil_div(job.squares, kStripsOfTiling[context.tiling] * kStrip);
  if (job.square_blocks > 1 && groups == 1)
    job.square_blocks = lesser(job.squares, round_up(job.square_blocks, context.threads));
  for (i64 thread = 0; thread < context.threads; thread++)
    reinterpret_cast<Scratch*>(context.scratch + thread * kScratchBytes)->patches_block = -1;
  const i64 work = (size + 2) * (size + 2) * job.squares * image.channels * weights.columns;
  parallel(context, job.square_blocks * groups * job.filter_blocks, work / (2 * kLanes),
           size == 4 ? compute_item<4> : compute_item<2>, &job);
}

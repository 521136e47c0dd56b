// Part of convolution.cpp: 3x3 convolution with up to four times fewer multiplications. The output
// is cut into squares, and each point of their transform is a matrix product over the channels.
// Filters are transformed as they are needed, so the weights are still read in place.
#pragma once

#include "convolution_direct.h"
#include "winograd_transforms.h"

namespace npu::winograd {
namespace {

constexpr i64 kMaxPoints = 36;
// A block's transformed filters and products stay in the L2 cache while its patches stream by.
constexpr i64 kBlockFilters = 2 * kStrip, kMaxChannels = 128, kMaxPanels = 48 / kPanel;
constexpr i64 kMaxSquares = (kMaxPanels + 1) * kPanel;
constexpr i64 kPatchFloats = 832 * 1024, kOutputFloats = 32 * 1024;

// Each array but the output has a plane for every point. A line between planes keeps them from
// falling into the same sets of the cache.
struct Scratch {
  alignas(kLineBytes) i64 patches_block;  // which block of squares `patches` holds
  alignas(kLineBytes) float filters[kMaxPoints * (kBlockFilters * kMaxChannels + kLineFloats)];
  float products[kMaxPoints * (kBlockFilters * kMaxSquares + kLineFloats)];
  float output[kOutputFloats];
  float patches[kPatchFloats];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Window& window;
  const float* weight;
  i64 filters;
  Epilogue epilogue;
  char* scratch;
  i64 size, squares_across, squares;
  i64 panels, square_blocks, filter_blocks, block_channels;
};

struct Item {
  const Job& job;
  Scratch& scratch;
  i64 batch;
  Range squares, filters;
  i64 patch_plane, product_stride, product_plane;
};

struct Corner {
  i64 y, x;
};

// A square that would cross the far edge is moved back to overlap its neighbour.
Corner corner_of(const Job& job, i64 square) {
  return {lesser(square / job.squares_across * job.size, job.window.output[1] - job.size),
          lesser(square % job.squares_across * job.size, job.window.output[2] - job.size)};
}

// Lanes past the item's last square repeat it.
Corner corner_of_lane(const Item& item, i64 lane) {
  return corner_of(item.job, item.squares.first + lesser(lane, item.squares.count - 1));
}

// Room for a block of channels in whole panels, and again for the columns that are dot products.
i64 patch_plane(i64 squares, i64 channels) {
  return (round_up(squares, kPanel) + dot_columns(squares, channels)) * channels + kLineFloats;
}

template <int kSize>
struct Patches {
  static constexpr int kSide = kSize + 2;
  i64 corners[kLanes], lowest, highest;
  IntVec inside[kSide][kSide];

  void locate(const Item& item, i64 first_lane) {
    const Window& window = item.job.window;
    IntVec top = {}, left = {};
    for (int lane = 0; lane < kLanes; lane++) {
      Corner corner = corner_of_lane(item, first_lane + lane);
      top[lane] = corner.y - window.padding[1];
      left[lane] = corner.x - window.padding[2];
      corners[lane] = top[lane] * window.input_strides[1] + left[lane];
      lowest = lane ? lesser(lowest, corners[lane]) : corners[lane];
      highest = lane ? greater(highest, corners[lane]) : corners[lane];
    }
    highest += (kSide - 1) * (window.input_strides[1] + 1);
    for (int y = 0; y < kSide; y++)
      for (int x = 0; x < kSide; x++)
        inside[y][x] = (top + y >= 0) & (top + y < i32(window.input[1])) & (left + x >= 0) &
                       (left + x < i32(window.input[2]));
  }

  __attribute__((noinline)) void transform(const float* from, const i64 (&offsets)[kLanes],
                                           i64 row_stride, float* to, i64 plane) const {
    transform_patches<kSize>(from, offsets, row_stride, inside, to, plane);
  }

  // For where the padding of a patch lies outside the image's memory.
  void transform_copy(const float* from, i64 row_stride, float* to, i64 plane) const {
    float copy[kLanes][kSide][kSide];
    i64 offsets[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      offsets[lane] = lane * kSide * kSide;
      for (int y = 0; y < kSide; y++)
        for (int x = 0; x < kSide; x++)
          copy[lane][y][x] = inside[y][x][lane] ? from[corners[lane] + y * row_stride + x] : 0;
    }
    transform(&copy[0][0][0], offsets, kSide, to, plane);
  }
};

// Fills scratch.patches: [block of channels][point][panel][channel][kPanel].
template <int kSize>
void pack_patches(const Item& item) {
  constexpr i64 kPoints = (kSize + 2) * (kSize + 2);
  const Window& window = item.job.window;
  const float* image = window.data + item.batch * window.batch_stride;
  const i64 depth = item.job.block_channels, plane = item.patch_plane;
  const i64 row_stride = window.input_strides[1], width = round_up(item.squares.count, kPanel);
  Extent extent = extent_of(window);
  for (i64 lane = 0; lane < item.squares.count; lane += kPanel) {
    // A panel's vectors are done together, so that each line is written in one go.
    Patches<kSize> vectors[kPanelVectors];
    i64 count = lesser<i64>(kPanelVectors, ceil_div(item.squares.count - lane, kLanes));
    for (i64 v = 0; v < count; v++) vectors[v].locate(item, lane + v * kLanes);
    float* block = item.scratch.patches + lane * depth;
    for (i64 first = 0; first < window.channels; first += depth, block += kPoints * plane)
      for (i64 i = 0; i < depth; i++)
        for (i64 v = 0; v < count; v++) {
          const Patches<kSize>& patches = vectors[v];
          i64 offset = (first + i) * window.channel_stride;
          float* to = block + i * kPanel + v * kLanes;
          if (extent.holds(offset + patches.lowest, offset + patches.highest)) {
            patches.transform(image + offset, patches.corners, row_stride, to, plane);
          } else {
            patches.transform_copy(image + offset, row_stride, to, plane);
          }
        }
  }
  if (i64 dots = dot_columns(item.squares.count, depth))
    for (i64 i = 0; i < window.channels / depth * kPoints; i++) {
      float* end = item.scratch.patches + i * plane + width * depth;
      transpose(end - kPanel * depth, kPanel, depth, dots, end, depth);
    }
}

// Fills scratch.products: [point][filter][square].
template <int kSize>
void multiply_points(const Item& item) {
  constexpr i64 kPoints = (kSize + 2) * (kSize + 2);
  const Job& job = item.job;
  Scratch& scratch = item.scratch;
  const i64 channels = job.window.channels, depth = job.block_channels, rows = item.filters.count;
  const i64 filter_plane = rows * depth + kLineFloats, share = depth * 9 / kPoints;
  const float* patches = scratch.patches;
  for (i64 first = 0; first < channels; first += depth) {
    const float* weight = job.weight + (item.filters.first * channels + first) * 9;
    for (i64 row = 0; row < rows; row++)
      for (i64 i = 0; i < depth; i += kLanes)
        transform_filters<kSize>(weight + (row * channels + i) * 9,
                                 scratch.filters + row * depth + i, filter_plane);
    const float* next = weight + (first + depth < channels ? depth : rows * channels - first) * 9;
    for (i64 point = 0; point < kPoints; point++, patches += item.patch_plane)
      multiply({rows,
                item.squares.count,
                depth,
                scratch.filters + point * filter_plane,
                depth,
                1,
                patches,
                depth * kPanel,
                kPanel,
                patches + item.product_stride * depth,
                scratch.products + point * item.product_plane,
                item.product_stride,
                first > 0,
                {next + point * share, rows, share * 4, channels * 9 * 4}});
  }
}

// Calls `visit` with each run of output positions that belongs to the item's squares. A run is
// whole rows, or part of one.
template <class Visit>
void for_each_run(const Item& item, Visit visit) {
  const Job& job = item.job;
  i64 height = job.window.output[1], width = job.window.output[2], across = job.squares_across;
  for (i64 square = item.squares.first, end = square + item.squares.count; square < end;) {
    i64 y = square / across * job.size, x = square % across * job.size;
    if (x == 0 && end - square >= across) {
      i64 lines = (end - square) / across;
      visit(Range{y * width, lesser(lines * job.size, height - y) * width});
      square += lines * across;
      continue;
    }
    i64 count = lesser(end - square, across - square % across);
    for (i64 row = y; row < lesser(y + job.size, height); row++)
      visit(Range{row * width + x, lesser(count * job.size, width - x)});
    square += count;
  }
}

// The transforms mix neighbouring pixels, and turn infinities into NaN. So results that are not
// finite are computed again the plain way, which overwrites the scratch.
void redo_directly(const Item& item, Range filters) {
  const Job& job = item.job;
  struct Shift {
    const Epilogue& epilogue;
    i64 batch, row, column;
  };
  auto store = [](const void* closure, const Tile& tile) {
    auto& [epilogue, batch, row, column] = *static_cast<const Shift*>(closure);
    epilogue.store(epilogue.closure, {tile.data, tile.stride, batch, tile.row + row, tile.rows,
                                      tile.column + column, tile.columns});
  };
  Context alone = {nullptr, 1, reinterpret_cast<char*>(&item.scratch)};
  for_each_run(item, [&](Range run) {
    Window part = job.window;
    i64 width = part.output[2];
    part.data += item.batch * part.batch_stride;
    part.batch = 1;
    part.padding[1] -= run.first / width;
    part.padding[2] -= run.first % width;
    part.output[1] = ceil_div(run.count, width);
    part.output[2] = lesser(run.count, width);
    Shift shift = {job.epilogue, item.batch, filters.first, run.first};
    convolve_directly(alone, part, job.weight + filters.first * part.channels * 9, filters.count, 1,
                      {store, &shift});
  });
  item.scratch.patches_block = -1;
}

template <int kSize>
void write_output(const Item& item) {
  const Job& job = item.job;
  const i64 width = job.window.output[2], vectors = ceil_div(item.squares.count, kLanes);
  const i64 top = corner_of_lane(item, 0).y;
  const i64 stride = (corner_of_lane(item, item.squares.count).y + kSize - top) * width;
  // Lanes past the last square hold nothing of use, and write where the next filter will.
  const i64 at_once = (kOutputFloats - kSize * width) / stride;
  i64 corners[kMaxSquares / kLanes][kLanes];
  IntVec used[kMaxSquares / kLanes] = {};
  for (i64 lane = 0; lane < item.squares.count; lane++) {
    Corner corner = corner_of_lane(item, lane);
    corners[lane / kLanes][lane % kLanes] = (corner.y - top) * width + corner.x;
    used[lane / kLanes][lane % kLanes] = -1;
  }
  for (i64 lane = item.squares.count; lane < vectors * kLanes; lane++)
    corners[lane / kLanes][lane % kLanes] = stride;
  float* output = item.scratch.output;
  for (i64 first = 0; first < item.filters.count; first += at_once) {
    i64 count = lesser(at_once, item.filters.count - first), filter = item.filters.first + first;
    Vec check = {};
    for (i64 i = 0; i < count; i++)
      for (i64 vector = 0; vector < vectors; vector++) {
        const float* from =
            item.scratch.products + (first + i) * item.product_stride + vector * kLanes;
        Vec lanes = transform_products<kSize>(from, item.product_plane, output + i * stride,
                                              corners[vector], width);
        check += Vec(IntVec(lanes) & used[vector]);
      }
    if (sum_lanes(check, check, check, check)[0] != 0)
      return redo_directly(item, {filter, item.filters.count - first});
    for_each_run(item, [&](Range run) {
      job.epilogue.store(job.epilogue.closure, {output + run.first - top * width, stride,
                                                item.batch, filter, count, run.first, run.count});
    });
  }
}

template <int kSize>
void compute_item(const void* closure, i64 index, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  i64 block = index / job.filter_blocks, filter = index % job.filter_blocks * kBlockFilters;
  Range squares =
      share_of_columns(job.squares, job.panels, block % job.square_blocks, job.square_blocks);
  Range filters = {filter, lesser(kBlockFilters, job.filters - filter)};
  i64 stride = round_up(squares.count, kPanel);
  Item item = {job,
               scratch,
               block / job.square_blocks,
               squares,
               filters,
               patch_plane(squares.count, job.block_channels),
               stride,
               filters.count * stride + kLineFloats};
  if (scratch.patches_block != block) pack_patches<kSize>(item);
  scratch.patches_block = block;
  multiply_points<kSize>(item);
  write_output<kSize>(item);
}

bool applies_to(const Window& window) {
  for (int axis = 1; axis < 3; axis++)
    if (window.kernel[axis] != 3 || window.stride[axis] != 1 || window.dilation[axis] != 1 ||
        window.output[axis] < 4)
      return false;
  return window.kernel[0] == 1 && window.output[0] == 1 && window.padding[0] == 0 &&
         volume(window.input) > 0 && window.input_strides[2] == 1 && window.input_strides[1] >= 0 &&
         window.channels > 0 && window.channels % kLanes == 0 &&
         window.output[2] <= kOutputFloats / 16;
}

// Estimated multiply-adds for one image, with the transforms counted in the same unit.
i64 cost_with_squares(const Window& window, i64 filters, i64 size) {
  i64 squares = ceil_div(window.output[1], size) * ceil_div(window.output[2], size);
  i64 columns = greater(squares, kPanel), points = (size + 2) * (size + 2);
  return points *
         (filters * window.channels * (columns + 4) + 12 * columns * (filters + window.channels));
}

// Returns false, having done nothing, if the plain product is the better way.
bool try_convolve(Context& context, const Window& window, const float* weight, i64 filters,
                  Epilogue epilogue) {
  if (!applies_to(window)) return false;
  Job job = {window, weight, filters, epilogue, context.scratch};
  job.size = cost_with_squares(window, filters, 4) < cost_with_squares(window, filters, 2) ? 4 : 2;
  i64 cost = cost_with_squares(window, filters, job.size);
  if (cost * 5 / 4 > 9 * filters * window.channels * volume(window.output)) return false;

  job.squares_across = ceil_div(window.output[2], job.size);
  job.squares = ceil_div(window.output[1], job.size) * job.squares_across;
  job.block_channels = kMaxChannels;
  while (window.channels % job.block_channels) job.block_channels -= kLanes;
  if (job.block_channels < lesser<i64>(window.channels, 32)) return false;
  job.filter_blocks = ceil_div(filters, kBlockFilters);
  job.panels = panel_count(job.squares, job.block_channels);
  i64 planes = window.channels / job.block_channels * (job.size + 2) * (job.size + 2);
  i64 block_panels = lesser(kMaxPanels, job.panels),
      dots = dot_columns(job.squares, job.block_channels);
  while (block_panels > 0 &&
         planes * patch_plane(block_panels * kPanel + dots, job.block_channels) > kPatchFloats)
    block_panels--;
  if (block_panels == 0) return false;
  job.square_blocks = ceil_div(job.panels, block_panels);

  for (i64 thread = 0; thread < context.threads; thread++)
    reinterpret_cast<Scratch*>(context.scratch + thread * kScratchBytes)->patches_block = -1;
  parallel(context, window.batch * job.square_blocks * job.filter_blocks,
           window.batch * cost / (2 * kLanes), job.size == 4 ? compute_item<4> : compute_item<2>,
           &job);
  return true;
}

}  // namespace
}  // namespace npu::winograd

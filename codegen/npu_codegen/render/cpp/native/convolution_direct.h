// Part of convolution.cpp: convolution as a matrix product. The weights are read in place, and the
// windows of the input are unfolded straight into packed panels, a block at a time.
#pragma once

#include "gemm.h"

namespace npu {
namespace {

// The offsets between which an image may be read, whether or not an element there is wanted.
struct Extent {
  i64 lowest = 0, highest = 0;

  explicit Extent(const Window& window) {
    add((window.channels - 1) * window.channel_stride);
    for (int axis = 0; axis < 3; axis++) add((window.input[axis] - 1) * window.input_strides[axis]);
  }

  void add(i64 span) { (span < 0 ? lowest : highest) += span; }
  bool holds(i64 first, i64 last) const { return first >= lowest && last <= highest; }
};

NPU_INLINE i64 volume(const i64 (&sizes)[3]) { return sizes[0] * sizes[1] * sizes[2]; }

struct Unfolding {
  const Window& window;
  Extent extent;
  i64 group_channels, taps;
};

// The windows of kLanes consecutive output positions.
struct Lanes {
  i64 offsets[kLanes];  // of each window's first tap, which may lie in the padding
  IntVec corner[3];     // the coordinates of that tap
  IntVec used;
  i64 step;  // 1 or 2 if the offsets rise evenly by that much, and otherwise 0
};

// Describes `count` positions from `position` on, and moves it past them.
void describe_lanes(const Window& window, i64 (&position)[3], i64 count, Lanes& lanes) {
  lanes = Lanes();
  for (i64 lane = 0; lane < lesser(count, kLanes); lane++) {
    NPU_UNROLL
    for (int axis = 0; axis < 3; axis++) {
      i64 corner = position[axis] * window.stride[axis] - window.padding[axis];
      lanes.corner[axis][lane] = corner;
      lanes.offsets[lane] += corner * window.input_strides[axis];
    }
    lanes.used[lane] = -1;
    if (++position[2] < window.output[2]) continue;
    position[2] = 0;
    if (++position[1] < window.output[1]) continue;
    position[1] = 0;
    position[0]++;
  }
  i64 step = count > 1 ? lanes.offsets[1] - lanes.offsets[0] : 1;
  bool even = step == 1 || step == 2;
  for (i64 lane = 2; lane < lesser(count, kLanes); lane++)
    even &= lanes.offsets[lane] == lanes.offsets[0] + lane * step;
  lanes.step = even ? step : 0;
}

NPU_INLINE IntVec inside(const Window& window, const Lanes& lanes, int axis, i64 tap) {
  IntVec coordinate = lanes.corner[axis] + static_cast<i32>(tap * window.dilation[axis]);
  return (coordinate >= 0) & (coordinate < static_cast<i32>(window.input[axis]));
}

// Copies one tap of `channels`. `shift` is the tap's offset within its window.
NPU_INLINE void copy_tap(const Unfolding& unfolding, const float* image, Range channels,
                         const Lanes& lanes, i64 shift, IntVec wanted, float* to) {
  const i64 from_step = unfolding.window.channel_stride, to_step = unfolding.taps * kPanel;
  i64 channel_offset = channels.first * from_step,
      first = channel_offset + lanes.offsets[0] + shift;
  i64 travel = (channels.count - 1) * from_step;
  bool readable = unfolding.extent.holds(
      first + lesser<i64>(travel, 0), first + greater<i64>(travel, 0) + (kLanes - 1) * lanes.step);
  if (readable && lanes.step == 1) {
    const float* from = image + first;
    for (i64 i = channels.count; i > 0; i--, from += from_step, to += to_step)
      store(to, Vec(IntVec(load(from)) & wanted));
  } else if (readable && lanes.step == 2) {
    const float* from = image + first;
    for (i64 i = channels.count; i > 0; i--, from += from_step, to += to_step)
      store(to, Vec(IntVec(load_every_other(from)) & wanted));
  } else {
    i64 offsets[kLanes];
    NPU_UNROLL
    for (int lane = 0; lane < kLanes; lane++)
      offsets[lane] = (lanes.offsets[lane] + shift) & wanted[lane];
    const float* from = image + channel_offset;
    for (i64 i = channels.count; i > 0; i--, from += from_step, to += to_step) {
      Vec gathered = {};
      NPU_UNROLL
      for (int lane = 0; lane < kLanes; lane++) gathered[lane] = from[offsets[lane]];
      store(to, Vec(IntVec(gathered) & wanted));
    }
  }
}

// A place along the depth of the product, which runs over channels and then taps.
struct Depth {
  i64 channel, tap;
};

// Fills one vector of each panel row from `begin` up to `end`; `to` is the first of them.
void unfold_lanes(const Unfolding& unfolding, const float* image, Depth begin, Depth end,
                  const Lanes& lanes, float* to) {
  const Window& window = unfolding.window;
  i64 tap = 0;
  for (i64 z = 0; z < window.kernel[0]; z++)
    for (i64 y = 0; y < window.kernel[1]; y++) {
      IntVec row_wanted = lanes.used & inside(window, lanes, 0, z) & inside(window, lanes, 1, y);
      i64 row_shift = z * window.dilation[0] * window.input_strides[0] +
                      y * window.dilation[1] * window.input_strides[1];
      for (i64 x = 0; x < window.kernel[2]; x++, tap++) {
        i64 first = begin.channel + (tap < begin.tap),
            count = end.channel + (tap < end.tap) - first;
        if (count <= 0) continue;
        i64 row = (first - begin.channel) * unfolding.taps + tap - begin.tap;
        copy_tap(unfolding, image, {first, count}, lanes,
                 row_shift + x * window.dilation[2] * window.input_strides[2],
                 row_wanted & inside(window, lanes, 2, x), to + row * kPanel);
      }
    }
}

void unfold(const void* closure, i64 batch, i64 group, Range depth, Range columns, float* panels) {
  // Few enough channels at a time that their lines stay in the L1 cache from tap to tap.
  constexpr i64 kChannelsAtOnce = 16, kVectorsAtOnce = 32;
  const Unfolding& unfolding = *static_cast<const Unfolding*>(closure);
  const Window& window = unfolding.window;
  const float* image = window.data + batch * window.batch_stride;
  i64 taps = unfolding.taps, start = group * unfolding.group_channels * taps + depth.first;
  i64 line = columns.first / window.output[2];
  i64 position[3] = {line / window.output[1], line % window.output[1],
                     columns.first % window.output[2]};
  i64 vectors = round_up(columns.count, kPanel) / kLanes;
  Lanes lanes[kVectorsAtOnce];
  for (i64 first = 0; first < vectors; first += kVectorsAtOnce) {
    i64 count = lesser(kVectorsAtOnce, vectors - first);
    for (i64 i = 0; i < count; i++)
      describe_lanes(window, position, columns.count - (first + i) * kLanes, lanes[i]);
    for (i64 row = 0; row < depth.count; row += kChannelsAtOnce * taps) {
      i64 from = start + row, to = start + lesser(row + kChannelsAtOnce * taps, depth.count);
      Depth begin = {from / taps, from % taps}, end = {to / taps, to % taps};
      for (i64 i = 0; i < count; i++) {
        i64 column = (first + i) * kLanes;
        unfold_lanes(unfolding, image, begin, end, lanes[i],
                     panels + (column / kPanel * depth.count + row) * kPanel + column % kPanel);
      }
    }
  }
}

void pack_zeros(const void*, i64, i64, Range depth, Range columns, float* panels) {
  __builtin_memset(panels, 0, depth.count * round_up(columns.count, kPanel) * sizeof(float));
}

// Whether the input already is the [channels, positions] matrix that unfolding would make.
bool is_matrix(const Window& window) {
  i64 stride = window.input_strides[2];
  for (int axis = 2; axis >= 0; axis--) {
    if (window.kernel[axis] != 1 || window.padding[axis] != 0) return false;
    if (window.output[axis] != window.input[axis]) return false;
    if (window.input[axis] > 1 &&
        (window.stride[axis] != 1 || window.input_strides[axis] != stride))
      return false;
    stride *= window.input[axis];
  }
  return true;
}

void convolve_directly(Context& context, const Window& window, const float* weight, i64 filters,
                       i64 groups, Epilogue epilogue) {
  Unfolding unfolding = {window, Extent(window), window.channels / groups, volume(window.kernel)};
  i64 depth = unfolding.group_channels * unfolding.taps;
  Gemm problem = {window.batch, groups, filters / groups, volume(window.output), depth};
  problem.left = {weight, Element::f32, 0, depth, 1};
  if (groups == 1 && is_matrix(window)) {
    problem.right = {window.data, Element::f32, window.batch_stride, window.channel_stride,
                     window.input_strides[2]};
  } else {
    problem.packer = {volume(window.input) ? unfold : pack_zeros, &unfolding};
  }
  gemm(context, problem, epilogue);
}

}  // namespace
}  // namespace npu

// Part of convolution.cpp: convolution as a matrix product. The weights are read in place, and the
// windows of the input are unfolded straight into packed panels, a block at a time.
#pragma once

#include "gemm.h"

namespace npu {
namespace {

struct Extent {
  i64 lowest, highest;

  void add(i64 span) { (span < 0 ? lowest : highest) += span; }
  bool holds(i64 first, i64 last) const { return first >= lowest && last <= highest; }
};

// The offsets between which an image may be read, whether or not an element there is wanted.
Extent extent_of(const Window& window) {
  Extent extent = {0, 0};
  extent.add((window.channels - 1) * window.channel_stride);
  for (int axis = 0; axis < 3; axis++)
    extent.add((window.input[axis] - 1) * window.input_strides[axis]);
  return extent;
}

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

NPU_INLINE IntVec inside(IntVec coordinate, i32 size) {
  return (coordinate >= 0) & (coordinate < size);
}

// Copies one tap of several channels. `shift` is the tap's offset within its window.
template <int kStep>
NPU_INLINE void copy_tap(const float* from, i64 from_step, i64 channels, const Lanes& lanes,
                         i64 shift, IntVec wanted, float* to, i64 to_step) {
  i64 offsets[kLanes];
  NPU_UNROLL
  for (int lane = 0; lane < kLanes; lane++)
    offsets[lane] = (lanes.offsets[lane] + shift) & (kStep ? -1 : wanted[lane]);
  for (; channels > 0; channels--, from += from_step, to += to_step) {
    Vec values = kStep == 1   ? load(from + offsets[0])
                 : kStep == 2 ? load_every_other(from + offsets[0])
                              : gather(from, offsets);
    store(to, Vec(IntVec(values) & wanted));
  }
}

// A run of the product's depth, which goes over channels and then taps. It covers `channels` whole
// channels, less the taps before `first_tap`, and then those before `end_tap` of one more.
struct Slice {
  const float* data;
  i64 channels, first_tap, end_tap;
};

// Fills one vector of each of the slice's panel rows; `to` is the first of them.
template <int kStep>
void unfold_lanes(const Unfolding& unfolding, Slice slice, const Lanes& lanes, float* to) {
  const Window& window = unfolding.window;
  const i64 from_step = window.channel_stride, to_step = unfolding.taps * kPanel;
  const i64 kernel_width = window.kernel[2],
            tap_step = window.dilation[2] * window.input_strides[2];
  const i32 width = window.input[2], dilation = window.dilation[2];
  to -= slice.first_tap * kPanel;
  i64 tap = 0;
  for (i64 z = 0; z < window.kernel[0]; z++)
    for (i64 y = 0; y < window.kernel[1]; y++) {
      i32 deep = z * window.dilation[0], down = y * window.dilation[1];
      IntVec row_wanted = lanes.used & inside(lanes.corner[0] + deep, window.input[0]) &
                          inside(lanes.corner[1] + down, window.input[1]);
      IntVec x = lanes.corner[2];
      i64 shift = deep * window.input_strides[0] + down * window.input_strides[1];
      for (i64 end = tap + kernel_width; tap < end;
           tap++, x += dilation, shift += tap_step, to += kPanel) {
        i64 skipped = tap < slice.first_tap,
            channels = slice.channels + (tap < slice.end_tap) - skipped;
        copy_tap<kStep>(slice.data + (from_step & -skipped), from_step, channels, lanes, shift,
                        row_wanted & inside(x, width), to + (to_step & -skipped), to_step);
      }
    }
}

// The offsets that a window's taps reach from its first, in `count` channels from `first`.
Extent reach_of(const Window& window, i64 first, i64 count) {
  Extent reach = {first * window.channel_stride, first * window.channel_stride};
  reach.add((count - 1) * window.channel_stride);
  for (int axis = 0; axis < 3; axis++)
    reach.add((window.kernel[axis] - 1) * window.dilation[axis] * window.input_strides[axis]);
  return reach;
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
      i64 channel = from / taps;
      Slice slice = {image + channel * window.channel_stride, to / taps - channel, from % taps,
                     to % taps};
      Extent reach = reach_of(window, channel, ceil_div(to, taps) - channel);
      for (i64 i = 0; i < count; i++) {
        i64 column = (first + i) * kLanes, offset = lanes[i].offsets[0], step = lanes[i].step;
        if (!unfolding.extent.holds(offset + reach.lowest,
                                    offset + reach.highest + (kLanes - 1) * step))
          step = 0;
        auto* copy = step == 1 ? unfold_lanes<1> : step == 2 ? unfold_lanes<2> : unfold_lanes<0>;
        copy(unfolding, slice, lanes[i],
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
  Unfolding unfolding = {window, extent_of(window), window.channels / groups,
                         volume(window.kernel)};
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

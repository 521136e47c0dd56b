// The gradient of a convolution's weights. Windows are unfolded straight into packed panels, which
// takes whole vectors at a time when the image's channels are adjacent.
#include "gemm.h"
#include "gradients.h"

namespace npu {
namespace {

i64 count_of(const Axes& axes) {
  return axes.sizes[0] * axes.sizes[1] * axes.sizes[2] * axes.sizes[3];
}

// Steps through the offsets of some axes' elements.
struct Walk {
  const Axes& axes;
  i64 place[4], offset = 0;

  Walk(const Axes& axes, i64 first) : axes(axes) {
    for (int axis = 4; axis--; first /= axes.sizes[axis]) {
      place[axis] = first % axes.sizes[axis];
      offset += place[axis] * axes.strides[axis];
    }
  }

  NPU_INLINE i64 next() {
    const i64 current = offset;
    for (int axis = 4; axis--; place[axis] = 0) {
      offset += axes.strides[axis];
      if (++place[axis] < axes.sizes[axis]) break;
      offset -= axes.sizes[axis] * axes.strides[axis];
    }
    return current;
  }
};

// The columns that make up one vector of a panel.
struct Lanes {
  i64 offsets[kLanes];
  IntVec used;
  bool adjacent;
};

Lanes take_lanes(Walk& walk, i64 count) {
  Lanes lanes = {{}, {}, count >= kLanes};
  for (i64 lane = 0; lane < lesser(count, kLanes); lane++) {
    lanes.offsets[lane] = walk.next();
    lanes.used[lane] = -1;
    lanes.adjacent &= lanes.offsets[lane] == lanes.offsets[0] + lane;
  }
  return lanes;
}

void unfold(const void* closure, i64 batch, i64 group, Range depth, Range columns, float* panels) {
  // A few rows at a time, so that memory is read in long runs.
  constexpr i64 kRowsAtOnce = 8, kVectorsAtOnce = 32;
  const WindowProduct& problem = *static_cast<const WindowProduct*>(closure);
  const float* data = problem.windows + batch * problem.batch_stride + group * problem.group_stride;
  const i64 vectors = round_up(columns.count, kPanel) / kLanes;
  Walk across(problem.columns, columns.first);
  for (i64 first = 0; first < vectors; first += kVectorsAtOnce) {
    const i64 count = lesser(kVectorsAtOnce, vectors - first);
    Lanes lanes[kVectorsAtOnce];
    for (i64 i = 0; i < count; i++)
      lanes[i] = take_lanes(across, columns.count - (first + i) * kLanes);
    Walk down(problem.positions, depth.first);
    for (i64 top = 0; top < depth.count; top += kRowsAtOnce) {
      const i64 height = lesser(kRowsAtOnce, depth.count - top);
      const float* rows[kRowsAtOnce];
      for (i64 row = 0; row < height; row++) rows[row] = data + down.next();
      for (i64 i = 0; i < count; i++) {
        const i64 column = (first + i) * kLanes, offset = lanes[i].offsets[0];
        float* to = panels + (column / kPanel * depth.count + top) * kPanel + column % kPanel;
        if (lanes[i].adjacent) {
          for (i64 row = 0; row < height; row++) store(to + row * kPanel, load(rows[row] + offset));
          continue;
        }
        for (i64 row = 0; row < height; row++)
          store(to + row * kPanel,
                Vec(IntVec(gather(rows[row], lanes[i].offsets)) & lanes[i].used));
      }
    }
  }
}

}  // namespace

void window_product(Context& context, const WindowProduct& problem, Epilogue epilogue) {
  Gemm product = {problem.batch, problem.groups, problem.rows, count_of(problem.columns),
                  count_of(problem.positions)};
  product.left = problem.left;
  product.packer = {unfold, &problem};
  gemm(context, product, epilogue);
}

}  // namespace npu

// Cuts a matrix product into blocks that fit the caches, and shares them between threads. Each
// thread packs the columns it needs for itself, so threads never wait for one another.
#include "gemm.h"

#include "gemm_kernels.h"
#include "gemm_pack.h"

namespace npu {
namespace {

// A packed block is reread for every strip of rows, so it has to stay in the L2 cache.
struct Tiling {
  i64 block_floats, narrowest, streaming_rows;
};
constexpr Tiling kTilings[kTilingCount] = {
    {48 << 10, 64, 96}, {24 << 10, 48, 96}, {96 << 10, 128, 96},
    {48 << 10, 96, 48}, {32 << 10, 64, 24}, {64 << 10, 64, 144},
};
constexpr i64 kMaxDepth = 4096;
constexpr i64 kMaxColumns = 1024;
constexpr i64 kMaxTileFloats = 64 * 1024;
constexpr i64 kPackedFloats = 640 * 1024;
// Rows come in multiples of a strip and of a cache line, since they may be a tile's columns.
constexpr i64 kRowUnit = 48;

struct Scratch {
  alignas(kLineBytes) i64 packed_block;  // which block of columns `packed` holds
  alignas(kLineBytes) float sums[kMaxTileFloats];
  float transposed[kMaxTileFloats];
  float strip[kStrip * kMaxDepth];  // or the room for pairs
  float packed[kPackedFloats];
};
static_assert(sizeof(Scratch) <= kScratchBytes && kPairRoom <= kStrip * kMaxDepth);

enum class Right {
  kept,      // packed once for all of a thread's blocks of rows
  streamed,  // packed piece by piece into the same memory
  in_place,  // with so few rows that packing would not repay itself
};

struct Job {
  const Gemm& problem;
  Epilogue epilogue;
  char* scratch;
  const Unit* unit;  // for pairs of halves; null for float32
  Right right;
  i64 panels, block_rows, block_depth, row_blocks, column_blocks;
};

Scratch& scratch_of(const Job& job, i64 thread) {
  return *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
}

// The part of the result that one item computes.
struct Place {
  i64 batch, group, column_block;
  Range rows, columns;  // `rows` counts from the first group
};

Place place_of(const Job& job, i64 item) {
  const Gemm& problem = job.problem;
  i64 row = item % job.row_blocks * job.block_rows, block = item / job.row_blocks;
  i64 matrix = block / job.column_blocks, group = matrix % problem.groups;
  return {
      matrix / problem.groups,
      group,
      block,
      {group * problem.rows + row, lesser(job.block_rows, problem.rows - row)},
      share_of_columns(problem.columns, job.panels, block % job.column_blocks, job.column_blocks)};
}

Range depth_from(const Job& job, i64 first) {
  return {first, lesser(job.block_depth, job.problem.depth - first)};
}

Upcoming region(const Matrix& matrix, i64 batch, Range rows, Range columns) {
  if (matrix.column_stride != 1) return {};
  i64 bytes = element_bytes(matrix);
  return {address(matrix, batch, rows.first, columns.first), rows.count, columns.count * bytes,
          matrix.row_stride * bytes};
}

// What the step after this one reads of the operand that comes from far away: the right one if it
// is used only once, and otherwise the left.
Upcoming upcoming_after(const Job& job, const Place& place, const Place& next_place, Range depth) {
  const Gemm& problem = job.problem;
  bool last = depth.first + depth.count == problem.depth;
  const Place& next = last ? next_place : place;
  Range next_depth = depth_from(job, last ? 0 : depth.first + depth.count);
  if (job.row_blocks == 1 && job.right != Right::kept && !problem.packer.pack)
    return region(problem.right, next.batch, next_depth, next.columns);
  return region(problem.left, next.batch, next.rows, next_depth);
}

// Packs a block, and follows it with its last columns in the form that dot products need.
void pack_right(const Gemm& problem, const Place& place, Range depth, Range columns, float* to) {
  if (problem.packer.pack) {
    problem.packer.pack(problem.packer.closure, place.batch, place.group, depth, columns, to);
  } else {
    pack_panels(problem.right, place.batch, depth, columns, to);
  }
  float* end = to + round_up(columns.count, kPanel) * depth.count;
  if (i64 dots = dot_columns(columns.count, depth.count))
    transpose(end - kPanel * depth.count, kPanel, depth.count, dots, end, depth.count);
}

void use_packed(Block& block, const float* packed) {
  block.panels = packed;
  block.panel_stride = block.depth * kPanel;
  block.panel_depth_stride = kPanel;
  block.dots = packed + round_up(block.columns, kPanel) * block.depth;
}

// Completes `block` with the left operand, and multiplies.
void multiply_left(const Matrix& left, const Place& place, Range depth, Block block, float* strip) {
  block.left_depth_stride = 1;
  if (left.element == Element::f32 && left.column_stride == 1) {
    block.left =
        static_cast<const float*>(address(left, place.batch, place.rows.first, depth.first));
    block.left_row_stride = left.row_stride;
    return multiply(block);
  }
  block.left = strip;
  block.left_row_stride = depth.count;
  Upcoming upcoming = block.upcoming;
  for (i64 row = 0; row < place.rows.count; row += kStrip) {
    block.rows = lesser<i64>(kStrip, place.rows.count - row);
    block.upcoming.data = static_cast<const char*>(upcoming.data) + row * upcoming.stride_bytes;
    block.upcoming.rows = row < upcoming.rows ? kStrip : 0;
    copy_block(left, place.batch, {place.rows.first + row, block.rows}, depth, strip, depth.count);
    multiply(block);
    block.result += kStrip * block.result_stride;
  }
}

void hand_over(const Job& job, const Place& place, Scratch& scratch, i64 stride) {
  Range rows = place.rows, columns = place.columns;
  Tile tile = {scratch.sums, stride,        place.batch,  rows.first,
               rows.count,   columns.first, columns.count};
  if (job.problem.transposed) {
    transpose(scratch.sums, stride, rows.count, columns.count, scratch.transposed, rows.count);
    tile = {scratch.transposed, rows.count, place.batch, columns.first,
            columns.count,      rows.first, rows.count};
  }
  job.epilogue.store(job.epilogue.closure, tile);
}

void compute_item(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Gemm& problem = job.problem;
  Scratch& scratch = scratch_of(job, thread);
  Place place = place_of(job, item), next_place = place_of(job, item + 1);
  i64 stride = round_up(place.columns.count, kPanel);
  bool packed_already = job.right == Right::kept && scratch.packed_block == place.column_block;
  scratch.packed_block = place.column_block;
  if (problem.depth == 0) __builtin_memset(scratch.sums, 0, place.rows.count * stride * 4);

  for (i64 first = 0; first < problem.depth; first += job.block_depth) {
    Range depth = depth_from(job, first), columns = place.columns;
    float* packed = scratch.packed + (job.right == Right::kept ? first * (stride + kPanel) : 0);
    if (job.unit) {
      if (!packed_already) problem.pairs->pack(problem.right, place.batch, depth, columns, packed);
      problem.pairs->multiply(*job.unit,
                              {problem.left, place.batch, place.rows, depth, columns.count, packed,
                               scratch.sums, stride, first > 0, scratch.strip});
      continue;
    }
    Block block = {place.rows.count, columns.count, depth.count};
    block.result = scratch.sums;
    block.result_stride = stride;
    block.accumulate = first > 0;
    block.upcoming = upcoming_after(job, place, next_place, depth);
    if (job.right == Right::in_place) {
      block.columns = columns.count / kPanel * kPanel;
      block.panels =
          static_cast<const float*>(address(problem.right, place.batch, first, columns.first));
      block.panel_stride = kPanel;
      block.panel_depth_stride = problem.right.row_stride;
      multiply_left(problem.left, place, depth, block, scratch.strip);
      // A partial panel is still packed, so that nothing is read past the operand's end.
      columns = {columns.first + block.columns, columns.count - block.columns};
      if (columns.count == 0) continue;
      block.result += block.columns;
      block.columns = columns.count;
      block.upcoming = {};
    }
    if (!packed_already) pack_right(problem, place, depth, columns, packed);
    use_packed(block, packed);
    multiply_left(problem.left, place, depth, block, scratch.strip);
  }
  if (job.unit) release(*job.unit);
  hand_over(job, place, scratch, stride);
}

// The size of the fewest equal parts, each a multiple of `unit` and about `limit` at most.
i64 even_part(i64 size, i64 limit, i64 unit) {
  return greater(unit, round_up(ceil_div(size, greater<i64>(1, ceil_div(size, limit))), unit));
}

// Enough blocks of about `width` columns at most, and the same number for every thread if that
// leaves them `narrowest` columns.
i64 count_column_blocks(const Job& job, i64 threads, i64 width, i64 narrowest) {
  i64 panels = job.panels, blocks = ceil_div(panels, greater<i64>(1, width / kPanel));
  if (job.problem.batch * job.problem.groups >= threads) return blocks;
  i64 shared = round_up(blocks, threads);
  return panels / shared * kPanel >= narrowest ? shared : blocks;
}

// Few rows and a large right operand: every item takes all the rows, and reads its columns once.
// Blocks are long in the direction that is contiguous, and two fit in the L2 cache: the one being
// multiplied and the one being fetched.
void plan_streaming(Job& job, i64 threads) {
  constexpr i64 kLongSide = 384, kShortSide = 96, kRowsReadAtOnce = 12;
  const Gemm& problem = job.problem;
  bool row_major = problem.right.column_stride == 1;
  bool in_place = row_major && problem.right.element == Element::f32 && problem.rows <= kStrip;
  job.right = in_place ? Right::in_place : Right::streamed;
  job.block_rows = problem.rows;
  i64 width = in_place ? kMaxColumns : row_major ? kLongSide : kShortSide;
  job.column_blocks = count_column_blocks(job, threads, width, kPanel);
  job.block_depth = in_place
                        ? kRowsReadAtOnce
                        : even_part(problem.depth, row_major ? kShortSide : kLongSide, kLineFloats);
}

// Many rows: a thread packs a block of columns, and runs the rows past it in several items.
void plan_keeping(Job& job, const Tiling& tiling, i64 threads) {
  // Narrower blocks would fetch the left operand too often, and wider ones gain nothing.
  constexpr i64 kWidest = 256;
  const Gemm& problem = job.problem;
  i64 width = greater(tiling.block_floats / greater<i64>(problem.depth, 1), tiling.narrowest);
  job.column_blocks = count_column_blocks(job, threads, lesser(width, kWidest), tiling.narrowest);
  width = ceil_div(job.panels, job.column_blocks) * kPanel;
  job.block_depth =
      even_part(problem.depth, lesser(tiling.block_floats / width, kMaxDepth), kLineFloats);
  bool fits = problem.depth * (width + 2 * kPanel) <= kPackedFloats;
  job.right = fits ? Right::kept : Right::streamed;
  // Short items even out the threads' finish. Tall ones repay packing that has to be repeated.
  i64 blocks = problem.batch * problem.groups * job.column_blocks;
  bool plenty = blocks * ceil_div(problem.rows, kRowUnit) >= 16 * threads;
  job.block_rows = plenty ? kRowUnit : kRowUnit / 2;
  if (!fits) job.block_rows *= 4;
}

// A few rows or columns are bound by memory, and have quicker ways in float32.
const Unit* unit_for(const Gemm& problem) {
  const bool is_wide = problem.rows > 2 && problem.columns >= kLanes;
  return problem.pairs && is_wide ? problem.pairs->unit() : nullptr;
}

// A word is two steps deep, and a unit may have tiles to fill.
void fit_to_unit(Job& job) {
  const Blocking& blocking = job.unit->blocking;
  const i64 deepest = lesser(2 * lesser(job.block_depth, blocking.depth), kMaxPairDepth);
  job.block_depth = even_part(job.problem.depth, deepest, 2 * kLineFloats);
  if (job.unit->tile_rows() && job.block_rows < job.problem.rows)
    job.block_rows = round_up(job.block_rows, blocking.rows);
}

}  // namespace

void gemm(Context& context, const Gemm& problem, Epilogue epilogue) {
  i64 matrices = problem.batch * problem.groups;
  if (matrices == 0 || problem.rows == 0 || problem.columns == 0) return;
  Job job = {problem, epilogue, context.scratch, unit_for(problem)};
  job.panels =
      job.unit ? ceil_div(problem.columns, kPanel) : panel_count(problem.columns, problem.depth);
  const Tiling& tiling = kTilings[context.tiling];
  if (problem.rows <= tiling.streaming_rows && problem.columns >= 2 * problem.rows &&
      !problem.packer.pack) {
    plan_streaming(job, context.threads);
  } else {
    plan_keeping(job, tiling, context.threads);
  }
  if (job.unit) fit_to_unit(job);
  job.row_blocks = ceil_div(problem.rows, job.block_rows);
  for (i64 thread = 0; thread < context.threads; thread++)
    scratch_of(job, thread).packed_block = -1;
  // Reading an operand from memory costs as much as multiplying it by a dozen rows or columns.
  i64 work = (problem.rows + 12) * (problem.columns + 12) * (problem.depth + kLineFloats);
  parallel(context, matrices * job.column_blocks * job.row_blocks, matrices * work / (2 * kLanes),
           compute_item, &job);
}

}  // namespace npu

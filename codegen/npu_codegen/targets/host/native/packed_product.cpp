// Matrix products and convolutions with packed weights. An item is a block of rows by a block of
// panels; while it multiplies one depth of them, it fetches the next.
#include "panels.h"
#include "unit_table.h"

namespace npu {
namespace {

// Two blocks of weights stay in the L2 cache: the one being multiplied and the one being fetched.
struct Tiling {
  i64 depth, block_floats, rows;
};
// Most processors with 16 lanes have 1 MiB of it or more.
constexpr Tiling kUntuned = kLanes == 16 ? Tiling{1024, 64 << 10, 288} : Tiling{512, 16 << 10, 144};
constexpr Tiling kTilings[kTilingCount] = {
    kUntuned,
    {256, 16 << 10, 288},
    {1024, 48 << 10, 288},
    {384, 36 << 10, 288},
    {512, 24 << 10, 288},
    {768, 96 << 10, 144},
};

constexpr i64 kMaxRows = 288, kMaxColumns = 512, kMaxDepth = 1024, kMaxBlockFloats = 96 << 10;
constexpr i64 kGatheredFloats = 640 << 10, kGatheredInCache = 48 << 10, kReadsWorthCopying = 8;
// With more rows, expanding a panel once is cheaper than widening it for each.
constexpr i64 kMaxSingleRows = 2;
constexpr i64 kRowsHidingWeights = 64;  // for each thread

struct Scratch {
  alignas(kLineBytes) i64 gathered_block;  // which block of rows `gathered` holds
  alignas(kLineBytes) float sums[kMaxRows * kMaxColumns];
  float expanded[kMaxBlockFloats];
  float gathered[kGatheredFloats];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Weights& weights;
  Epilogue epilogue;
  char* scratch;
  i64 rows;
  const float* left;  // null if the rows are the windows of `image`
  i64 left_stride;
  const Image* image;
  const Unit* unit;
  i64 strip;   // blocks of rows are multiples of this
  i64 spread;  // the words that the unit reads for each of the left operand
  i64 panels, block_depth, row_blocks, column_blocks, turns;
  bool gathers, keeps_gathered;
};

Range share(i64 size, i64 part, i64 parts) {
  i64 first = size * part / parts;
  return {first, size * (part + 1) / parts - first};
}

Scratch& scratch_of(const Job& job, i64 thread) {
  return *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
}

// Blocks are whole strips, but for the last.
Range rows_of(const Job& job, i64 block) {
  Range strips = share(ceil_div(job.rows, job.strip), block, job.row_blocks);
  const i64 first = strips.first * job.strip;
  return {first, lesser(strips.count * job.strip, job.rows - first)};
}

// An odd number of lines, so that rows spread over all the sets of the caches.
i64 gathered_pitch(const Job& job) {
  return (ceil_div(job.block_depth * job.spread, kLineFloats) | 1) * kLineFloats;
}

void gather_rows(const Job& job, Range rows, Range depth, float* to, i64 pitch) {
  const auto widen = job.unit->widens ? job.weights.format.widen : nullptr;
  if (!job.image) {
    const auto narrow = job.weights.format.narrow, convert = narrow ? narrow : widen;
    for (i64 row = rows.first; row < rows.first + rows.count; row++, to += pitch) {
      const float* from = job.left + row * job.left_stride + depth.first * (narrow ? 2 : 1);
      convert ? convert(from, depth.count, to) : copy_floats(from, depth.count, to);
    }
    return;
  }
  const Image& image = *job.image;
  const i64 height = image.output[0], width = image.output[1];
  i64 x = rows.first % width, y = rows.first / width % height, batch = rows.first / width / height;
  for (i64 row = 0; row < rows.count; row++, to += pitch) {
    float words[kMaxDepth];
    gather_window(image, batch, y, x, depth.first, depth.count, widen ? words : to);
    if (widen) widen(words, depth.count, to);
    if (++x < width) continue;
    x = 0;
    if (++y == height) y = 0, batch++;
  }
}

void hand_over(const Job& job, const float* sums, i64 stride, Range rows, Range panels) {
  i64 column = panels.first * kPanel;
  i64 columns = lesser(panels.count * kPanel, job.weights.columns - column);
  job.epilogue.store(job.epilogue.closure,
                     {sums, stride, 0, rows.first, rows.count, column, columns});
}

void compute_block(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Weights& weights = job.weights;
  const Format& format = weights.format;
  const Unit& unit = *job.unit;
  Scratch& scratch = scratch_of(job, thread);
  const i64 row_block = item / job.column_blocks, column_block = item % job.column_blocks;
  const Range rows = rows_of(job, row_block);
  const Range panels = share(job.panels, column_block, job.column_blocks);
  const i64 next_panel = (panels.first + panels.count) % job.panels;
  const i64 stride = panels.count * kPanel;
  const bool gathered = job.keeps_gathered && scratch.gathered_block == row_block;
  scratch.gathered_block = row_block;

  for (i64 first = 0; first < weights.depth; first += job.block_depth) {
    const i64 depth = lesser(job.block_depth, weights.depth - first);
    const bool last = first + depth == weights.depth;
    Product product = {nullptr, job.left_stride, depth * job.spread, panels.count};
    const float* left = job.left + rows.first * job.left_stride + first;
    if (job.gathers) {
      const i64 pitch = gathered_pitch(job);
      float* to = scratch.gathered +
                  (job.keeps_gathered ? first / job.block_depth * rows.count * pitch : 0);
      if (!gathered) gather_rows(job, rows, {first, depth}, to, pitch);
      left = to, product.left_stride = pitch;
    }
    product.panels = panels_of(weights, panels.first, first);
    if (format.expand) {
      const i64 floats = round_up(depth, kDepthUnit) * job.spread * kPanel;
      for (i64 i = 0; i < panels.count; i++)
        format.expand(weights, panels.first + i, first, depth, scratch.expanded + i * floats);
      product.panels = {reinterpret_cast<char*>(scratch.expanded), floats * 4};
    }
    product.sums_stride = stride;
    product.accumulate = first > 0;
    product.offset = weights.zeros;
    product.upcoming =
        last ? panels_of(weights, next_panel, 0) : panels_of(weights, panels.first, first + depth);
    const i64 strips = unit.tile_rows()
                           ? ceil_div(rows.count, job.strip)
                           : count_strips(rows.count, tall_rows(rows.count, product.left_stride));
    product.upcoming_bytes = panel_bytes(job.block_depth, format.step_bits) / strips;
    product.finish = job.epilogue.finish, product.column = panels.first * kPanel;
    if (last && product.finish && unit.finishes)
      product.finished = lesser(panels.count, weights.columns / kPanel - panels.first);
    const auto visit = [&](i64 row, i64 count) {
      product.row = rows.first + row;
      product.left = left + row * product.left_stride;
      product.upcoming_left = row + count < rows.count ? product.left + count * product.left_stride
                              : last                   ? left - first
                                                       : left + depth;
      // With one block of depth, every strip uses the same few lines of the L1 cache.
      product.sums = scratch.sums + (first == 0 && last ? 0 : row * stride);
      unit.multiply(product, count);
      product.upcoming.data += product.upcoming_bytes;
      if (const i64 done = product.finished; last && done < panels.count)
        hand_over(job, product.sums + done * kPanel, stride, {product.row, count},
                  {panels.first + done, panels.count - done});
    };
    for_each_strip(rows.count, product.left_stride, visit, unit.tile_rows());
  }
  release(unit);
}

// Each thread has a block of columns, and its items go through that in order, or through the
// kRowPanels parts of it side by side.
void compute_single_rows(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  float* sums = scratch_of(job, thread).sums;
  const Range block = share(job.panels, item / job.turns, job.column_blocks);
  const i64 turn = item % job.turns;
  Spread panels = {block.first + turn, job.turns, ceil_div(block.count - turn, job.turns)};
  if (job.weights.format.reads_adjacent_panels) {
    const Range run = share(block.count, turn, job.turns);
    panels = {block.first + run.first, 1, run.count};
  }
  for (i64 row = 0; row < job.rows; row++)
    job.weights.format.multiply_row(job.weights, panels, job.left + row * job.left_stride,
                                    sums + row * kMaxColumns);
  for (i64 i = 0; i < panels.count; i++)
    hand_over(job, sums + i * kPanel, kMaxColumns, {0, job.rows},
              {panels.first + i * panels.step, 1});
}

// Enough blocks of `width` columns at most, and with `parts`, a multiple of it.
i64 count_column_blocks(const Job& job, i64 width, i64 parts) {
  i64 blocks = ceil_div(job.panels, greater<i64>(1, lesser(width, kMaxColumns) / kPanel));
  return lesser(job.panels, round_up(blocks, parts));
}

// Whether the rows of the left operand are worth copying before they are read many times.
bool lies_badly(const Job& job) {
  // Rows that are whole pages apart compete for the same few sets.
  if (!job.unit->tile_rows())
    return job.left_stride % 1024 == 0 && job.column_blocks >= kReadsWorthCopying;
  // A tile has more rows, and reads a whole line of each.
  const bool straddles = (reinterpret_cast<u64>(job.left) | job.left_stride * 4) % kLineBytes;
  return (straddles || job.left_stride % 512 == 0) && job.panels >= kReadsWorthCopying;
}

void plan_blocks(Job& job, const Tiling& tiling, i64 threads) {
  const Blocking& blocking = job.unit->blocking;
  job.strip = greater<i64>(kStrip, job.unit->tile_rows());
  job.spread = job.unit->widens ? 2 : 1;
  const i64 depth = job.weights.depth, strips = ceil_div(job.rows, job.strip);
  i64 deepest = lesser(tiling.depth / job.spread, blocking.depth);
  // Quantized weights have few values, so a long sum's roundings may all go one way.
  if (job.weights.format.step_bits <= 8 && job.weights.format.step_elements == 1)
    deepest = lesser(deepest, kSumRun);
  job.block_depth =
      round_up(ceil_div(depth, ceil_div(depth, deepest)), greater(kDepthUnit, blocking.steps));
  // Shared out by rows, activations stay in a core's cache from layer to layer, but every thread
  // reads all the weights. Enough rows hide that, and more of them hide expanding the weights too.
  const i64 hiding =
      kRowsHidingWeights * blocking.speed * threads * (job.weights.format.expand ? 4 : 1);
  const bool by_rows = job.rows >= lesser(job.weights.columns, hiding) && strips >= 4 * threads;
  i64 height = tiling.rows;
  if (job.image && by_rows)
    height = lesser(height, greater<i64>(48, kGatheredInCache / (depth * job.spread)));
  job.row_blocks = ceil_div(strips, height / job.strip);
  // Nothing fetches a thread's first block ahead, and few rows don't repay a long wait for it.
  const i64 block_floats = lesser(tiling.block_floats, greater(job.rows, 3 * kLanes) * 512);
  const i64 width = block_floats / (job.block_depth * (job.weights.format.expand ? job.spread : 1));
  job.column_blocks = count_column_blocks(job, width, by_rows ? 1 : threads);
  if (by_rows) {
    // Several items for each thread even out their finish.
    i64 wanted = lesser(strips / 4, ceil_div(6 * threads, job.column_blocks));
    job.row_blocks = round_up(greater(job.row_blocks, wanted), threads);
    job.row_blocks = lesser(job.row_blocks, strips);
  }
  const i64 row_floats = ceil_div(depth, job.block_depth) * gathered_pitch(job);
  job.keeps_gathered = ceil_div(strips, job.row_blocks) * job.strip * row_floats <= kGatheredFloats;
  job.gathers = job.image || job.unit->widens || job.weights.format.narrow ||
                (lies_badly(job) && job.keeps_gathered);
}

// Every thread reads the prepared rows from the first one's scratch.
bool prepare_rows(Job& job) {
  const Weights& weights = job.weights;
  if (!weights.format.prepare_row) return true;
  float* prepared = scratch_of(job, 0).gathered;
  const i64 stride = 2 * weights.depth;
  if (job.rows * stride > kGatheredFloats) return false;
  for (i64 row = 0; row < job.rows; row++)
    if (!weights.format.prepare_row(weights, job.left + row * job.left_stride,
                                    prepared + row * stride))
      return false;
  job.left = prepared, job.left_stride = stride;
  return true;
}

void multiply(Context& context, Job& job) {
  const Weights& weights = job.weights;
  if (job.rows == 0) return;
  job.panels = ceil_div(weights.columns, kPanel);
  // Reading the weights costs as much as multiplying them by a few rows.
  const i64 cycles = (job.rows + 3) * weights.columns * (weights.depth + 4) / (2 * kLanes);
  if (weights.format.multiply_row && job.left && job.rows <= kMaxSingleRows && prepare_rows(job)) {
    job.column_blocks = lesser(context.threads, ceil_div(job.panels, kRowPanels));
    job.turns = ceil_div(job.panels, job.column_blocks * kRowPanels);
    return parallel(context, job.column_blocks * job.turns, cycles, compute_single_rows, &job);
  }
  job.unit = &first_granted(weights.format.units);
  plan_blocks(job, kTilings[context.tiling], context.threads);
  for (i64 thread = 0; thread < context.threads && job.gathers; thread++)
    scratch_of(job, thread).gathered_block = -1;
  parallel(context, job.row_blocks * job.column_blocks, cycles / job.unit->blocking.speed,
           compute_block, &job);
}

}  // namespace

void multiply_float_strip(const Product& product, i64 rows) {
  multiply_strip<table::Floats>(product, rows);
}

const Format kFloat32 = {32,          1,       pack_elements<float>,
                         kFloatUnits, nullptr, multiply_row<FloatRow<float>>};

void gather_window(const Image& image, i64 batch, i64 y, i64 x, i64 first, i64 depth, float* to) {
  const i64 channels = image.channels, tap_step = image.dilation[1] * image.input_strides[1];
  const i64 top = y * image.stride[0] - image.padding[0];
  const i64 left = x * image.stride[1] - image.padding[1];
  // A row of taps that is adjacent in memory, and all inside the image, is copied as one run.
  const bool whole = tap_step == channels && left >= 0 &&
                     left + (image.kernel[1] - 1) * image.dilation[1] < image.input[1];
  const i64 run = whole ? image.kernel[1] * channels : channels, runs = whole ? 1 : image.kernel[1];
  const float* corner = image.data + batch * image.batch_stride + left * image.input_strides[1];
  i64 start = -first;
  for (i64 down = 0; down < image.kernel[0] && start < depth; down++) {
    const i64 row = top + down * image.dilation[0];
    for (i64 across = 0; across < runs; across++, start += run) {
      const i64 begin = greater<i64>(start, 0), count = lesser(start + run, depth) - begin;
      if (count <= 0) continue;
      if (u64(row) < u64(image.input[0]) &&
          u64(left + across * image.dilation[1]) < u64(image.input[1])) {
        copy_floats(corner + row * image.input_strides[0] + across * tap_step + begin - start,
                    count, to + begin);
      } else {
        __builtin_memset(to + begin, image.filler, count * sizeof(float));
      }
    }
  }
}

void pack(Context& context, const Format& format, const Unpacked& matrices, void* packed) {
  if (!packed) return;
  struct Packing {
    const Format& format;
    const Unpacked& matrices;
    char* packed;
    i64 panels, panel_bytes, matrix_bytes;
  };
  const auto [count, elements, columns] = matrices.sizes;
  const i64 depth = ceil_div(elements, format.step_elements), bits = format.step_bits;
  const Packing packing = {format,
                           matrices,
                           static_cast<char*>(packed),
                           ceil_div(columns, kPanel),
                           panel_bytes(depth, bits),
                           matrix_bytes(depth, columns, bits)};
  const Body body = [](const void* closure, i64 item, i64) {
    const Packing& packing = *static_cast<const Packing*>(closure);
    const i64 matrix = item / packing.panels, panel = item % packing.panels;
    char* to = packing.packed + matrix * packing.matrix_bytes + panel * packing.panel_bytes;
    packing.format.pack_panel(packing.matrices, matrix, panel, to);
  };
  parallel(context, count * packing.panels, count * elements * columns, body, &packing);
}

void packed_matmul(Context& context, const void* left, i64 rows, i64 row_stride,
                   const Weights& weights, Epilogue epilogue) {
  Job job = {weights, epilogue, context.scratch, rows, static_cast<const float*>(left), row_stride};
  multiply(context, job);
}

void packed_convolution(Context& context, const Image& image, const Weights& weights,
                        Epilogue epilogue) {
  const i64 rows = image.batch * image.output[0] * image.output[1];
  Job job = {weights, epilogue, context.scratch, rows, nullptr, 0, &image};
  multiply(context, job);
}

}  // namespace npu

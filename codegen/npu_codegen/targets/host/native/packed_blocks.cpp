// Many rows of halves times `kInt8` or `kInt4`, as products of 16-bit integers. Each instruction
// then does twice the work that it does with floats.
#include "integer_weights.h"
#include "unit_table.h"

namespace npu {
namespace {

constexpr bool kIntegersPay =
#if NPU_VNNI || (NPU_FULL_X86_VECTORS && NPU_LANES == 8)
    true;
#else
    false;
#endif

// A word of either operand holds steps k and k + kWords of a block.
constexpr i64 kWords = kBlock / 2;
// An element is off by at most 2^-15 of its block's largest. If that is over 2^kSpread times the
// row's typical one, what the rounding left follows as a block of its own.
constexpr i32 kSpread = 7, kSpreadOfTwo = kSpread + 14;

constexpr i64 kMaxRows = 288, kMaxStrips = kMaxRows / kStrip, kMaxDepth = 16 << 10;
constexpr i64 kItemPanels = 64 / kPanel, kItemColumns = kItemPanels * kPanel;
constexpr i64 kBlocksInCache = (160 << 10) / (kStrip * kBlock * 2), kMaxBlocks = 1536;

// One block of each row of a strip.
struct Block {
  float words[kStrip][kWords], steps[kStrip];
  i32 weights, scales;  // their offsets in an expanded panel, and in its scales
};

struct Strip {
  const Block *first, *end;
};

struct Scratch {
  alignas(kLineBytes) i64 held;  // which block of rows is in `strips`
  Strip strips[kMaxStrips];
  i64 float_rows[kMaxRows], float_row_count;  // those that integers can't stand for
  alignas(kLineBytes) float sums[kMaxRows * kItemColumns];
  float expanded[kMaxDepth * kPanel];
  Block blocks[2 * kMaxBlocks];
};
static_assert(sizeof(Scratch) <= kScratchBytes && kMaxDepth / kBlock <= kMaxBlocks);

struct Job {
  const Weights& weights;
  Epilogue epilogue;
  char* scratch;
  const float* left;
  i64 rows, left_stride, panels, row_blocks, column_blocks;
};

// Leaves in `values` what the rounding lost.
NPU_INLINE void round_block(float* values, i32 exponent, Block& block, i64 row) {
  const float step = power_of(exponent - 14), inverse = power_of(254 - exponent + 14);
  const auto round = [&](float* at) {
    const Vec rounded = load(at) * inverse + kIntegerRounder;
    store(at, load(at) - (rounded - kIntegerRounder) * step);
    return IntVec(rounded);
  };
  NPU_UNROLL
  for (i64 k = 0; k < kWords; k += kLanes)
    store(block.words[row] + k,
          Vec((round(values + k) & 0xffff) | round(values + k + kWords) << 16));
  block.steps[row] = step;
}

// Returns the end of the blocks. A row's own don't depend on the other rows.
Block* round_strip(const Job& job, Range rows, Scratch& scratch, Block* const first) {
  const i64 count = job.weights.depth / kBlock;
  Block* end = first + count;
  i32 seconds[kMaxDepth / kBlock];  // where each block's second lies, or 0
  for (i64 i = 0, group = 0, left = job.weights.group; i < count; i++) {
    first[i].weights = i * kWords * kPanel, first[i].scales = group * kPanel, seconds[i] = 0;
    if ((left -= kBlock) == 0) left = job.weights.group, group++;
  }
  for (i64 row = 0; row < kStrip; row++) {
    const float* from = job.left + (rows.first + lesser(row, rows.count - 1)) * job.left_stride;
    const Exponents exponents(from, job.weights.depth);
    if (row >= rows.count || !exponents.allow_integers(kSpreadOfTwo)) {
      if (row < rows.count) scratch.float_rows[scratch.float_row_count++] = rows.first + row;
      for (i64 i = 0; i < count; i++) first[i].steps[row] = 0;
      continue;
    }
    for (i64 i = 0; i < count; i++, from += kBlock) {
      float values[kBlock];
      NPU_UNROLL
      for (i64 k = 0; k < kBlock; k += kLanes) store(values + k, load(from + k));
      const i32 exponent = largest_exponent(from, kBlock);
      round_block(values, exponent, first[i], row);
      if (exponent - exponents.typical <= kSpread) continue;
      if (!seconds[i]) {
        seconds[i] = end - first;
        *end++ = {{}, {}, first[i].weights, first[i].scales};
      }
      round_block(values, largest_exponent(values, kBlock), first[seconds[i]], row);
    }
  }
  return end;
}

void expand_bytes(const i8* from, i64 depth, float* to) {
  for (const i8* end = from + depth * kPanel; from < end; from += kWords * kPanel)
    for (i64 i = 0; i < kWords; i++) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++, from += kLanes, to += kLanes)
        store(to, Vec((load_bytes(from) & 0xffff) | load_bytes(from + kWords * kPanel) << 16));
    }
}

void expand_nibbles(const float* from, i64 depth, float* to) {
  for (i64 k = 0; k < depth; k += kBlock, from += 4 * kPanel, to += kWords * kPanel) {
    NPU_UNROLL
    for (int v = 0; v < 2 * kPanelVectors; v++) {
      // Without their bias, the nibbles only need their signs extended.
      const Words low = Words(load(from + v * kLanes)) ^ 0x88888888;
      const Words high = Words(load(from + v * kLanes + 2 * kPanel)) ^ 0x88888888;
      const Words halves[] = {(low & 0xffff) | high << 16, low >> 16 | (high & 0xffff0000)};
      float* own = to + v / kPanelVectors * kNibbles * kPanel + v % kPanelVectors * kLanes;
      NPU_UNROLL
      for (int i = 0; i < kNibbles; i++) {
        const Shorts pairs = Shorts(halves[nibble_shift(i) / 16]);
        store(own + i * kPanel, Vec(pairs << (12 - nibble_shift(i) % 16) >> 12));
      }
    }
  }
}

// Without VNNI, adding to zero would cost an instruction.
NPU_INLINE void add_pairs(IntVec& sum, Vec a, Vec b, bool is_first) {
#if NPU_FULL_X86_VECTORS && !NPU_VNNI
  if (is_first) {
    asm("vpmaddwd %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  table::Int16s::add(sum, a, b);
}

// Lines to fetch, one of each for every block that is multiplied.
struct Upcoming {
  const char *weights, *weights_end, *scales, *scales_end;
};

template <int kRows>
__attribute__((noinline)) void multiply_blocks(Strip strip, const float* panel, const float* scales,
                                               float* totals, Upcoming& upcoming) {
  for (int i = 0; i < kRows; i++) __builtin_memset(totals + i * kItemColumns, 0, kPanel * 4);
  for (const Block* block = strip.first; block < strip.end; block++) {
    if (upcoming.weights < upcoming.weights_end) {
      fetch_ahead(upcoming.weights), upcoming.weights += kLineBytes;
      if (upcoming.scales < upcoming.scales_end)
        fetch_ahead(upcoming.scales), upcoming.scales += kLineBytes;
    }
    const float* right = panel + block->weights;
    IntVec sums[kRows][kPanelVectors] = {};
    NPU_UNROLL
    for (int k = 0; k < kWords; k++) {
      Vec vectors[kPanelVectors];
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) vectors[j] = load(right + k * kPanel + j * kLanes);
      NPU_UNROLL
      for (int i = 0; i < kRows; i++) {
        const Vec word = broadcast(block->words[i] + k);
        NPU_UNROLL
        for (int j = 0; j < kPanelVectors; j++) add_pairs(sums[i][j], word, vectors[j], k == 0);
      }
    }
    Vec scale[kPanelVectors];
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++) scale[j] = load(scales + block->scales + j * kLanes);
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      const Vec step = broadcast(block->steps + i);
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        float* to = totals + i * kItemColumns + j * kLanes;
        store(to, load(to) + to_float(sums[i][j]) * step * scale[j]);
      }
    }
  }
}

Upcoming upcoming_of(const Weights& weights, i64 panel) {
  const Panels stored = panels_of(weights, panel, 0);
  const Groups groups(weights, panel);
  auto* scales = reinterpret_cast<const char*>(groups.scales);
  return {stored.data, stored.data + stored.stride, scales,
          scales + weights.depth / weights.group * kPanel * sizeof(float)};
}

void multiply_panel(const Job& job, Scratch& scratch, Range rows, i64 panel, float* sums) {
  const Weights& weights = job.weights;
  const char* stored = panels_of(weights, panel, 0).data;
  if (weights.format.step_bits == 8) {
    expand_bytes(reinterpret_cast<const i8*>(stored), weights.depth, scratch.expanded);
  } else {
    expand_nibbles(reinterpret_cast<const float*>(stored), weights.depth, scratch.expanded);
  }
  Upcoming upcoming = upcoming_of(weights, (panel + 1) % job.panels);
  for (i64 row = 0; row < rows.count; row += kStrip) {
    const i64 left = rows.count - row;
    auto* multiply = left > 4   ? multiply_blocks<kStrip>
                     : left > 2 ? multiply_blocks<4>
                                : multiply_blocks<2>;
    multiply(scratch.strips[row / kStrip], scratch.expanded, Groups(weights, panel).scales,
             sums + row * kItemColumns, upcoming);
  }
  if (scratch.float_row_count == 0) return;
  weights.format.expand(weights, panel, 0, weights.depth, scratch.expanded);
  for (i64 i = 0; i < scratch.float_row_count; i++) {
    const i64 row = scratch.float_rows[i];
    float* to = sums + (row - rows.first) * kItemColumns;
    for (i64 first = 0; first < weights.depth; first += kSumRun) {
      const float* left = job.left + row * job.left_stride + first;
      const Panels floats = {reinterpret_cast<char*>(scratch.expanded + first * kPanel), 0};
      const i64 depth = lesser(kSumRun, weights.depth - first);
      multiply_float_strip({left, 0, depth, 1, floats, to, 0, first > 0, floats, 0, left}, 1);
    }
  }
}

void compute_item(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  const i64 row_block = item / job.column_blocks, strips = ceil_div(job.rows, kStrip);
  const i64 first = strips * row_block / job.row_blocks * kStrip;
  const Range rows = {first,
                      lesser(job.rows, strips * (row_block + 1) / job.row_blocks * kStrip) - first};
  if (scratch.held != row_block) {
    scratch.held = row_block, scratch.float_row_count = 0;
    Block* next = scratch.blocks;
    for (i64 row = 0; row < rows.count; row += kStrip) {
      Block* end =
          round_strip(job, {first + row, lesser<i64>(kStrip, rows.count - row)}, scratch, next);
      scratch.strips[row / kStrip] = {next, end}, next = end;
    }
  }
  const i64 column = item % job.column_blocks * kItemColumns;
  const i64 columns = lesser(kItemColumns, job.weights.columns - column);
  for (i64 at = 0; at < columns; at += kPanel)
    multiply_panel(job, scratch, rows, (column + at) / kPanel, scratch.sums + at);
  job.epilogue.store(job.epilogue.closure,
                     {scratch.sums, kItemColumns, 0, rows.first, rows.count, column, columns});
}

}  // namespace

void packed_matmul_of_halves(Context& context, const float* left, i64 rows, i64 row_stride,
                             const Weights& weights, Epilogue epilogue) {
  if (!kIntegersPay || rows <= 2 || weights.zeros || weights.group % kBlock ||
      weights.depth > kMaxDepth) {
    const auto& [format, depth, columns, data, group, scales, zeros] = weights;
    const Format& own = &format == &kInt4 ? kInt4ByHalves : format;
    return packed_matmul(context, left, rows, row_stride,
                         {own, depth, columns, data, group, scales, zeros}, epilogue);
  }
  Job job = {weights, epilogue, context.scratch, left, rows, row_stride};
  job.panels = ceil_div(weights.columns, kPanel);
  job.column_blocks = ceil_div(job.panels, kItemPanels);
  const i64 strips = ceil_div(rows, kStrip), blocks = weights.depth / kBlock;
  const i64 most =
      lesser(lesser(kMaxStrips, kMaxBlocks / blocks), greater<i64>(8, kBlocksInCache / blocks));
  job.row_blocks = ceil_div(strips, most);
  // Each thread rounds the rows that it takes, and expands the columns. The longer side is shared.
  const i64 threads = context.threads;
  if (job.row_blocks > 1 || strips >= 8 * threads || job.column_blocks < 2 * threads)
    job.row_blocks = lesser(strips, round_up(job.row_blocks, lesser(threads, ceil_div(strips, 4))));
  for (i64 thread = 0; thread < threads; thread++)
    reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes)->held = -1;
  const i64 cycles = (rows + 6) * weights.columns * weights.depth / (3 * kLanes);
  parallel(context, job.row_blocks * job.column_blocks, cycles, compute_item, &job);
}

}  // namespace npu

// Part of attention.cpp: many queries, a panel of them at a time. With a query in each lane, maxima
// and sums need no shuffles, and keys and values need no transposing.
#pragma once

#include "attention_blocks.h"
#include "strips.h"

namespace npu {
namespace {
namespace panels {

// An item's queries, and its output, each have at most this many floats.
constexpr i64 kMaxQueries = 256, kItemFloats = 32 << 10;
static_assert(kPanel * kMaxDepth <= kItemFloats);

// All but the keys and values are [rows][kPanel].
struct Scratch {
  float maxima[kMaxQueries], sums[kMaxQueries], scores[(kBlockKeys + 2) * kPanel];
  float queries[kItemFloats], output[kItemFloats];
  float keys[(kBlockKeys + 1) * kMaxPitch], values[kBlockKeys * kMaxPitch];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

// A matrix times a panel. The matrix is keys, or values with their axes swapped.
struct Product {
  const float* left;
  i64 pitch, depth;
  const float* right;
  float* result;
  const float* kept;  // of the result so far, for each lane; null to overwrite it
};

template <int kRows, bool kSwapped>
__attribute__((noinline)) void multiply_strips(Product& product, i64 strips) {
  constexpr i64 kSteps = 8;
  const i64 pitch = product.pitch, step = kSwapped ? pitch : 1;
  for (; strips > 0; strips--) {
    StripReader<kRows, kSwapped> left(product.left, kSwapped ? 1 : pitch);
    const float* right = product.right;
    Vec sums[kRows][kPanelVectors] = {};
    i64 remaining = product.depth;
    for (; remaining >= kSteps; remaining -= kSteps) {
      NPU_UNROLL
      for (int k = 0; k < kSteps; k++) {
        left.add_outer_product(sums, kSwapped ? 0 : k, right + k * kPanel);
        if (kSwapped) left.move(step);
      }
      if (!kSwapped) left.move(kSteps);
      advance(right, kSteps * kPanel);
    }
    for (; remaining > 0; remaining--) {
      left.add_outer_product(sums, 0, right);
      left.move(step), advance(right, kPanel);
    }
    float* result = product.result;
    if (kSwapped && product.kept) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        const Vec kept = load(product.kept + j * kLanes);
        NPU_UNROLL
        for (int i = 0; i < kRows; i++)
          add_product(sums[i][j], kept, load(result + i * kPanel + j * kLanes));
      }
    }
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) store(result + i * kPanel + j * kLanes, sums[i][j]);
    }
    product.left += kSwapped ? kRows : kRows * pitch, product.result += kRows * kPanel;
  }
}

// Rounds the rows up to an even number. Four are the fewest that hide the latency of a
// multiply-add.
template <bool kSwapped>
void multiply(Product product, i64 rows) {
  rows += rows % 2;
  i64 strips = rows / kStrip;
  if (kStrip == 6 && strips > 0 && rows % kStrip == 2) strips--;
  rows -= strips * kStrip;
  multiply_strips<kStrip, kSwapped>(product, strips);
  multiply_strips<4, kSwapped>(product, rows / 4);
  multiply_strips<2, kSwapped>(product, rows % 4 / 2);
}

// Sets or adds to [columns][kPanel] from a panel of rows. Lanes past the last row repeat it.
template <bool kAdds>
void transpose_in(const Head& head, Range rows, Range columns, float scale, float* panel) {
  const i64 step = head.column_stride;
  const float* from = head.at(rows.first, columns.first);
  for (i64 first = 0; first < kPanel; first += kLanes) {
    float* to = panel + first;
    auto put = [&](Vec column) {
      store(to, kAdds ? load(to) + column : column * scale);
      advance(to, kPanel);
    };
    i64 offsets[kLanes], column = 0;
    NPU_UNROLL
    for (i64 lane = 0; lane < kLanes; lane++)
      offsets[lane] = lesser(first + lane, rows.count - 1) * head.row_stride;
    if (head.row_stride == 0)
      for (; column < columns.count; column++) put(splat(from[column * step]));
    for (; step == 1 && column + 4 <= columns.count; column += 4) {
      Vec four[4];
      load_columns(from + column, offsets, four);
      NPU_UNROLL
      for (int i = 0; i < 4; i++) put(four[i]);
    }
    for (; column < columns.count; column++) put(gather(from + column * step, offsets));
  }
}

void hide_later_keys(float* scores, i64 first_query, Range keys) {
  IntVec lanes;
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  for (i64 key = greater(keys.first, first_query + 1); key < end_of(keys); key++) {
    float* row = scores + (key - keys.first) * kPanel;
    NPU_UNROLL
    for (i64 j = 0; j < kPanel; j += kLanes)
      store(row + j, lanes < i32(key - first_query - j) ? splat(-kInfinity) : load(row + j));
  }
}

// Rows of memory to fetch meanwhile, a line of each. There are none if the stride is 0.
struct Ahead {
  const char* line;
  i64 stride;
};

// Turns scores into weights relative to the running maxima. `kept` is what earlier weights shrink
// by.
__attribute__((noinline)) void weigh(float* scores, i64 keys, float* maxima, float* sums,
                                     float* kept, Ahead ahead) {
  float* const end = scores + keys * kPanel;
  Vec largest[2][kPanelVectors], shifts[kPanelVectors], totals[kPanelVectors] = {};
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++) {
    largest[0][j] = largest[1][j] = load(maxima + j * kLanes);
    store(end + j * kLanes, splat(-kInfinity));
  }
  for (float* row = scores; row < end; row += 2 * kPanel) {
    NPU_UNROLL
    for (int v = 0; v < 2 * kPanelVectors; v++) {
      Vec& own = largest[v / kPanelVectors][v % kPanelVectors];
      own = larger(load(row + v * kLanes), own);
    }
  }
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++) {
    const Vec maximum = larger(largest[0][j], largest[1][j]);
    shifts[j] = shift_of(maximum);
    store(kept + j * kLanes, exp_of_nonpositive(load(maxima + j * kLanes) - shifts[j]));
    store(maxima + j * kLanes, maximum);
  }
  constexpr int kVectors = 4;
  for (float* row = scores; row < end; row += kVectors * kLanes) {
    NPU_UNROLL
    for (int i = 0; i < kVectors / kPanelVectors; i++, ahead.line += ahead.stride)
      if (ahead.stride) fetch_ahead(ahead.line);
    Vec weights[kVectors];
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++)
      weights[v] = load(row + v * kLanes) - shifts[v % kPanelVectors];
    exponentiate(weights);
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++)
      store(row + v * kLanes, weights[v]), totals[v % kPanelVectors] += weights[v];
  }
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++)
    store(sums + j * kLanes, load(sums + j * kLanes) * load(kept + j * kLanes) + totals[j]);
}

void transpose_out(const float* panel, const float* sums, const Head& output, Range rows,
                   i64 columns) {
  float factors[kPanel];
  for (i64 j = 0; j < kPanel; j += kLanes) store(factors + j, 1 / load(sums + j));
  const i64 whole = output.column_stride == 1 ? columns / kLanes * kLanes : 0;
  for (i64 row = 0; row < rows.count; row += 4)
    for (i64 column = 0; column < whole; column += kLanes) {
      Vec four[4];
      load_columns(panel + column * kPanel + row, Stride{kPanel}, four);
      NPU_UNROLL
      for (int i = 0; i < 4; i++)
        if (row + i < rows.count)
          store(output.at(rows.first + row + i, 0) + column, four[i] * factors[row + i]);
    }
  for (i64 row = 0; row < rows.count; row++)
    for (i64 column = sums[row] == 0 ? 0 : whole; column < columns; column++)
      *output.at(rows.first + row, column) =
          sums[row] == 0 ? 0 : panel[column * kPanel + row] * factors[row];
}

// Some consecutive queries of one head.
struct Item {
  const Attention& problem;
  Scratch& scratch;
  Head query, key, value, mask;
  Range queries;
  i64 output_rows;  // of a panel
  bool skips;       // hidden keys
  bool begun[kMaxQueries / kPanel];

  // `lane` is a panel's first query, counted from the item's.
  Range panel_at(i64 lane) const {
    return {queries.first + lane, lesser(kPanel, queries.count - lane)};
  }

  // The keys of a block that a causal mask leaves to a panel.
  i64 reach(i64 lane, Range block) const {
    if (!problem.causal) return block.count;
    return greater<i64>(0, lesser(block.count, end_of(panel_at(lane)) - block.first));
  }

  void find_sights(Range block, Sight* sights) const {
    i64 first = 0, end = block.count;  // of the keys that no panel skips
    for (i64 lane = 0; skips && lane < queries.count; lane += kPanel) {
      const Range own = panel_at(lane);
      const float* rows[kPanel];
      for (i64 i = 0; i < own.count; i++) rows[i] = mask.at(own.first + i, block.first);
      const i64 keys = reach(lane, block);
      const Sight sight = sights[lane / kPanel] =
          look_through(rows, scratch.maxima + lane, own.count, mask.column_stride, keys);
      if (sight.visible.count < keys)
        first = greater(first, sight.visible.first), end = lesser(end, end_of(sight.visible));
    }
    if (skips && can_skip(problem, key, value, block, {first, greater<i64>(end - first, 0)}))
      return;
    for (i64 lane = 0; lane < queries.count; lane += kPanel)
      sights[lane / kPanel] = {{0, reach(lane, block)}, {0, mask.data ? reach(lane, block) : 0}};
  }

  // Each panel fetches one line of every key, or of every value, of the next block.
  Ahead ahead_of(i64 lane, Range block) const {
    const Head& head = lane / kPanel % 2 ? value : key;
    const i64 stride = head.row_stride * head.bytes(), line = lane / kPanel / 2 * kLineBytes;
    if (end_of(block) == problem.keys || line >= problem.depth * head.bytes()) return {};
    return {reinterpret_cast<char*>(head.data) + end_of(block) * stride + line, stride};
  }

  void add_block(Range block) {
    Sight sights[kMaxQueries / kPanel];
    find_sights(block, sights);
    i64 first = block.count, end = 0;
    for (i64 lane = 0; lane < queries.count; lane += kPanel) {
      const Range visible = sights[lane / kPanel].visible;
      if (visible.count > 0)
        first = lesser(first, visible.first), end = greater(end, end_of(visible));
    }
    if (first >= end) return;
    const Range read = {block.first + first, end - first};
    const Floats keys = copy_of(key, read, {0, problem.depth}, scratch.keys);
    const Floats values = copy_of(value, read, {0, problem.value_depth}, scratch.values);
    // A strip may read one more row, and stale subnormals there would be slow.
    __builtin_memset(scratch.keys + read.count * keys.pitch, 0, keys.pitch * sizeof(float));

    for (i64 lane = 0; lane < queries.count; lane += kPanel) {
      const auto [visible, marked] = sights[lane / kPanel];
      if (visible.count <= 0) continue;
      const i64 row = visible.first - first;
      float *scores = scratch.scores, kept[kPanel];
      multiply<false>({keys.data + row * keys.pitch, keys.pitch, problem.depth,
                       scratch.queries + lane * problem.depth, scores},
                      visible.count);
      if (marked.count > 0)
        transpose_in<true>(mask, panel_at(lane), {block.first + marked.first, marked.count}, 1,
                           scores + (marked.first - visible.first) * kPanel);
      if (problem.causal)
        hide_later_keys(scores, queries.first + lane, {block.first + visible.first, visible.count});
      weigh(scores, visible.count, scratch.maxima + lane, scratch.sums + lane, kept,
            ahead_of(lane, block));
      multiply<true>({values.data + row * values.pitch, values.pitch, visible.count, scores,
                      scratch.output + lane * output_rows, begun[lane / kPanel] ? kept : nullptr},
                     problem.value_depth);
      begun[lane / kPanel] = true;
    }
  }

  void run(const Head& output, const Head& logsumexp) {
    for (i64 lane = 0; lane < queries.count; lane += kPanel) {
      transpose_in<false>(query, panel_at(lane), {0, problem.depth}, problem.scale,
                          scratch.queries + lane * problem.depth);
      for (i64 j = lane; j < lane + kPanel; j += kLanes)
        store(scratch.maxima + j, splat(-kInfinity)), store(scratch.sums + j, Vec{});
    }
    skips = mask.data && is_tame(scratch.queries, round_up(queries.count, kPanel) * problem.depth);
    const i64 keys = problem.causal ? lesser(problem.keys, end_of(queries)) : problem.keys;
    for (i64 first = 0; first < keys; first += kBlockKeys)
      add_block({first, lesser(kBlockKeys, keys - first)});
    for (i64 lane = 0; lane < queries.count; lane += kPanel)
      transpose_out(scratch.output + lane * output_rows, scratch.sums + lane, output,
                    panel_at(lane), problem.value_depth);
    for (i64 i = 0; logsumexp.data && i < queries.count; i++)
      *logsumexp.at(queries.first + i, 0) = log_of_sum(scratch.maxima[i], scratch.sums[i]);
  }
};

// How the first `queries` of every head are cut into items.
struct Plan {
  i64 queries, blocks, items;

  Plan(const Attention& problem, i64 queries, i64 threads) : queries(queries) {
    const i64 heads = problem.batch * problem.heads, count = ceil_div(queries, kPanel);
    const i64 depth = round_up(greater<i64>(greater(problem.depth, problem.value_depth), 1), 2);
    const i64 most = greater<i64>(1, lesser(kMaxQueries, kItemFloats / depth) / kPanel);
    // Several items for each thread even out their finish, but each copies the keys again.
    const i64 even = heads % threads ? lesser(queries / 64, ceil_div(8 * threads, heads)) : 1;
    blocks = lesser(count, greater(greater(ceil_div(count, most), even), ceil_div(threads, heads)));
    items = heads * blocks;
  }

  void compute(const Attention& problem, i64 item, char* scratch) const {
    // Under a causal mask the last queries take longest, so they go first.
    const i64 block = blocks - 1 - item % blocks, count = ceil_div(queries, kPanel);
    const i64 first = count * block / blocks * kPanel;
    const i64 end = lesser(queries, count * (block + 1) / blocks * kPanel);
    const i64 batch = item / blocks / problem.heads, head = item / blocks % problem.heads;
    const i64 key_head = head / (problem.heads / problem.key_heads);
    Item{problem,
         *reinterpret_cast<Scratch*>(scratch),
         {problem.query, batch, head},
         {problem.key, batch, key_head},
         {problem.value, batch, key_head},
         {problem.mask, batch, head},
         {first, end - first},
         round_up(problem.value_depth, 2)}
        .run({problem.output, batch, head}, {problem.logsumexp, batch, head});
  }
};

}  // namespace panels
}  // namespace
}  // namespace npu

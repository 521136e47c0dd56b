// Part of attention.cpp: few queries, as when a token is generated. Lanes lie along the depth. The
// heads that share keys go through them together, and threads share out a long run of keys.
#pragma once

#include "attention_blocks.h"

namespace npu {
namespace {
namespace rows {

// A row is one query of one head. Keys come in runs that stay in the L1 cache.
constexpr i64 kMaxRows = 12, kStripRows = 3, kKeys = 64;
constexpr i64 kMaxParts = 64, kMaxPartedDepth = 256;
static_assert(kKeys <= kBlockKeys);

// Attention over some of the keys. Each row of `output` is `pitch` long, and not yet divided.
struct Partial {
  alignas(kLineBytes) float maxima[kMaxRows], sums[kMaxRows];
  alignas(kLineBytes) float output[];
};

constexpr i64 partial_bytes(i64 pitch) { return sizeof(Partial) + kMaxRows * pitch * 4; }

struct Scratch {
  float scores[kMaxRows][kKeys], queries[kMaxRows * kMaxPitch], block[kKeys * kMaxPitch];
  alignas(kLineBytes) char partial[partial_bytes(kMaxDepth)];
};

// These outlive their items, so they lie at the end of the first thread's scratch.
constexpr i64 kPartsBytes = kMaxParts * partial_bytes(kMaxPartedDepth);
static_assert(sizeof(Scratch) + kPartsBytes <= kScratchBytes);

Floats readable(const Head& head, Range rows, Range columns, float* spare) {
  if (head.element == Element::f32 && head.column_stride == 1 && columns.count % kRunFloats == 0)
    return {head.at(rows.first, columns.first), head.row_stride};
  return copy_of(head, rows, columns, spare);
}

// Memory that is fetched a line at a time, while a block is multiplied.
struct Upcoming {
  const char *line, *end;

  // The next block of a head whose rows are adjacent, as those of a cache are.
  Upcoming(const Head& head, Range keys, i64 columns) {
    const i64 stride = head.row_stride * head.bytes();
    line = reinterpret_cast<const char*>(head.data) + end_of(keys) * stride;
    end = head.row_stride == columns ? line + kKeys * stride : line;
  }

  NPU_INLINE void fetch() {
    if (line < end) fetch_ahead(line), line += kLineBytes;
  }
};

template <int kRows>
void add_scores(Floats queries, Floats keys, i64 count, i64 depth, float (*scores)[kKeys],
                Upcoming upcoming) {
  for (i64 first = 0; first < count; first += 4) {
    const float* key[4];  // a short run repeats its last
    NPU_UNROLL
    for (int j = 0; j < 4; j++) key[j] = keys.data + lesser(first + j, count - 1) * keys.pitch;
    Vec sums[kRows][4] = {};
    for (i64 k = 0; k < depth; k += kLanes) {
      upcoming.fetch();
      Vec query[kRows];
      NPU_UNROLL
      for (int i = 0; i < kRows; i++) query[i] = load(queries.data + i * queries.pitch + k);
      NPU_UNROLL
      for (int j = 0; j < 4; j++) {
        const Vec part = load(key[j] + k);
        NPU_UNROLL
        for (int i = 0; i < kRows; i++) add_product(sums[i][j], query[i], part);
      }
    }
    NPU_UNROLL
    for (int i = 0; i < kRows; i++) {
      const Quad four = sum_lanes(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
      store_quad(scores[i] + first, load_quad(scores[i] + first) + four);
    }
  }
}

template <int kRows>
void add_values(const float (*weights)[kKeys], Floats values, i64 count, float* output, i64 pitch,
                Upcoming upcoming) {
  constexpr int kVectors = kRunFloats / kLanes;
  for (i64 column = 0; column < pitch; column += kRunFloats) {
    Vec sums[kRows][kVectors] = {};
    const float* value = values.data + column;
    for (i64 key = 0; key < count; key++, advance(value, values.pitch)) {
      upcoming.fetch();
      Vec weight[kRows];
      NPU_UNROLL
      for (int i = 0; i < kRows; i++) weight[i] = broadcast(weights[i] + key);
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) {
        const Vec part = load(value + j * kLanes);
        NPU_UNROLL
        for (int i = 0; i < kRows; i++) add_product(sums[i][j], weight[i], part);
      }
    }
    NPU_UNROLL
    for (int v = 0; v < kRows * kVectors; v++) {
      float* to = output + v / kVectors * pitch + column + v % kVectors * kLanes;
      store(to, load(to) + sums[v / kVectors][v % kVectors]);
    }
  }
}

// Moves a row to a maximum that is at least `candidate`, and returns the shift for new scores.
Vec raise_maximum(Partial& partial, i64 row, i64 pitch, float candidate) {
  const float old = partial.maxima[row];
  if (!(candidate > old)) return shift_of(splat(old));
  const Vec kept = exp_of_nonpositive(splat(old - candidate));
  for (float *at = partial.output + row * pitch, *end = at + pitch; at < end; at += kLanes)
    store(at, load(at) * kept);
  partial.sums[row] *= kept[0];
  return splat(partial.maxima[row] = candidate);
}

void weigh(float* scores, i64 keys, Partial& partial, i64 row, i64 pitch) {
  Vec largest = splat(-kInfinity), total = {};
  for (i64 key = 0; key < keys; key += kLanes) largest = larger(load(scores + key), largest);
  float maximum = -kInfinity;
  for (int lane = 0; lane < kLanes; lane++) maximum = greater(maximum, largest[lane]);
  const Vec shift = raise_maximum(partial, row, pitch, maximum);
  for (i64 key = 0; key < keys; key += kLanes) {
    const Vec weight = exp_of_nonpositive(load(scores + key) - shift);
    store(scores + key, weight), total += weight;
  }
  const Quad four = sum_quads(total);
  partial.sums[row] += (four[0] + four[1]) + (four[2] + four[3]);
}

// Rows that read the same keys, and the columns of the output that they produce.
struct Group {
  const Attention& problem;
  i64 batch, key_head, count;
  Range columns;
  i64 pitch, heads[kMaxRows], queries[kMaxRows];

  Head head_of(const Heads& all, i64 row) const { return {all, batch, heads[row]}; }

  Floats read_queries(Range depth, float* to) const {
    const i64 pitch = round_up(depth.count, kRunFloats);
    for (i64 row = 0; row < count; row++)
      copy_of(head_of(problem.query, row), {queries[row], 1}, depth, to + row * pitch);
    for (i64 i = 0; i < count * pitch; i += kLanes) store(to + i, load(to + i) * problem.scale);
    return {to, pitch};
  }

  // Narrows `keys` to those that need computing, and says whether the mask changes any of them.
  bool apply_mask(Range& keys, const Head& key, const Head& value, const Partial& partial) const {
    const float* masks[kMaxRows];
    for (i64 row = 0; row < count; row++)
      masks[row] = head_of(problem.mask, row).at(queries[row], keys.first);
    const auto [visible, marked] =
        look_through(masks, partial.maxima, count, problem.mask.strides[3], keys.count);
    if (!can_skip(problem, key, value, keys, visible)) return true;
    keys = {keys.first + visible.first, visible.count};
    return marked.count > 0;
  }

  // Calls `visit(first, count)` for strips of nearly equal height.
  template <class Visit>
  NPU_INLINE void for_strips(Visit visit) const {
    for (i64 row = 0, rows; row < count; row += rows)
      visit(row, rows = count - row == 4 ? 2 : lesser(kStripRows, count - row));
  }

  void attend(Range all, Scratch& scratch, Partial& partial) const {
    const Head key(problem.key, batch, key_head), value(problem.value, batch, key_head);
    for (i64 row = 0; row < count; row++) partial.maxima[row] = -kInfinity, partial.sums[row] = 0;
    __builtin_memset(partial.output, 0, count * pitch * sizeof(float));
    const bool is_deep = problem.depth > kMaxDepth;
    Floats packed = read_queries({0, lesser(kMaxDepth, problem.depth)}, scratch.queries);
    const bool skips =
        problem.mask.data && !is_deep && is_tame(scratch.queries, count * packed.pitch);
    for (i64 first = all.first; first < end_of(all); first += kKeys) {
      Range keys = {first, lesser(kKeys, end_of(all) - first)};
      const bool masked = skips ? apply_mask(keys, key, value, partial) : !!problem.mask.data;
      if (keys.count == 0) continue;
      __builtin_memset(scratch.scores, 0, count * sizeof scratch.scores[0]);
      // The scores of deeper heads are summed in parts.
      for (i64 k = 0; k < problem.depth; k += kMaxDepth) {
        const Range depth = {k, lesser(kMaxDepth, problem.depth - k)};
        if (is_deep) packed = read_queries(depth, scratch.queries);
        const Floats block = readable(key, keys, depth, scratch.block);
        for_strips([&](i64 row, i64 rows) {
          auto* add = rows == 3 ? add_scores<3> : rows == 2 ? add_scores<2> : add_scores<1>;
          add({packed.data + row * packed.pitch, packed.pitch}, block, keys.count, depth.count,
              scratch.scores + row, {key, keys, problem.depth});
        });
      }
      for (i64 row = 0; row < count; row++) {
        float* scores = scratch.scores[row];
        const Head mask = head_of(problem.mask, row);
        for (i64 i = 0; masked && i < keys.count; i++)
          scores[i] += *mask.at(queries[row], keys.first + i);
        const i64 seen = problem.causal ? queries[row] + 1 - keys.first : keys.count;
        for (i64 i = lesser(greater<i64>(seen, 0), keys.count); i < round_up(keys.count, kLanes);)
          scores[i++] = -kInfinity;
        weigh(scores, keys.count, partial, row, pitch);
      }
      const Floats block = readable(value, keys, columns, scratch.block);
      for_strips([&](i64 row, i64 rows) {
        auto* add = rows == 3 ? add_values<3> : rows == 2 ? add_values<2> : add_values<1>;
        add(scratch.scores + row, block, keys.count, partial.output + row * pitch, pitch,
            {value, keys, problem.value_depth});
      });
    }
  }

  void merge(const Partial& from, Partial& to) const {
    for (i64 row = 0; row < count; row++) {
      const Vec shift = raise_maximum(to, row, pitch, from.maxima[row]);
      const Vec weight = exp_of_nonpositive(from.maxima[row] - shift);
      for (i64 at = row * pitch; at < (row + 1) * pitch; at += kLanes)
        store(to.output + at, load(to.output + at) + load(from.output + at) * weight);
      to.sums[row] += from.sums[row] * weight[0];
    }
  }

  void write(const Partial& partial) const {
    for (i64 row = 0; row < count; row++) {
      const Head output = head_of(problem.output, row), logsumexp = head_of(problem.logsumexp, row);
      const float sum = partial.sums[row], factor = 1 / sum, *from = partial.output + row * pitch;
      float* to = output.at(queries[row], columns.first);
      i64 i = 0;
      for (; sum != 0 && output.column_stride == 1 && i + kLanes <= columns.count; i += kLanes)
        store(to + i, load(from + i) * factor);
      for (; i < columns.count; i++) to[i * output.column_stride] = sum == 0 ? 0 : from[i] * factor;
      if (logsumexp.data && columns.first == 0)
        *logsumexp.at(queries[row], 0) = log_of_sum(partial.maxima[row], sum);
    }
  }
};

// How every head's queries from `first` on are cut into items. The number of threads has no say,
// since parts change the rounding.
struct Plan {
  i64 first, rows, row_blocks, column_blocks, groups, parts, items;
  char* partials;

  Plan(const Attention& problem, i64 first, char* scratch) : first(first) {
    rows = (problem.queries - first) * (problem.heads / problem.key_heads);
    row_blocks = ceil_div(rows, kMaxRows);
    column_blocks = greater<i64>(1, ceil_div(problem.value_depth, kMaxDepth));
    groups = problem.batch * problem.key_heads * row_blocks * column_blocks;
    const bool parted = first == 0 && problem.value_depth <= kMaxPartedDepth;
    parts = parted ? greater<i64>(1, lesser(ceil_div(problem.keys, kKeys), kMaxParts / groups)) : 1;
    items = groups * parts;
    partials = scratch + kScratchBytes - kPartsBytes;
  }

  Group group_at(const Attention& problem, i64 index) const {
    const i64 block = index % row_blocks, column = index / row_blocks % column_blocks * kMaxDepth;
    const i64 head = index / row_blocks / column_blocks, start = rows * block / row_blocks;
    const i64 columns = lesser(kMaxDepth, problem.value_depth - column);
    Group group = {problem,
                   head / problem.key_heads,
                   head % problem.key_heads,
                   rows * (block + 1) / row_blocks - start,
                   {column, columns},
                   round_up(columns, kRunFloats)};
    const i64 sharing = problem.heads / problem.key_heads;
    for (i64 row = 0; row < group.count; row++) {
      group.heads[row] = group.key_head * sharing + (start + row) % sharing;
      group.queries[row] = first + (start + row) / sharing;
    }
    return group;
  }

  Partial& partial_of(const Group& group, i64 item) const {
    return *reinterpret_cast<Partial*>(partials + item * partial_bytes(group.pitch));
  }

  void compute(const Attention& problem, i64 item, char* memory) const {
    Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
    const Group group = group_at(problem, item / parts);
    const i64 keys =
        problem.causal ? lesser(problem.keys, group.queries[group.count - 1] + 1) : problem.keys;
    const i64 runs = ceil_div(keys, kKeys), start = runs * (item % parts) / parts * kKeys;
    const i64 end = lesser(keys, runs * (item % parts + 1) / parts * kKeys);
    Partial& partial =
        parts > 1 ? partial_of(group, item) : *reinterpret_cast<Partial*>(scratch.partial);
    group.attend({start, end - start}, scratch, partial);
    if (parts == 1) group.write(partial);
  }

  void finish(const Attention& problem) const {
    for (i64 index = 0; parts > 1 && index < groups; index++) {
      const Group group = group_at(problem, index);
      Partial& whole = partial_of(group, index * parts);
      for (i64 part = 1; part < parts; part++)
        group.merge(partial_of(group, index * parts + part), whole);
      group.write(whole);
    }
  }
};

}  // namespace rows
}  // namespace
}  // namespace npu

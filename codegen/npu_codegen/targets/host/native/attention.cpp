// Attention with a running softmax, so that only one block of scores exists at a time. Scores are
// kept as [keys][queries]: with a query in each lane, maxima and sums need no shuffles.
#include "gemm.h"
#include "vector_math.h"

namespace npu {
namespace {

constexpr i64 kQueryPanels = 96 / kPanel;
// A block of queries may also take the few that are left over at the end.
constexpr i64 kMaxQueries = (kQueryPanels + 1) * kPanel;
constexpr i64 kBlockKeys = 96;
// Deeper heads are cut up: the scores are summed in parts, and recomputed for each part of a value.
constexpr i64 kMaxDepth = 1024;
constexpr float kInfinity = __builtin_inff();

struct Scratch {
  float maxima[kMaxQueries], sums[kMaxQueries], rescale[kMaxQueries];
  float scores[kBlockKeys * kMaxQueries];
  float queries[(kMaxQueries + kPanel) * kMaxDepth];
  float values[kBlockKeys * kMaxDepth];
  float output[kMaxQueries * kMaxDepth];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Attention& problem;
  char* scratch;
  i64 query_panels, query_blocks, value_blocks;
};

// One head of one sequence.
struct Head {
  float* data;
  i64 row_stride, column_stride;

  Head(const Heads& heads, i64 batch, i64 head)
      : data(heads.data ? heads.data + batch * heads.strides[0] + head * heads.strides[1]
                        : nullptr),
        row_stride(heads.strides[2]),
        column_stride(heads.strides[3]) {}

  float* at(i64 row, i64 column) const { return data + row * row_stride + column * column_stride; }
  Matrix matrix() const { return {data, Element::f32, 0, row_stride, column_stride}; }
  Matrix flipped() const { return {data, Element::f32, 0, column_stride, row_stride}; }

  Upcoming region(Range rows, i64 columns) const {
    if (column_stride != 1) return {};
    return {at(rows.first, 0), rows.count, columns * 4, row_stride * 4};
  }
};

// A block of queries, and the columns of the output that it produces.
struct Item {
  const Attention& problem;
  Scratch& scratch;
  Head query, key, value, mask;
  Range queries, columns;
  i64 score_stride, output_stride;
};

// Gives `b` if either is NaN.
NPU_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// exp(x) for x <= 0. At the lower bound the power of two has no bits set, and the result is zero.
NPU_INLINE Vec exp_of_nonpositive(Vec x) {
  Vec lowest = splat(-88.0f);
#if NPU_FULL_X86_VECTORS
  asm("" : "+v"(lowest));  // GCC would compare with a constant and blend, in two instructions
#endif
  Vec exponent = larger(lowest, x) * 1.44269504f, rounded = exponent + math::kRounder;
  Vec r = exponent - (rounded - math::kRounder), power = splat(math::kExp2[5]);
  NPU_UNROLL
  for (int i = 4; i >= 0; i--) power = power * r + math::kExp2[i];
  return power * Vec(IntVec(rounded) << 23);
}

// Goes on to the end of a panel.
NPU_INLINE void scale_row(float* row, i64 count, float factor) {
  for (float* end = row + count; row < end; row += kPanel) {
    NPU_UNROLL
    for (i64 i = 0; i < kPanel; i += kLanes) store(row + i, load(row + i) * factor);
  }
}

void pack_queries(const Item& item, Range depth) {
  float* packed = item.scratch.queries;
  pack_panels(item.query.flipped(), 0, depth, item.queries, packed);
  float* end = packed + item.score_stride * depth.count;
  scale_row(packed, end - packed, item.problem.scale);
  if (i64 dots = dot_columns(item.queries.count, depth.count))
    transpose(end - kPanel * depth.count, kPanel, depth.count, dots, end, depth.count);
}

void compute_scores(const Item& item, Range keys) {
  i64 full_depth = item.problem.depth;
  for (i64 first = 0; first == 0 || first < full_depth; first += kMaxDepth) {
    i64 depth = lesser(kMaxDepth, full_depth - first);
    if (keys.first == 0 || full_depth > kMaxDepth) pack_queries(item, {first, depth});
    const float* packed = item.scratch.queries;
    const float* dots = item.key.column_stride == 1 ? packed + item.score_stride * depth : nullptr;
    multiply({keys.count, item.queries.count, depth, item.key.at(keys.first, first),
              item.key.row_stride, item.key.column_stride, packed, depth * kPanel, kPanel, dots,
              item.scratch.scores, item.score_stride, first > 0,
              item.value.region(keys, item.columns.count)});
  }
}

void add_mask(const Item& item, Range keys) {
  const i64 stride = item.score_stride, step = item.mask.column_stride;
  for (i64 query = 0; query < item.queries.count; query += kLanes) {
    const float* mask = item.mask.at(item.queries.first + query, keys.first);
    float* scores = item.scratch.scores + query;
    auto add = [&](Vec values) {
      store(scores, load(scores) + values);
      advance(scores, stride);
    };
    i64 rows[kLanes], key = 0;  // lanes past the last query repeat it
    NPU_UNROLL
    for (i64 lane = 0; lane < kLanes; lane++)
      rows[lane] = lesser(lane, item.queries.count - 1 - query) * item.mask.row_stride;
    if (rows[kLanes - 1] == 0)
      for (; key < keys.count; key++) add(splat(mask[key * step]));
    for (; step == 1 && key + 4 <= keys.count; key += 4) {
      Vec columns[4];
      load_columns(mask + key, rows, columns);
      NPU_UNROLL
      for (int i = 0; i < 4; i++) add(columns[i]);
    }
    for (; key < keys.count; key++) add(gather(mask + key * step, rows));
  }
}

void hide_later_keys(const Item& item, Range keys) {
  float* scores = item.scratch.scores;
  const i64 stride = item.score_stride;
  for (i64 key = 0; key < keys.count; key++) {
    i64 earlier = lesser(keys.first + key - item.queries.first, item.queries.count), query = 0;
    for (; query + kLanes <= earlier; query += kLanes)
      store(scores + key * stride + query, splat(-kInfinity));
    for (; query < earlier; query++) scores[key * stride + query] = -kInfinity;
  }
}

// Turns scores into weights relative to the running maximum. The maximum skips NaN, which reaches
// the result through its own weight.
template <int kVectors>
void update_lanes(Scratch& scratch, i64 lane, i64 keys, i64 stride) {
  float *first = scratch.scores + lane, *end = first + keys * stride;
  Vec maxima[kVectors], shifts[kVectors], sums[kVectors] = {};
  NPU_UNROLL
  for (int i = 0; i < kVectors; i++) maxima[i] = load(scratch.maxima + lane + i * kLanes);
  for (float* row = first; row < end; row += stride) {
    NPU_UNROLL
    for (int i = 0; i < kVectors; i++) maxima[i] = larger(load(row + i * kLanes), maxima[i]);
  }
  NPU_UNROLL
  for (int i = 0; i < kVectors; i++) shifts[i] = maxima[i] == -kInfinity ? Vec{} : maxima[i];
  for (float* row = first; row < end; row += stride) {
    NPU_UNROLL
    for (int i = 0; i < kVectors; i++) {
      Vec weight = exp_of_nonpositive(load(row + i * kLanes) - shifts[i]);
      store(row + i * kLanes, weight);
      sums[i] += weight;
    }
  }
  NPU_UNROLL
  for (int i = 0; i < kVectors; i++, lane += kLanes) {
    Vec rescale = exp_of_nonpositive(load(scratch.maxima + lane) - shifts[i]);
    store(scratch.maxima + lane, maxima[i]);
    store(scratch.rescale + lane, rescale);
    store(scratch.sums + lane, load(scratch.sums + lane) * rescale + sums[i]);
  }
}

void update_softmax(const Item& item, i64 keys) {
  for (i64 lane = 0; lane < item.queries.count; lane += 2 * kLanes) {
    auto* update = lane + kLanes < item.queries.count ? update_lanes<2> : update_lanes<1>;
    update(item.scratch, lane, keys, item.score_stride);
  }
}

void add_values(const Item& item, Range keys, Range next_keys) {
  Scratch& scratch = item.scratch;
  if (keys.first > 0)
    for (i64 query = 0; query < item.queries.count; query++)
      scale_row(scratch.output + query * item.output_stride, item.columns.count,
                scratch.rescale[query]);
  Block block = {item.queries.count,
                 item.columns.count,
                 keys.count,
                 scratch.scores,
                 1,
                 item.score_stride,
                 scratch.values,
                 keys.count * kPanel,
                 kPanel,
                 nullptr,
                 scratch.output,
                 item.output_stride,
                 keys.first > 0,
                 item.key.region(next_keys, item.problem.depth)};
  bool whole_panels = item.value.column_stride == 1 && item.columns.count % kPanel == 0;
  if (whole_panels && item.queries.count <= 3 * kStrip) {
    block.panels = item.value.at(keys.first, item.columns.first);
    block.panel_stride = kPanel;
    block.panel_depth_stride = item.value.row_stride;
  } else {
    pack_panels(item.value.matrix(), 0, keys, item.columns, scratch.values);
  }
  multiply(block);
}

void write_results(const Item& item, const Head& output, const Head& logsumexp) {
  Scratch& scratch = item.scratch;
  for (i64 query = 0; query < item.queries.count; query++) {
    float sum = scratch.sums[query], *row = scratch.output + query * item.output_stride;
    float* to = output.at(item.queries.first + query, item.columns.first);
    bool masked = sum == 0;
    if (masked) {
      __builtin_memset(row, 0, item.columns.count * sizeof(float));
    } else {
      scale_row(row, item.columns.count, 1 / sum);
    }
    if (output.column_stride == 1) {
      copy_floats(row, item.columns.count, to);
    } else {
      for (i64 i = 0; i < item.columns.count; i++) to[i * output.column_stride] = row[i];
    }
    if (logsumexp.data && item.columns.first == 0)
      *logsumexp.at(item.queries.first + query, 0) =
          masked ? 0 : scratch.maxima[query] + log_f32(sum);
  }
}

void compute_item(const void* closure, i64 index, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  const Attention& problem = job.problem;
  i64 block = index % job.query_blocks,
      column = index / job.query_blocks % job.value_blocks * kMaxDepth;
  index /= job.query_blocks * job.value_blocks;
  i64 batch = index / problem.heads, head = index % problem.heads;
  i64 key_head = head / (problem.heads / problem.key_heads);
  Range queries = share_of_columns(problem.queries, job.query_panels, block, job.query_blocks);
  i64 columns = lesser(kMaxDepth, problem.value_depth - column);
  Item item = {problem,
               *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes),
               {problem.query, batch, head},
               {problem.key, batch, key_head},
               {problem.value, batch, key_head},
               {problem.mask, batch, head},
               queries,
               {column, columns},
               round_up(queries.count, kPanel),
               round_up(columns, kPanel)};
  for (i64 lane = 0; lane < item.score_stride; lane += kLanes) {
    store(item.scratch.maxima + lane, splat(-kInfinity));
    store(item.scratch.sums + lane, Vec{});
  }
  i64 visible = problem.causal ? lesser(problem.keys, queries.first + queries.count) : problem.keys;
  // Dot products leave the unused lanes of their vector alone, and stale subnormals there are slow.
  if (item.queries.count % kLanes)
    for (i64 key = 0; key < lesser(visible, kBlockKeys); key++)
      store(item.scratch.scores + key * item.score_stride + item.queries.count / kLanes * kLanes,
            Vec{});
  for (Range keys = {0, lesser(kBlockKeys, visible)}; keys.count > 0;) {
    i64 done = keys.first + keys.count;
    Range next_keys = {done, lesser(kBlockKeys, visible - done)};
    compute_scores(item, keys);
    if (item.mask.data) add_mask(item, keys);
    if (problem.causal) hide_later_keys(item, keys);
    update_softmax(item, keys.count);
    add_values(item, keys, next_keys);
    keys = next_keys;
  }
  write_results(item, {problem.output, batch, head}, {problem.logsumexp, batch, head});
}

}  // namespace

void attention(Context& context, const Attention& problem) {
  i64 heads = problem.batch * problem.heads;
  if (heads == 0 || problem.queries == 0) return;
  Job job = {problem, context.scratch};
  job.query_panels = greater<i64>(1, problem.queries / kPanel);
  // Smaller blocks skip more of a causal mask, and give every thread something to do.
  i64 block_panels = problem.causal && problem.queries <= 512 ? ceil_div(32, kPanel) : kQueryPanels;
  job.query_blocks = greater(ceil_div(job.query_panels, block_panels),
                             lesser(job.query_panels, ceil_div(context.threads, heads)));
  job.value_blocks = greater<i64>(1, ceil_div(problem.value_depth, kMaxDepth));
  i64 work = (problem.queries + 12) * problem.keys * (problem.depth + problem.value_depth + 16);
  parallel(context, heads * job.query_blocks * job.value_blocks, heads * work / (2 * kLanes),
           compute_item, &job);
}

}  // namespace npu

// Weights of fewer than 32 bits, which stay that small in memory and are widened as they are used.
#include "panels.h"

namespace npu {
namespace {

template <class Half>
void expand_halves(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  auto* from = reinterpret_cast<const Half*>(panels_of(weights, panel, first).data);
  for (i64 i = 0; i < depth * kPanel; i += kLanes) store(to + i, load_widened(from + i));
}

// The scales and zeros of the panels from one on, by their vectors.
struct Groups {
  const float *scales, *zeros;
  i64 stride;

  Groups(const Weights& weights, i64 panel, i64 step = 1) {
    stride = panel_bytes(ceil_div(weights.depth, weights.group), 32) / sizeof(float);
    scales = weights.scales + panel * stride;
    zeros = weights.zeros ? weights.zeros + panel * stride : nullptr;
    stride *= step;
  }

  NPU_INLINE i64 offset(i64 group, int vector) const {
    return vector / kPanelVectors * stride + group * kPanel + vector % kPanelVectors * kLanes;
  }
  NPU_INLINE Vec scale(i64 group, int vector) const { return load(scales + offset(group, vector)); }
  NPU_INLINE Vec zero(i64 group, int vector) const {
    return zeros ? load(zeros + offset(group, vector)) : Vec{};
  }
};

// `stored(k, vector)` gives the integers at depth k, as floats.
template <class Stored>
NPU_INLINE void expand_groups(const Weights& weights, i64 panel, i64 first, i64 depth, float* to,
                              Stored stored) {
  const Groups groups(weights, panel);
  for (i64 k = first, group = first / weights.group; k < first + depth; group++) {
    Vec scales[kPanelVectors], zeros[kPanelVectors];
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++)
      scales[j] = groups.scale(group, j), zeros[j] = groups.zero(group, j);
    for (i64 end = lesser(first + depth, (group + 1) * weights.group); k < end; k++, to += kPanel) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++)
        store(to + j * kLanes, (stored(k, j) - zeros[j]) * scales[j]);
    }
  }
}

NPU_INLINE Vec to_floats(IntVec integers) { return __builtin_convertvector(integers, Vec); }

NPU_INLINE Vec load_bytes(const i8* from) {
  typedef i8 Bytes __attribute__((vector_size(NPU_LANES), aligned(1)));
  const Bytes& bytes = *reinterpret_cast<const Bytes*>(from);
#if NPU_FULL_X86_VECTORS
  IntVec widened;  // GCC would widen in several steps
  asm("vpmovsxbd %1, %0" : "=v"(widened) : "m"(bytes));
  return to_floats(widened);
#else
  return to_floats(__builtin_convertvector(bytes, IntVec));
#endif
}

void expand_bytes(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  auto* from = reinterpret_cast<const i8*>(panels_of(weights, panel, 0).data);
  expand_groups(weights, panel, first, depth, to,
                [&](i64 k, int j) { return load_bytes(from + k * kPanel + j * kLanes); });
}

struct ByteRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    const Panels panels = panels_of(weights, spread);
    const Groups groups(weights, spread.first, spread.step);
    for (i64 first = 0, group = 0; first < weights.depth; first += weights.group, group++) {
      const i64 end = lesser(weights.depth, first + weights.group);
      Vec sums[kCount * kPanelVectors] = {};
      auto plain = [](const i8* at, int) { return load_bytes(at); };
      auto centred = [&](const i8* at, int v) { return load_bytes(at) - groups.zero(group, v); };
      if (groups.zeros) {
        add_row_product<i8>(panels, row, first, end, centred, sums);
      } else {
        add_row_product<i8>(panels, row, first, end, plain, sums);
      }
      NPU_UNROLL
      for (int v = 0; v < kCount * kPanelVectors; v++)
        store(to + v * kLanes,
              (group ? load(to + v * kLanes) : Vec{}) + sums[v] * groups.scale(group, v));
    }
  }
};

// A word holds eight steps of depth of one column, lowest first, each with 8 added. Groups and the
// depth are multiples of eight.
constexpr int kNibbles = 8, kNibbleBias = 8;
typedef u32 Words __attribute__((vector_size(4 * NPU_LANES)));

void pack_nibbles(const Unpacked& from, i64 matrix, i64 panel, char* to) {
  const i8* source = static_cast<const i8*>(from.data) + matrix * from.strides[0];
  u32* target = reinterpret_cast<u32*>(to);
  for (i64 k = 0; k < from.sizes[1]; k += kNibbles)
    for (i64 column = panel * kPanel; column < (panel + 1) * kPanel; column++) {
      u32 word = 0;
      for (int i = 0; i < kNibbles && column < from.sizes[2]; i++)
        word |= u32(source[(k + i) * from.strides[1] + column * from.strides[2]] + kNibbleBias)
                << 4 * i;
      *target++ = word;
    }
}

void expand_nibbles(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  auto* from = reinterpret_cast<const float*>(panels_of(weights, panel, 0).data);
  expand_groups(weights, panel, first, depth, to, [&](u64 k, int j) {
    Words words = Words(load(from + k / kNibbles * kPanel + j * kLanes));
    return to_floats(IntVec(words >> int(k % kNibbles * 4) & 15) - kNibbleBias);
  });
}

// Masking a nibble leaves it multiplied by a power of 16, which the row makes up for. It is scaled
// up by kRowScale, so that nothing underflows. After it come the sums of its groups, for the zeros.
constexpr float kRowScale = 0x1p12f;

// An infinity would meet both a nibble and the zero, and lose its sign. So a row that has one, or
// that is near enough to overflow, has to go the usual way.
bool prepare_nibble_row(const Weights& weights, const float* row, float* to) {
  const Quad factors = {0x1p12f, 0x1p8f, 0x1p4f, 1};
  float* sums = to + weights.depth;
  Quad check = {};
  for (i64 k = 0; k < weights.depth;) {
    Quad sum = {};
    for (i64 end = lesser(k + weights.group, weights.depth); k < end; k += kNibbles) {
      const Quad first = load_quad(row + k), second = load_quad(row + k + 4);
      sum += first + second;
      check += first * first + second * second;
      store_quad(to + k, first * factors), store_quad(to + k + 4, second * factors);
    }
    *sums++ = (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
  return ((check[0] + check[1]) + (check[2] + check[3])) * 0 == 0;
}

NPU_INLINE void fetch_step(const float* step) {
  NPU_UNROLL
  for (i64 i = 0; i < kPanel; i += kLineFloats) __builtin_prefetch(step + i);
}

// A panel at a time: this is bound by its instructions, and not by memory.
void multiply_nibble_row(const Weights& weights, Spread panels, const float* row, float* to) {
  constexpr i64 kAhead = 32 * kPanel;
  const i64 depth = weights.depth, group_depth = weights.group;
  for (; panels.count > 0; panels.count--, panels.first += panels.step, to += kPanel) {
    auto* from = reinterpret_cast<const float*>(panels_of(weights, panels).data);
    const Groups groups(weights, panels.first);
    Vec totals[kPanelVectors] = {};
    for (i64 k = 0, group = 0; k < depth; group++) {
      Vec parts[2][kPanelVectors] = {};
      fetch_step(groups.scales + group * kPanel + kAhead);
      for (i64 end = lesser(k + group_depth, depth); k < end; k += kNibbles, from += kPanel) {
        fetch_step(from + kAhead);
        NPU_UNROLL
        for (int i = 0; i < kNibbles; i++) {
          const int half = i % 2, place = i / 2;
          const Vec element = splat(row[k + 4 * half + place]);
          NPU_UNROLL
          for (int j = 0; j < kPanelVectors; j++) {
            const Words words = Words(load(from + j * kLanes)) >> 16 * half;
            parts[half][j] += element * to_floats(IntVec(words & 15u << 4 * place));
          }
        }
      }
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        const Vec offset = (groups.zero(group, j) + float(kNibbleBias)) * row[depth + group];
        totals[j] +=
            ((parts[0][j] + parts[1][j]) * (1 / kRowScale) - offset) * groups.scale(group, j);
      }
    }
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++) store(to + j * kLanes, totals[j]);
  }
}

}  // namespace

const Format kFloat16 = {
    16, 1, pack_elements<f16>, kFloatUnits, expand_halves<f16>, multiply_row<FloatRow<f16>>};
const Format kBfloat16 = {
    16, 1, pack_elements<bf16>, kFloatUnits, expand_halves<bf16>, multiply_row<FloatRow<bf16>>};
const Format kInt8 = {8, 1, pack_elements<i8>, kFloatUnits, expand_bytes, multiply_row<ByteRow>};
const Format kInt4 = {
    4, 1, pack_nibbles, kFloatUnits, expand_nibbles, multiply_nibble_row, prepare_nibble_row};

}  // namespace npu

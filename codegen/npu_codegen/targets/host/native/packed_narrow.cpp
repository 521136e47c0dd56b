// Weights of fewer than 32 bits, which stay that small in memory and are widened as they are used.
#include "integer_weights.h"
#include "unit_table.h"

namespace npu {
namespace {

template <class Half>
void expand_halves(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  auto* from = reinterpret_cast<const Half*>(panels_of(weights, panel, first).data);
  for (i64 i = 0; i < depth * kPanel; i += kLanes) store(to + i, load_widened(from + i));
}

template <bool kPacked>
void expand_integers(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  const char* from = panels_of(weights, panel, 0).data;
  const Groups groups(weights, panel);
  for (i64 k = first, group = first / weights.group; k < first + depth; group++) {
    Vec scales[kPanelVectors], zeros[kPanelVectors];
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++)
      scales[j] = groups.scale(group, j), zeros[j] = groups.zero(group, j);
    for (i64 end = lesser(first + depth, (group + 1) * weights.group); k < end; k++, to += kPanel) {
      const int step = u64(k) % kNibbles;
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++)
        store(to + j * kLanes, (stored<kPacked>(from, k - step, step, j) - zeros[j]) * scales[j]);
    }
  }
}

struct ByteRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    const Panels panels = panels_of(weights, spread);
    const Groups groups(weights, spread.first, spread.step);
    for (i64 first = 0, group = 0; first < weights.depth; first += weights.group, group++) {
      const i64 end = lesser(weights.depth, first + weights.group);
      Vec sums[kCount * kPanelVectors] = {};
      auto plain = [](const i8* at, int) { return to_float(load_bytes(at)); };
      auto centred = [&](const i8* at, int v) { return plain(at, v) - groups.zero(group, v); };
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

void pack_nibbles(const Unpacked& from, i64 matrix, i64 panel, char* to) {
  const i8* source = static_cast<const i8*>(from.data) + matrix * from.strides[0];
  u32* target = reinterpret_cast<u32*>(to);
  for (i64 k = 0; k < from.sizes[1]; k += kNibbles)
    for (i64 column = panel * kPanel; column < (panel + 1) * kPanel; column++) {
      u32 word = 0;
      for (int i = 0; i < kNibbles && column < from.sizes[2]; i++)
        word |= u32(source[(k + i) * from.strides[1] + column * from.strides[2]] + kNibbleBias)
                << nibble_shift(i);
      *target++ = word;
    }
}

// A single row is multiplied as integers of 23 bits, which is about as exact as a sum of floats.
// Each has three signed bytes as its digits, and a word holds one digit of four elements. Halves
// need no lowest digit, except in a block that has an outlier.
constexpr int kDigits = 3;
constexpr i32 kRowSpread = 12, kSpreadOfTwoDigits = 6;

struct Digits {
  float words[kDigits];
  union {
    struct {
      bf16 step;
      bool has_lowest;
    };  // in a block's first
    i32 sum;  // in its second: of its integers
  };
};

// Calls `visit(group, first, count)` for each block.
template <class Visit>
NPU_INLINE void for_each_block(const Weights& weights, Visit visit) {
  const i64 depth = weights.depth, size = weights.group;
  for (i64 k = 0, group = 0; k < depth; group++)
    for (const i64 end = lesser(k + size, depth); k < end; k = lesser(k + kBlock, end))
      visit(group, k, lesser(kBlock, end - k));
}

template <bool kHalves>
bool prepare_nibble_row(const Weights& weights, const float* row, float* to) {
  const Exponents exponents(row, weights.depth);
  if (!exponents.allow_integers(kRowSpread)) return false;
  for_each_block(weights, [&](i64, i64 first, i64 count) {
    const i32 exponent = largest_exponent(row + first, count);
    const bool has_lowest =
        !kHalves || count < kBlock || exponent - exponents.typical > kSpreadOfTwoDigits;
    const i32 dropped = has_lowest ? 0 : 8;
    const float inverse = power_of(254 - exponent + 21 - dropped);
    IntQuad sum = {};
    for (i64 k = first; k < first + count; k += 4) {
      const IntQuad rounded = IntQuad(load_quad(row + k) * inverse + kIntegerRounder);
      const IntQuad integers = (rounded - bit_cast<i32>(kIntegerRounder)) << dropped;
      typedef i8 Bytes __attribute__((vector_size(16)));
      const Bytes b = Bytes((integers + 0x8080) ^ 0x8080);
      store_quad(to + k, Quad(Bytes{b[0], b[4], b[8], b[12], b[1], b[5], b[9], b[13], b[2], b[6],
                                    b[10], b[14], b[3], b[7], b[11], b[15]}));
      sum += integers;
    }
    Digits* digits = reinterpret_cast<Digits*>(to + first);
    digits[0].step = to_bf16(power_of(exponent - 21)), digits[0].has_lowest = has_lowest;
    digits[1].sum = sum[0] + sum[1] + sum[2] + sum[3];
  });
  return true;
}

// Sums of four nibbles times four signed bytes, in each word. `times` gives them as words.
#if NPU_VNNI || NPU_ARM_DOT
struct NibbleSums {
  IntVec sums;

  NPU_INLINE void add(Words nibbles, Vec digits) {
#if NPU_VNNI
    x86::dpbusd(sums, Vec(nibbles), digits);
#else
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(nibbles), "w"(digits));
#endif
  }
  NPU_INLINE IntVec times(i16 factor) const { return sums * i32(factor); }
};
#else
// A block's sums of two fit in 16 bits, so they are widened only once.
struct NibbleSums {
  Shorts sums;

  NPU_INLINE void add(Words nibbles, Vec digits) {
#if NPU_FULL_X86_VECTORS
    Shorts pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(pairs)
        : "v"(nibbles), "v"(digits));
#else
    const Shorts x = Shorts(nibbles), y = Shorts(digits);
    sums += (x & 15) * (y << 8 >> 8) + (x >> 8) * (y >> 8);
#endif
  }
  NPU_INLINE IntVec times(i16 factor) const {
    IntVec words = {};
    PlainShorts::add(words, Vec(sums), Vec(Shorts{} + factor));
    return words;
  }
};
#endif

// A block of a row times one of a panel, less the nibbles' bias.
template <int kLowest>
NPU_INLINE void multiply_nibbles(const float* from, const Digits* digits, i64 count,
                                 IntVec (&products)[kPanelVectors]) {
  NibbleSums sums[kDigits][kPanelVectors] = {};
  const i32 bias = kNibbleBias * digits[1].sum;
  NPU_UNROLL
  for (i64 k = 0; k < kBlock; k += kNibbles, from += kPanel) {
    if (k >= count) break;
    NPU_UNROLL
    for (int half = 0; half < 2; half++, digits++) {
      Words nibbles[kPanelVectors];
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++)
        nibbles[j] = Words(load(from + j * kLanes)) >> 4 * half & 0x0f0f0f0f;
      NPU_UNROLL
      for (int d = kLowest; d < kDigits; d++) {
        const Vec word = broadcast(digits->words + d);
        NPU_UNROLL
        for (int j = 0; j < kPanelVectors; j++) sums[d][j].add(nibbles[j], word);
      }
    }
  }
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++) {
    products[j] = sums[1][j].times(256) + (sums[2][j].times(256) << 8) - bias;
    if (kLowest == 0) products[j] += sums[0][j].times(1);
  }
}

void multiply_nibble_panel(const Weights& weights, i64 panel, const float* row, float* to) {
  constexpr i64 kAhead = 8, kBlockFloats = kBlock / kNibbles * kPanel;
  auto* const stored = reinterpret_cast<const float*>(panels_of(weights, panel, 0).data);
  const Groups groups(weights, panel);
  Vec totals[kPanelVectors] = {};
  for_each_block(weights, [&](i64 group, i64 first, i64 count) {
    const Digits* digits = reinterpret_cast<const Digits*>(row + first);
    const float* from = stored + u64(first) / kNibbles * kPanel;
    NPU_UNROLL
    for (i64 i = 0; i < kBlockFloats; i += kLineFloats)
      __builtin_prefetch(from + kAhead * kBlockFloats + i);
    NPU_UNROLL
    for (i64 i = 0; i < kPanel; i += kLineFloats)
      __builtin_prefetch(groups.scales + (group + kAhead) * kPanel + i);
    IntVec products[kPanelVectors];
    if (digits->has_lowest) {
      multiply_nibbles<0>(from, digits, count, products);
    } else {
      multiply_nibbles<1>(from, digits, kBlock, products);
    }
    NPU_UNROLL
    for (int j = 0; j < kPanelVectors; j++) {
      Vec sum = to_float(products[j]);
      if (groups.zeros) sum -= groups.zero(group, j) * float(digits[1].sum);
      totals[j] += sum * widen(digits->step) * groups.scale(group, j);
    }
  });
  NPU_UNROLL
  for (int j = 0; j < kPanelVectors; j++) store(to + j * kLanes, totals[j]);
}

void multiply_nibble_row(const Weights& weights, Spread panels, const float* row, float* to) {
  for (i64 i = 0; i < panels.count; i++)
    multiply_nibble_panel(weights, panels.first + i * panels.step, row, to + i * kPanel);
}

}  // namespace

const Format kFloat16 = {
    16, 1, pack_elements<f16>, kFloatUnits, expand_halves<f16>, multiply_row<FloatRow<f16>>};
const Format kBfloat16 = {
    16, 1, pack_elements<bf16>, kFloatUnits, expand_halves<bf16>, multiply_row<FloatRow<bf16>>};
const Format kInt8 = {
    8, 1, pack_elements<i8>, kFloatUnits, expand_integers<false>, multiply_row<ByteRow>};
template <bool kHalves>
constexpr Format kNibbleFormat = {4,
                                  1,
                                  pack_nibbles,
                                  kFloatUnits,
                                  expand_integers<true>,
                                  multiply_nibble_row,
                                  prepare_nibble_row<kHalves>,
                                  nullptr,
                                  /*reads_adjacent_panels=*/true};
const Format kInt4 = kNibbleFormat<false>, kInt4ByHalves = kNibbleFormat<true>;

}  // namespace npu

// Exact products of whole bytes on a processor whose instruction for them needs one operand to have
// seven bits. Nearly all activations lie within 64 steps of their zero. So the left operand is
// clipped to a window of 128 steps there, and the little that was cut off is multiplied apart.
#pragma once

#include "unit_vectors.h"

namespace npu::clipped {

constexpr i64 kMaxDepth = 256, kMarks = 64;  // words, and those that one integer marks
constexpr i64 kPitch = kMaxDepth + kLineFloats;
constexpr Blocking kBlocking = {kTallStrip, 1, kMaxDepth, 1};

typedef u8 Bytes __attribute__((vector_size(4 * NPU_LANES)));

NPU_INLINE Bytes least(Bytes a, Bytes b) { return a < b ? a : b; }
NPU_INLINE Bytes most(Bytes a, Bytes b) { return a > b ? a : b; }

// A bit for each word that differs.
NPU_INLINE u64 differences(Bytes a, Bytes b) {
  u32 bits = 0;
#if NPU_FULL_X86_VECTORS && NPU_LANES == 8
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(IntVec(a) == IntVec(b)));
  return bits ^ 0xff;
#elif NPU_FULL_X86_VECTORS
  u16 mask;
  asm("vpcmpneqd %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
#else
  const IntVec differs = IntVec(a) != IntVec(b);
  NPU_UNROLL
  for (int lane = 0; lane < kLanes; lane++) bits |= differs[lane] & 1 << lane;
  return bits;
#endif
}

struct Window {
  Bytes low, high;

  // Writes the words' places in the window, and returns marks for those that lie outside it.
  NPU_INLINE u64 clip(Vec words, float* to) const {
    const Bytes inside = least(most(Bytes(words), low), high);
    store(to, Vec(inside - low));
    return differences(inside, Bytes(words));
  }

  NPU_INLINE u64 clip(const float* from, i64 count, float* to) const {
    u64 marks = 0;
    i64 k = 0;
    for (; k + kLanes <= count; k += kLanes) marks |= clip(load(from + k), to + k) << k;
    for (; k < count; k++) marks |= (clip(broadcast(from + k), to + k) & 1) << k;
    return marks;
  }
};

// Adds `sign` times a word, of bytes up to 128, times step `k` of all the panels.
NPU_INLINE void add_word(const Product& product, Bytes word, float sign, i64 k, float* sums) {
  if (IntVec(word)[0] == 0) return;
  const char* right = product.panels.data + k * kPanel * 4;
  const i64 stride = product.panels.stride;
  for (i64 left = product.count; left > 0; left--, right += stride, sums += kPanel) {
    NPU_UNROLL
    for (i64 i = 0; i < kPanel; i += kLanes) {
      IntVec sum = {};
      PlainSmallBytes::add(sum, Vec(word), load(reinterpret_cast<const float*>(right) + i));
      store(sums + i, load(sums + i) + to_float(sum) * sign);
    }
  }
}

// Multiplies the left operand less `*product.offset`, which is where the window starts: from 0 to
// 128. `Arithmetic` gets bytes of up to 127 on the left.
template <class Arithmetic>
void multiply(const Product& product, i64 rows) {
  const u8 offset = *product.offset;
  const Window window = {Bytes{} + offset, Bytes{} + u8(offset + 127)};
  alignas(kLineBytes) float strip[kTallStrip * kPitch];
  u64 marks[kTallStrip][kMaxDepth / kMarks];
  const i64 stride = product.left_stride, depth = product.depth;
  for (i64 row = 0; row < rows; row++) {
    for (i64 k = 0; k < depth; k += kMarks)
      marks[row][k / kMarks] = window.clip(product.left + row * stride + k,
                                           lesser(kMarks, depth - k), strip + row * kPitch + k);
    for (i64 k = 0; k < depth; k += kLineFloats)
      fetch_ahead(product.upcoming_left + row * stride + k);
  }
  Product inside = product;
  inside.left = inside.upcoming_left = strip, inside.left_stride = kPitch;
  multiply_strip<Arithmetic>(inside, rows);
  for (i64 row = 0; row < rows; row++)
    for (i64 first = 0; first < depth; first += kMarks)
      for (u64 rest = marks[row][first / kMarks]; rest; rest &= rest - 1) {
        const i64 k = first + __builtin_ctzll(rest);
        const Bytes word = Bytes(broadcast(product.left + row * stride + k));
        float* sums = product.sums + row * product.sums_stride;
        add_word(product, most(word, window.high) - window.high, 1, k, sums);
        add_word(product, window.low - least(word, window.low), -1, k, sums);
      }
}

#if defined(__aarch64__) && NPU_LANES == 4
// With seven bits, the left operand's bytes are the same if they are signed.
struct SevenBits : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
    IntVec low, high;
    asm("smull %1.8h, %3.8b, %4.8b\n\tsmull2 %2.8h, %3.16b, %4.16b\n\t"
        "addp %1.8h, %1.8h, %2.8h\n\tsadalp %0.4s, %1.8h"
        : "+w"(sum), "=&w"(low), "=&w"(high)
        : "w"(a), "w"(b));
  }
};
#else
using SevenBits = PlainSmallBytes;
#endif

}  // namespace npu::clipped

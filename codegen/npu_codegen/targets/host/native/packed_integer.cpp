// Integer products, summed exactly in 32 bits. Bytes take fewer instructions than 16-bit elements,
// but AVX2's instruction for them saturates unless one operand has only seven bits.
#include "panels.h"

namespace npu {
namespace {

typedef i16 Shorts __attribute__((vector_size(4 * NPU_LANES)));

struct PairArithmetic {
  using Sum = IntVec;

  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
#if NPU_FULL_X86_VECTORS && NPU_LANES == 16 && defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif NPU_FULL_X86_VECTORS
    // As one statement, or the compiler would hold several products at once, and spill the sums.
    IntVec product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
#elif defined(__aarch64__) && NPU_LANES == 4
    IntVec low, high;
    asm("smull %1.4s, %3.4h, %4.4h\n\tsmull2 %2.4s, %3.8h, %4.8h\n\t"
        "addp %1.4s, %1.4s, %2.4s\n\tadd %0.4s, %0.4s, %1.4s"
        : "+w"(sum), "=&w"(low), "=&w"(high)
        : "w"(a), "w"(b));
#else
    IntVec x = IntVec(a), y = IntVec(b);
    sum += (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
  }

  static NPU_INLINE Vec to_float(IntVec sum) { return __builtin_convertvector(sum, Vec); }
};

struct QuadArithmetic : PairArithmetic {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
#if NPU_FULL_X86_VECTORS && NPU_LANES == 16 && defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif NPU_FULL_X86_VECTORS
    static const Shorts ones = Shorts{} + 1;  // there is no register to spare
    IntVec product;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(product)
        : "v"(a), "v"(b), "m"(ones));
#else
    const Shorts x = Shorts(a), y = Shorts(b);
    const IntVec pairs = IntVec((x & 255) * (y << 8 >> 8) + (x >> 8 & 255) * (y >> 8));
    sum += (pairs << 16 >> 16) + (pairs >> 16);
#endif
  }
};

void expand_pairs(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  typedef i8 Bytes __attribute__((vector_size(2 * NPU_LANES), aligned(1)));
  auto* from = reinterpret_cast<const Bytes*>(panels_of(weights, panel, first).data);
  Shorts zeros[kPanelVectors] = {};
  for (int j = 0; j < kPanelVectors && weights.zeros; j++) {
    Vec zero = load(weights.zeros + panel * kDepthUnit * kPanel + j * kLanes);
    zeros[j] = Shorts((__builtin_convertvector(zero, IntVec) & 0xffff) * 0x10001);
  }
  for (u64 i = 0; i < u64(depth) * kPanelVectors; i++) {
#if NPU_FULL_X86_VECTORS
    Shorts widened;  // GCC would widen each half by itself
    asm("vpmovsxbw %1, %0" : "=v"(widened) : "m"(from[i]));
#else
    Shorts widened = __builtin_convertvector(from[i], Shorts);
#endif
    store(to + i * kLanes, Vec(widened - zeros[i % kPanelVectors]));
  }
}

}  // namespace

const Format kQuads = {32, 4, pack_elements<i8, 4>, multiply_strip<QuadArithmetic>};
const Format kPairs = {16, 2, pack_elements<i8, 2>, multiply_strip<PairArithmetic>, expand_pairs};

}  // namespace npu

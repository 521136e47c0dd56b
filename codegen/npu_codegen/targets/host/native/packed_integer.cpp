// Integer products, summed exactly in 32 bits. Bytes take fewer instructions than 16-bit elements,
// but AVX2's instruction for them saturates unless one operand has only seven bits.
#include "panels.h"

namespace npu {
namespace {

typedef i16 Shorts __attribute__((vector_size(4 * NPU_LANES)));

struct Int16Arithmetic {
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

struct Uint8Arithmetic : Int16Arithmetic {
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

// For weights that use all eight bits. Without VNNI this is slower than 16-bit elements, and only
// a package from another machine gets here.
#if NPU_FULL_X86_VECTORS && NPU_LANES == 16 && defined(__AVX512VNNI__)
using FullUint8Arithmetic = Uint8Arithmetic;
#else
struct FullUint8Arithmetic : Int16Arithmetic {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) {
    const Shorts x = Shorts(a), y = Shorts(b);
    Int16Arithmetic::add(sum, Vec(x & 255), Vec(y << 8 >> 8));
    Int16Arithmetic::add(sum, Vec(x >> 8 & 255), Vec(y >> 8));
  }
};
#endif

// A column's zero, in both halves of its word.
NPU_INLINE Shorts zeros_of(const Weights& weights, i64 panel, int vector) {
  if (!weights.zeros) return Shorts{};
  const Vec zero = load(weights.zeros + panel * kDepthUnit * kPanel + vector * kLanes);
  return Shorts((__builtin_convertvector(zero, IntVec) & 0xffff) * 0x10001);
}

NPU_INLINE Shorts load_as_int16(const char* from, i64 vector) {
  typedef i8 Bytes __attribute__((vector_size(2 * NPU_LANES), aligned(1)));
  const Bytes& bytes = reinterpret_cast<const Bytes*>(from)[vector];
#if NPU_FULL_X86_VECTORS
  Shorts widened;  // GCC would widen each half by itself
  asm("vpmovsxbw %1, %0" : "=v"(widened) : "m"(bytes));
  return widened;
#else
  return __builtin_convertvector(bytes, Shorts);
#endif
}

void expand_to_int16(const Weights& weights, i64 panel, i64 first, i64 depth, float* to) {
  const char* from = panels_of(weights, panel, first).data;
  Shorts zeros[kPanelVectors];
  for (int j = 0; j < kPanelVectors; j++) zeros[j] = zeros_of(weights, panel, j);
  for (u64 i = 0; i < u64(depth) * kPanelVectors; i++)
    store(to + i * kLanes, Vec(load_as_int16(from, i) - zeros[i % kPanelVectors]));
}

// A single row reads the same layout as many rows do, so a weight is packed only once.
template <class Arithmetic, bool kWidens>
struct IntegerRow {
  template <int kCount>
  static void run(const Weights& weights, Spread spread, const float* row, float* to) {
    constexpr int kVectors = kCount * kPanelVectors;
    constexpr i64 kRun = 4096;  // steps whose sum can't overflow
    const Panels panels = panels_of(weights, spread);
    Shorts zeros[kVectors];
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++)
      zeros[v] =
          zeros_of(weights, spread.first + v / kPanelVectors * spread.step, v % kPanelVectors);
    for (i64 first = 0; first < weights.depth; first += kRun) {
      IntVec sums[kVectors] = {};
      for (i64 k = first, end = lesser(first + kRun, weights.depth); k < end; k++) {
        const Vec word = broadcast(row + k);
        NPU_UNROLL
        for (int v = 0; v < kVectors; v++) {
          const char* panel = panels.data + v / kPanelVectors * panels.stride;
          const i64 at = k * kPanelVectors + v % kPanelVectors;
          Arithmetic::add(sums[v], word,
                          kWidens ? Vec(load_as_int16(panel, at) - zeros[v])
                                  : load(reinterpret_cast<const float*>(panel) + at * kLanes));
        }
      }
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++)
        store(to + v * kLanes,
              (first ? load(to + v * kLanes) : Vec{}) + Arithmetic::to_float(sums[v]));
    }
  }
};

}  // namespace

const Format kUint8Input = {32,
                            4,
                            pack_elements<i8, 4>,
                            multiply_strip<Uint8Arithmetic>,
                            nullptr,
                            multiply_row<IntegerRow<Uint8Arithmetic, false>>};
const Format kFullUint8Input = {32,
                                4,
                                pack_elements<i8, 4>,
                                multiply_strip<FullUint8Arithmetic>,
                                nullptr,
                                multiply_row<IntegerRow<FullUint8Arithmetic, false>>};
const Format kInt16Input = {16,
                            2,
                            pack_elements<i8, 2>,
                            multiply_strip<Int16Arithmetic>,
                            expand_to_int16,
                            multiply_row<IntegerRow<Int16Arithmetic, true>>};

}  // namespace npu

// Integer products, summed exactly in 32 bits. Bytes take fewer instructions than 16-bit elements,
// but AVX2's instruction for them saturates unless one operand has only seven bits.
#include "panels.h"
#include "unit_table.h"

namespace npu {
namespace {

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
      const i64 end = lesser(first + kRun, weights.depth);
      const IntVec start = IntVec{} + Arithmetic::start(row + first, end - first);
      IntVec sums[kVectors];
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++) sums[v] = start;
      for (i64 k = first; k < end; k++) {
        const Vec word = broadcast(row + k);
        NPU_UNROLL
        for (int v = 0; v < kVectors; v++) {
          const char* panel = panels.data + v / kPanelVectors * panels.stride;
          const i64 at = k * kPanelVectors + v % kPanelVectors;
          Arithmetic::add(
              sums[v], word,
              kWidens ? Vec(load_as_int16(panel, at) - zeros[v])
                      : Arithmetic::right(reinterpret_cast<const float*>(panel) + at * kLanes, 0));
        }
      }
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++)
        store(to + v * kLanes, (first ? load(to + v * kLanes) : Vec{}) + to_float(sums[v]));
    }
  }
};

}  // namespace

const Format kUint8Input = {32,
                            4,
                            pack_elements<i8, 4>,
                            table::kBytes<table::SmallBytes>,
                            nullptr,
                            multiply_row<IntegerRow<table::SmallBytes, false>>};
const Format kFullUint8Input = {32,
                                4,
                                pack_elements<i8, 4>,
                                table::kBytes<table::Bytes>,
                                nullptr,
                                multiply_row<IntegerRow<table::Bytes, false>>};
const Format kInt16Input = {16,
                            2,
                            pack_elements<i8, 2>,
                            table::kInt16s,
                            expand_to_int16,
                            multiply_row<IntegerRow<table::Int16s, true>>};

}  // namespace npu

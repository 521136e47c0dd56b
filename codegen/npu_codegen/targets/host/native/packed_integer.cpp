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

NPU_INLINE Shorts load_as_int16(const void* from, i64 vector) {
  typedef i8 Bytes __attribute__((vector_size(2 * NPU_LANES), aligned(1)));
  const Bytes& bytes = static_cast<const Bytes*>(from)[vector];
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
    const Panels panels = panels_of(weights, spread);
    Shorts zeros[kVectors];
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++)
      zeros[v] =
          zeros_of(weights, spread.first + v / kPanelVectors * spread.step, v % kPanelVectors);
    const auto add_run = [&](i64 k, i64 end, auto& sums) __attribute__((always_inline)) {
      const IntVec start = IntVec{} + Arithmetic::start(row + k, end - k);
      NPU_UNROLL
      for (int v = 0; v < kVectors; v++) sums[v] = start;
      for (; k < end; k++) {
        const Vec word = broadcast(row + k);
        NPU_UNROLL
        for (int v = 0; v < kVectors; v++)
          Arithmetic::add(sums[v], word,
                          kWidens ? Vec(load_as_int16(vector_at<i16>(panels, k, v), 0) - zeros[v])
                                  : Arithmetic::right(vector_at<float>(panels, k, v), 0));
      }
    };
    sum_in_runs<IntVec, kCount>(weights.depth, kIntegerRun, add_run, to);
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

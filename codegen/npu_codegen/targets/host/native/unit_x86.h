// x86's dot products within each word of a vector: VNNI in either width, and AVX-512 BF16.
#pragma once

#include "strips.h"
#include "x86_instructions.h"

namespace npu {

#if NPU_VNNI
struct VnniBytes : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) { x86::dpbusd(sum, a, b); }
};

struct VnniShorts : WordArithmetic<IntVec> {
  static NPU_INLINE void add(IntVec& sum, Vec a, Vec b) { x86::dpwssd(sum, a, b); }
};
#endif

#if NPU_AVX512_BF16
struct Avx512Bfloat16 : WordArithmetic<Vec> {
  static NPU_INLINE void add(Vec& sum, Vec a, Vec b) { x86::dpbf16ps(sum, a, b); }
};
#endif

}  // namespace npu

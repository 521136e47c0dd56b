// The vector type and register tile for this processor, in GCC's and Clang's vector extensions.
#pragma once

#include "half.h"
#include "runtime.h"

#ifndef NPU_LANES
#if defined(__AVX512F__)
#define NPU_LANES 16
#elif defined(__AVX__)
#define NPU_LANES 8
#else
#define NPU_LANES 4
#endif
#endif

// Whether a vector is one x86 register, with the integer instructions for its whole width.
#if (NPU_LANES == 8 && defined(__AVX2__)) || (NPU_LANES == 16 && defined(__AVX512BW__))
#define NPU_FULL_X86_VECTORS 1
#else
#define NPU_FULL_X86_VECTORS 0
#endif

// For loops over arrays of vectors, which stay in registers only when fully unrolled.
#define NPU_UNROLL _Pragma("GCC unroll 16")

namespace npu {

constexpr i64 kLanes = NPU_LANES;

// A register tile is kStrip rows of kPanelVectors vectors. It leaves room for one row of the
// right operand and a broadcast element of the left.
#if defined(__aarch64__) && NPU_LANES == 4
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kStrip = kLanes == 16 ? 8 : 6;
// A taller one loads less for each multiply-add, which is about 5% faster on an Intel Xeon.
constexpr int kTallStrip = kLanes == 16 ? 12 : kStrip;
constexpr i64 kPanel = kPanelVectors * kLanes;

constexpr i64 kLineBytes = 64;
constexpr i64 kLineFloats = kLineBytes / sizeof(float);

typedef float Vec __attribute__((vector_size(4 * NPU_LANES)));
typedef i32 IntVec __attribute__((vector_size(4 * NPU_LANES)));
typedef float Quad __attribute__((vector_size(16)));
typedef float UnalignedVec __attribute__((vector_size(4 * NPU_LANES), aligned(4)));
typedef float UnalignedQuad __attribute__((vector_size(16), aligned(4)));

struct Range {
  i64 first, count;
};

NPU_INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

NPU_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
NPU_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
NPU_INLINE Quad load_quad(const float* from) {
  return *reinterpret_cast<const UnalignedQuad*>(from);
}
NPU_INLINE void store_quad(float* to, Quad value) { *reinterpret_cast<UnalignedQuad*>(to) = value; }
NPU_INLINE Vec splat(float value) { return value - Vec{}; }

// For a line that is needed a little later. Intel's cores keep more fetches in flight if they stop
// at the L2 cache, and AMD's recent ones if they don't. Only AMD's have SSE4a.
NPU_INLINE void fetch_ahead(const void* line) {
#if defined(__SSE4A__) && defined(__AVX512F__)
  __builtin_prefetch(line, 0, 3);
#else
  __builtin_prefetch(line, 0, 2);
#endif
}

// Any 32 bits in every lane: arithmetic could change those of a NaN.
NPU_INLINE Vec broadcast(const float* from) {
#if NPU_FULL_X86_VECTORS
  Vec result;  // some processors do this one in the load unit, but not the one for integers
  asm("vbroadcastss %1, %0" : "=v"(result) : "m"(*from));
  return result;
#else
  return Vec(IntVec{} + *reinterpret_cast<const i32*>(from));
#endif
}

NPU_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if NPU_FULL_X86_VECTORS && defined(__FMA__)
  // With every register in use, GCC would shuffle sums around and load operands again.
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

NPU_INLINE Vec load_widened(const float* from) { return load(from); }

typedef u16 HalfVec __attribute__((vector_size(2 * NPU_LANES), aligned(2)));

NPU_INLINE Vec load_widened(const bf16* from) {
  return Vec(__builtin_convertvector(*reinterpret_cast<const HalfVec*>(from), IntVec) << 16);
}

NPU_INLINE Vec load_widened(const f16* from) {
  Vec result;
#if defined(__F16C__) && (NPU_LANES < 16 || defined(__AVX512F__))
  asm("vcvtph2ps %1, %0" : "=v"(result) : "m"(*reinterpret_cast<const HalfVec*>(from)));
#else
  float lanes[kLanes];
#pragma omp simd
  for (int i = 0; i < kLanes; i++) lanes[i] = widen(from[i]);
  result = load(lanes);
#endif
  return result;
}

// Lane i of the result is lane Pattern::source(i) of `a` and `b` laid end to end.
template <class Pattern, int... kDone>
NPU_INLINE Vec shuffle(Vec a, Vec b) {
  if constexpr (sizeof...(kDone) < kLanes) {
    return shuffle<Pattern, kDone..., sizeof...(kDone)>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pattern::source(kDone)...);
#else
    return __builtin_shuffle(a, b, IntVec{Pattern::source(kDone)...});
#endif
  }
}

// Interleaves runs of kRun lanes from one half of each quad. Staying within quads is what x86
// does in a single instruction.
template <int kRun, int kHalf>
struct Interleave {
  static constexpr int source(int i) {
    return i / 4 * 4 + kHalf * 2 + (kRun == 1 ? i % 4 / 2 : i % 2) + i / kRun % 2 * kLanes;
  }
};

struct EvenLanesOverlapped {
  static constexpr int source(int i) { return 2 * i + (2 * i >= kLanes); }
};

// from[0], from[2], and so on, without reading past the last of them.
NPU_INLINE Vec load_every_other(const float* from) {
  return shuffle<EvenLanesOverlapped>(load(from), load(from + kLanes - 1));
}

NPU_INLINE Vec gather(const float* from, const i64 (&offsets)[kLanes]) {
  Vec result = {};
  NPU_UNROLL
  for (int lane = 0; lane < kLanes; lane++) result[lane] = from[offsets[lane]];
  return result;
}

// Swaps rows and columns in each of the 4x4 blocks that the vectors' quads make up.
NPU_INLINE void transpose_quads(Vec (&v)[4]) {
  Vec top_low = shuffle<Interleave<1, 0>>(v[0], v[1]),
      top_high = shuffle<Interleave<1, 1>>(v[0], v[1]);
  Vec end_low = shuffle<Interleave<1, 0>>(v[2], v[3]),
      end_high = shuffle<Interleave<1, 1>>(v[2], v[3]);
  v[0] = shuffle<Interleave<2, 0>>(top_low, end_low);
  v[1] = shuffle<Interleave<2, 1>>(top_low, end_low);
  v[2] = shuffle<Interleave<2, 0>>(top_high, end_high);
  v[3] = shuffle<Interleave<2, 1>>(top_high, end_high);
}

// Offsets that rise evenly, to use in place of an array of them.
struct Stride {
  i64 step;
  NPU_INLINE i64 operator[](int index) const { return index * step; }
};

// Reads four columns of the kLanes rows that start at from + rows[lane], as one vector each.
template <class Offsets>
NPU_INLINE void load_columns(const float* from, const Offsets& rows, Vec (&columns)[4]) {
  NPU_UNROLL
  for (int i = 0; i < 4; i++) {
#if NPU_LANES == 8 && defined(__AVX__) && !defined(__clang__)
    // GCC does not find this instruction by itself.
    columns[i] = __builtin_ia32_vinsertf128_ps256(
        __builtin_ia32_ps256_ps(load_quad(from + rows[i])), load_quad(from + rows[i + 4]), 1);
#elif NPU_LANES == 16 && NPU_FULL_X86_VECTORS
    // Compilers would fill the lanes one by one.
    auto quad = [&](int place) __attribute__((always_inline)) {
      return reinterpret_cast<const UnalignedQuad*>(from + rows[i + 4 * place]);
    };
    asm("vbroadcastf32x4 %1, %0" : "=v"(columns[i]) : "m"(*quad(0)));
    asm("vinsertf32x4 $1, %1, %0, %0" : "+v"(columns[i]) : "m"(*quad(1)));
    asm("vinsertf32x4 $2, %1, %0, %0" : "+v"(columns[i]) : "m"(*quad(2)));
    asm("vinsertf32x4 $3, %1, %0, %0" : "+v"(columns[i]) : "m"(*quad(3)));
#else
    Vec quads = {};
    NPU_UNROLL
    for (int lane = 0; lane < kLanes; lane++)
      quads[lane] = load_quad(from + rows[i + lane / 4 * 4])[lane % 4];
    columns[i] = quads;
#endif
  }
  transpose_quads(columns);
}

template <int kDistance>
struct SwapLanes {
  static constexpr int source(int i) { return i ^ kDistance; }
};

template <int kDistance = kLanes / 2>
NPU_INLINE Quad sum_quads(Vec value) {
  if constexpr (kDistance < 4) {
    return Quad{value[0], value[1], value[2], value[3]};
  } else {
    return sum_quads<kDistance / 2>(value + shuffle<SwapLanes<kDistance>>(value, value));
  }
}

// The sum of the lanes of each of four vectors.
NPU_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  Vec ab = shuffle<Interleave<1, 0>>(a, b) + shuffle<Interleave<1, 1>>(a, b);
  Vec cd = shuffle<Interleave<1, 0>>(c, d) + shuffle<Interleave<1, 1>>(c, d);
  return sum_quads(shuffle<Interleave<2, 0>>(ab, cd) + shuffle<Interleave<2, 1>>(ab, cd));
}

// Steps a pointer in a way that compilers cannot see through. In unrolled code they would
// otherwise work out every address beforehand, and spill them to the stack.
template <class T>
NPU_INLINE void advance(T*& pointer, i64 step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// For the short runs where a call to memcpy would cost more than the copy.
NPU_INLINE void copy_floats(const float* from, i64 count, float* to) {
  if (count >= kLanes) {
    for (i64 i = 0; i < count - kLanes; i += kLanes) store(to + i, load(from + i));
    store(to + count - kLanes, load(from + count - kLanes));
  } else if (count >= 4) {
    NPU_UNROLL
    for (i64 i = 0; i < kLanes - 4; i += 4)
      if (i + 4 <= count) store_quad(to + i, load_quad(from + i));
    store_quad(to + count - 4, load_quad(from + count - 4));
  } else {
    for (i64 i = 0; i < count; i++) to[i] = from[i];
  }
}

}  // namespace npu

// Part of attention.cpp: reading a block of keys, and finding which of them a mask hides.
#pragma once

#include "simd.h"
#include "tiled.h"
#include "vector_math.h"

namespace npu {
namespace {

constexpr i64 kBlockKeys = 192, kMaxDepth = 1024;
// A cache comes from memory, and the processor's own prefetcher stops at the end of each page.
constexpr i64 kAheadBytes = 8192;
constexpr float kInfinity = __builtin_inff();

// One head of one sequence.
struct Head {
  float* data;
  Element element;
  i64 row_stride, column_stride;

  Head(const Heads& heads, i64 batch, i64 head)
      : element(heads.element), row_stride(heads.strides[2]), column_stride(heads.strides[3]) {
    const i64 offset = (batch * heads.strides[0] + head * heads.strides[1]) * bytes();
    data = heads.data ? reinterpret_cast<float*>(static_cast<char*>(heads.data) + offset) : nullptr;
  }

  Head(float* data, i64 pitch) : data(data), element(), row_stride(pitch), column_stride(1) {}

  i64 bytes() const { return element == Element::f32 ? 4 : 2; }

  template <class T = float>
  T* at(i64 row, i64 column) const {
    return reinterpret_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

NPU_INLINE i64 end_of(Range range) { return range.first + range.count; }

// Gives `b` if either is NaN.
NPU_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// exp(x) for x <= 0. At the lower bound the power of two has no bits set, and the result is zero.
// The vectors take each step together, since one alone would wait for its own results.
template <int kCount>
NPU_INLINE void exponentiate(Vec (&x)[kCount]) {
  Vec lowest = splat(-88.0f), rounded[kCount], powers[kCount];
#if NPU_FULL_X86_VECTORS
  asm("" : "+v"(lowest));  // GCC would compare with a constant and blend, in two instructions
#endif
  const auto each = [](auto step) __attribute__((always_inline)) {
    NPU_UNROLL
    for (int i = 0; i < kCount; i++) step(i);
    asm volatile("");
  };
  each([&](int i) { x[i] = larger(lowest, x[i]) * 1.44269504f; });
  each([&](int i) { rounded[i] = x[i] + math::kRounder; });
  each([&](int i) { x[i] -= rounded[i] - math::kRounder, powers[i] = splat(math::kExp2[5]); });
  NPU_UNROLL
  for (int k = 4; k >= 0; k--) each([&](int i) { powers[i] = powers[i] * x[i] + math::kExp2[k]; });
  each([&](int i) { x[i] = powers[i] * Vec(IntVec(rounded[i]) << 23); });
}

NPU_INLINE Vec exp_of_nonpositive(Vec x) {
  Vec one[] = {x};
  exponentiate(one);
  return one[0];
}

// What scores are taken relative to. A maximum skips NaN, which reaches the result through its own
// weight.
NPU_INLINE Vec shift_of(Vec maximum) { return maximum == -kInfinity ? Vec{} : maximum; }

NPU_INLINE float log_of_sum(float maximum, float sum) {
  return sum == 0 ? 0 : maximum + log_f32(sum);
}

// Rows of floats, with zeros after their last column up to a multiple of kRunFloats.
struct Floats {
  const float* data;
  i64 pitch;
};
constexpr i64 kRunFloats = kLanes == 4 ? 16 : 32;
constexpr i64 kMaxPitch = kMaxDepth + kLineFloats;

template <class T>
void widen_rows(const Head& head, Range rows, Range columns, float* to, i64 pitch) {
  const i64 step = head.column_stride, stride = head.row_stride;
  const i64 whole = step == 1 ? columns.count / kPanel * kPanel : 0;
  const i64 padded = round_up(columns.count, kRunFloats);
  const T* from = head.at<T>(rows.first, columns.first);
  for (i64 row = 0; row < rows.count; row++, from += stride, to += pitch) {
    for (i64 i = 0; i < whole; i += kPanel) {
      NPU_UNROLL
      for (i64 j = 0; j < kPanel; j += kLanes) store(to + i + j, load_widened(from + i + j));
    }
    if (whole == padded) continue;
    for (i64 i = whole; i < padded; i += kLanes) store(to + i, Vec{});
    for (i64 i = whole; i < columns.count; i++) {
      if constexpr (sizeof(T) == 4) {
        to[i] = from[i * step];
      } else {
        to[i] = widen(from[i * step]);
      }
    }
  }
}

Floats copy_of(const Head& head, Range rows, Range columns, float* to) {
  // An odd number of lines, so that the rows spread over all the sets of the cache.
  const i64 pitch = round_up(columns.count, kRunFloats) | kLineFloats;
  auto* copy = head.element == Element::f32   ? widen_rows<float>
               : head.element == Element::f16 ? widen_rows<f16>
                                              : widen_rows<bf16>;
  copy(head, rows, columns, to, pitch);
  return {to, pitch};
}

// A hidden key adds nothing only if its score and its value are finite: in PyTorch, a NaN or an
// infinity comes through a mask. Elements below 2^40 can't make a score of more than 2^90.
bool is_tame(const Head& head, Range rows, i64 columns) {
  // Adding this to a word's magnitudes carries into the sign of each that is too large.
  const u32 signs = head.element == Element::f32 ? 0x80000000 : 0x80008000;
  const u32 carry = head.element == Element::f32   ? 0x2c800000
                    : head.element == Element::f16 ? 0x04000400
                                                   : 0x2c802c80;
  const i64 bytes = head.bytes(), step = head.column_stride * bytes;
  auto* row = reinterpret_cast<const char*>(head.data) + rows.first * head.row_stride * bytes;
  if (head.column_stride == 1 && head.row_stride == columns) columns *= rows.count, rows.count = 1;
  const i64 whole = head.column_stride == 1 ? columns & -(bytes == 4 ? 2 : 4) * kLanes : 0;
  IntVec found = {};
  u32 rest = 0;
  for (; rows.count > 0; rows.count--, row += head.row_stride * bytes) {
    for (i64 at = 0; at < whole * bytes; at += 2 * sizeof(Vec)) {
      fetch_ahead(row + at + kAheadBytes);
      IntVec words[2];
      __builtin_memcpy(words, row + at, sizeof(Vec));
      __builtin_memcpy(words + 1, row + at + sizeof(Vec), sizeof(Vec));
      found |= ((words[0] & i32(~signs)) + i32(carry)) | ((words[1] & i32(~signs)) + i32(carry));
    }
    for (i64 i = whole; i < columns; i++) {
      const void* at = row + i * step;
      const u32 word = bytes == 4 ? *static_cast<const u32*>(at) : *static_cast<const u16*>(at);
      rest |= (word & ~signs) + carry;
    }
  }
  for (int lane = 0; lane < kLanes; lane++) rest |= found[lane];
  return !(rest & signs);
}

// Whether all of `keys` but those `kept` can be left out. The queries must be tame too.
bool can_skip(const Attention& problem, const Head& key, const Head& value, Range keys,
              Range kept) {
  const Range ends[] = {{keys.first, kept.first},
                        {keys.first + end_of(kept), keys.count - end_of(kept)}};
  for (Range end : ends)
    if (end.count > 0 &&
        !(is_tame(key, end, problem.depth) && is_tame(value, end, problem.value_depth)))
      return false;
  return true;
}

bool is_tame(float* floats, i64 count) { return is_tame({floats, count}, {0, 1}, count); }

// What a mask does to a block of keys, over some queries.
struct Sight {
  Range visible;  // the others are hidden from all of the queries
  Range marked;   // the mask is zero for the others
};

// `range` less the zeros at its ends.
Range nonzero_part(const i32* flags, Range range) {
  const auto none = [&](i64 at) {
    return !(flags[at] | flags[at + 1] | flags[at + 2] | flags[at + 3]);
  };
  i64 first = range.first, end = end_of(range);
  while (first + 4 <= end && none(end - 4)) end -= 4;
  while (first < end && !flags[end - 1]) end--;
  while (first + 4 <= end && none(first)) first += 4;
  while (first < end && !flags[first]) first++;
  return {first, end - first};
}

// `maxima` are the queries' largest scores so far. Beside an ordinary one, the lowest finite
// numbers hide a key as -inf does.
Sight look_through(const float* const* rows, const float* maxima, i64 count, i64 step, i64 keys) {
  float hiding = -0x1p110f;
  for (i64 row = 0; row < count; row++) hiding = maxima[row] > -0x1p100f ? hiding : -kInfinity;
  if (count > 1 && rows[0] == rows[1] && rows[0] == rows[count - 1]) count = 1;
  alignas(kLineBytes) i32 seen[kBlockKeys], bits[kBlockKeys];
  i64 key = 0;
  constexpr int kVectors = 32 / kLanes;
  for (; step == 1 && key + kVectors * kLanes <= keys; key += kVectors * kLanes) {
    IntVec shown[kVectors] = {}, any[kVectors] = {};
    for (i64 row = 0; row < count; row++) {
      NPU_UNROLL
      for (int j = 0; j < kVectors; j++) {
        const Vec mask = load(rows[row] + key + j * kLanes);
        shown[j] |= ~(mask <= hiding), any[j] |= IntVec(mask);
      }
    }
    __builtin_memcpy(seen + key, shown, sizeof shown);
    __builtin_memcpy(bits + key, any, sizeof any);
  }
  for (i64 rest = key; rest < keys; rest++) seen[rest] = bits[rest] = 0;
  for (i64 row = 0; row < count; row++) {
#pragma omp simd
    for (i64 rest = key; rest < keys; rest++) {
      const float mask = rows[row][rest * step];
      seen[rest] |= !(mask <= hiding), bits[rest] |= bit_cast<i32>(mask);
    }
  }
  const Range visible = nonzero_part(seen, {0, keys});
  return {visible, nonzero_part(bits, visible)};
}

}  // namespace
}  // namespace npu

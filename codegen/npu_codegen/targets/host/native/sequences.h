// Kernels that go along each dense row in order: sorting, and running sums.
#pragma once

#include "runtime.h"

namespace npu {

template <class Row>
void for_rows(Context& context, i64 rows, i64 cycles_each, const Row& row) {
  const Body body = [](const void* closure, i64 item, i64 thread) {
    (*static_cast<const Row*>(closure))(item, thread);
  };
  parallel(context, rows, rows * cycles_each, body, &row);
}

template <class T>
void running_sum(Context& context, const T* x, i64 rows, i64 size, T* sums) {
  for_rows(context, rows, 4 * size, [=](i64 row, i64) {
    T sum = 0;
    for (i64 at = row * size; at < (row + 1) * size; at++) sums[at] = sum += x[at];
  });
}

// NaN is larger than all else, as in PyTorch.
template <bool kDescends, class T>
NPU_INLINE bool goes_before(T a, T b) {
  return kDescends ? (b < a) | ((a != a) & (b == b)) : (a < b) | ((b != b) & (a == a));
}

// Keeps the best `count` so far in a heap with the worst on top, so most elements cost one lane of
// a test.
template <bool kDescends, class T>
void order_by_heap(const T* x, i64 size, i64 count, i64* heap) {
  const auto is_worse = [=](i64 a, i64 b) {
    return a < b ? goes_before<kDescends>(x[b], x[a]) : !goes_before<kDescends>(x[a], x[b]);
  };
  const auto sink = [=](i64 index, i64 place, i64 end) {
    for (i64 child; (child = 2 * place + 1) < end; place = child) {
      child += child + 1 < end && is_worse(heap[child + 1], heap[child]);
      if (is_worse(index, heap[child])) break;
      heap[place] = heap[child];
    }
    heap[place] = index;
  };
  for (i64 at = count; at--;) sink(at, at, count);
  constexpr i64 kAtOnce = 32;
  for (i64 at = count; at < size;) {
    const i64 end = lesser(at + kAtOnce, size);
    const T worst = x[heap[0]];
    i32 has_better = end - at < kAtOnce;
    if (!has_better) {
#pragma omp simd reduction(| : has_better)
      for (i64 i = 0; i < kAtOnce; i++) has_better |= goes_before<kDescends>(x[at + i], worst);
    }
    for (; has_better && at < end; at++)
      if (goes_before<kDescends>(x[at], x[heap[0]])) sink(at, 0, count);
    at = end;
  }
  for (i64 end = count; --end;) {
    const i64 last = heap[end];
    heap[end] = heap[0];
    sink(last, 0, end);
  }
}

template <class T>
struct Ranked {
  T value;
  i32 index;
};

// `from` has room for twice `size`.
template <bool kDescends, class T>
void order_by_merging(const T* x, i64 size, i64 count, Ranked<T>* from, i64* indices) {
  Ranked<T>* to = from + size;
  for (i64 at = 0; at < size; at++) from[at] = {x[at], i32(at)};
  for (i64 width = 1; width < size; width *= 2) {
    for (i64 at = 0; at < size;) {
      const i64 middle = lesser(at + width, size), end = lesser(middle + width, size);
      i64 left = at, right = middle;
      while (left < middle && right < end) {
        const bool takes_right = goes_before<kDescends>(from[right].value, from[left].value);
        to[at++] = from[takes_right ? right : left];
        right += takes_right, left += !takes_right;
      }
      while (at < end) to[at++] = from[left < middle ? left++ : right++];
    }
    Ranked<T>* const merged = to;
    to = from, from = merged;
  }
  for (i64 at = 0; at < count; at++) indices[at] = from[at].index;
}

// The first `count` indices of each row's stable sort.
template <bool kDescends, class T>
void sorted_order(Context& context, const T* x, i64 rows, i64 size, i64 count, i64* indices) {
  if (count == 0) return;
  const bool merges = 16 * count > size && 2 * size * i64(sizeof(Ranked<T>)) <= kScratchBytes;
  for_rows(context, rows, 2 * size + 100 * count, [&](i64 row, i64 thread) {
    auto* const room = reinterpret_cast<Ranked<T>*>(context.scratch + thread * kScratchBytes);
    merges ? order_by_merging<kDescends>(x + row * size, size, count, room, indices + row * count)
           : order_by_heap<kDescends>(x + row * size, size, count, indices + row * count);
  });
}

// `topk` of long rows; either result may be null. Returns false if ATen must do it instead, as when
// equal elements are among the best: only its own kernel knows which it would pick.
template <bool kDescends, class T>
bool top_without_ties(Context& context, const T* x, i64 rows, i64 size, i64 count, T* values,
                      i64* indices) {
  if (16 * (count + 1) > size || (count + 1) * i64(sizeof(i64)) > kScratchBytes) return false;
  bool has_ties = false;
  for_rows(context, rows, size / 2 + 100 * count, [&](i64 row, i64 thread) {
    if (__atomic_load_n(&has_ties, __ATOMIC_RELAXED)) return;
    auto* const best = reinterpret_cast<i64*>(context.scratch + thread * kScratchBytes);
    const T* const from = x + row * size;
    order_by_heap<kDescends>(from, size, count + 1, best);
    for (i64 at = 0; at < count; at++) {
      if (!goes_before<kDescends>(from[best[at]], from[best[at + 1]]))
        __atomic_store_n(&has_ties, true, __ATOMIC_RELAXED);
      if (values) values[row * count + at] = from[best[at]];
      if (indices) indices[row * count + at] = best[at];
    }
  });
  return !has_ties;
}

// A stable `sort` of long rows, by three digits of their bits; either result may be null. Returns
// false if ATen must do it instead.
template <bool kDescends>
bool sort_by_digits(Context& context, const float* x, i64 rows, i64 size, float* values,
                    i64* indices) {
  constexpr i64 kBits = 11, kDigits = 1 << kBits, kMinSize = 256;
  if (size < kMinSize || 2 * size * i64(sizeof(Ranked<u32>)) > kScratchBytes) return false;
  for_rows(context, rows, 20 * size, [=, &context](i64 row, i64 thread) {
    auto* from = reinterpret_cast<Ranked<u32>*>(context.scratch + thread * kScratchBytes);
    auto* to = from + size;
    const float* const own = x + row * size;
    u32 places[3][kDigits] = {};
    for (i64 at = 0; at < size; at++) {
      const u32 bits = bit_cast<u32>(own[at] + 0.0f);  // -0.0 equals 0.0
      const u32 rising = own[at] != own[at] ? ~0u : bits ^ (u32(i32(bits) >> 31) | 1u << 31);
      const u32 key = kDescends ? ~rising : rising;
      from[at] = {key, i32(at)};
      for (int pass = 0; pass < 3; pass++) places[pass][(key >> pass * kBits) % kDigits]++;
    }
    for (int pass = 0; pass < 3; pass++) {
      u32 start = 0;
      for (u32& place : places[pass]) start += place, place = start - place;
      for (i64 at = 0; at < size; at++)
        to[places[pass][(from[at].value >> pass * kBits) % kDigits]++] = from[at];
      Ranked<u32>* const sorted = to;
      to = from, from = sorted;
    }
    for (i64 at = 0; at < size; at++) {
      if (values) values[row * size + at] = own[from[at].index];
      if (indices) indices[row * size + at] = from[at].index;
    }
  });
  return true;
}

}  // namespace npu

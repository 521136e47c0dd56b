// What the kernel checks share: seeded operands between guard pages, a thread pool, and an
// epilogue that compares tiles with a reference.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "half.h"
#include "tiled.h"

using namespace npu;

inline char current_case[256];
#define DESCRIBE(...) snprintf(current_case, sizeof current_case, __VA_ARGS__)
#define REQUIRE(condition)                                                             \
  if (!(condition)) {                                                                  \
    printf("%s:%d: %s failed for %s\n", __FILE__, __LINE__, #condition, current_case); \
    fflush(stdout);                                                                    \
    _exit(1);                                                                          \
  }

inline i64 between(i64 low, i64 high) {
  static u64 state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return low + (state >> 33) % (high - low + 1);
}

inline bool one_in(i64 count) { return between(1, count) == 1; }

// Mostly small, and now and then zero.
inline i64 some_size(i64 limit) { return one_in(40) ? 0 : between(1, between(1, limit)); }

// Exact in every element type.
inline float some_value() { return between(-128, 128) / 128.0f; }

inline bool close_to(double actual, double expected, double tolerance) {
  if (isnan(expected)) return isnan(actual);
  return actual == expected || fabs(actual - expected) <= tolerance;
}

// Memory that touches an unreadable page at one end, and starts out as NaN.
struct Guarded {
  char *mapping, *data;
  i64 length;

  explicit Guarded(i64 bytes) {
    i64 page = sysconf(_SC_PAGESIZE), inner = ceil_div(bytes, page) * page;
    length = inner + 2 * page;
    mapping = static_cast<char*>(mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    mprotect(mapping + page, inner, PROT_READ | PROT_WRITE);
    memset(mapping + page, 0xff, inner);
    data = mapping + page + (one_in(2) ? 0 : inner - bytes);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(mapping, length); }
};

enum class Order { row_major, last_two_swapped, any };

// Five axes, of which the leading ones may be 1. Order::any also has gaps, reversals and
// broadcasts.
struct Layout {
  i64 sizes[5], strides[5], origin = 0, span = 1;

  Layout(const i64 (&shape)[5], Order order, bool broadcasts) {
    int axes[5] = {4, 3, 2, 1, 0};
    if (order == Order::last_two_swapped) axes[0] = 3, axes[1] = 4;
    for (int i = 0; i < 4 && order == Order::any; i++) {
      int other = between(i, 4), axis = axes[other];
      axes[other] = axes[i];
      axes[i] = axis;
    }
    for (int axis : axes) {
      i64 stride = span, last = greater<i64>(shape[axis] - 1, 0);
      if (order == Order::any && one_in(4)) stride += between(1, 3);
      if (order == Order::any && broadcasts && one_in(8)) stride = 0;
      span += last * stride;
      bool reversed = order == Order::any && one_in(8);
      if (reversed) origin += last * stride;
      sizes[axis] = shape[axis];
      strides[axis] = reversed ? -stride : stride;
    }
    for (i64 size : sizes) span = size ? span : 0;
  }
};

struct Operand : Layout {
  Element element;
  Guarded memory;
  float* data;

  Operand(const i64 (&shape)[5], Order order, Element element = Element::f32,
          bool broadcasts = true)
      : Layout(shape, order, broadcasts),
        element(element),
        memory(span * (element == Element::f32 ? 4 : 2)),
        data(reinterpret_cast<float*>(memory.data + origin * (element == Element::f32 ? 4 : 2))) {
    for (i64 i = 0; i < span; i++) {
      float value = some_value();
      if (element == Element::f32) reinterpret_cast<float*>(memory.data)[i] = value;
      if (element == Element::f16) reinterpret_cast<f16*>(memory.data)[i] = to_f16(value);
      if (element == Element::bf16) reinterpret_cast<bf16*>(memory.data)[i] = to_bf16(value);
    }
  }

  i64 offset(i64 a, i64 b, i64 c, i64 d, i64 e) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3] + e * strides[4];
  }

  float at(i64 a, i64 b, i64 c, i64 d, i64 e) const {
    i64 index = offset(a, b, c, d, e);
    if (element == Element::f16) return widen(reinterpret_cast<const f16*>(data)[index]);
    if (element == Element::bf16) return widen(reinterpret_cast<const bf16*>(data)[index]);
    return data[index];
  }

  void poison(float value) {
    if (!span) return;
    const i64 at = between(0, span - 1);
    if (element == Element::f32) reinterpret_cast<float*>(memory.data)[at] = value;
    if (element == Element::f16) reinterpret_cast<f16*>(memory.data)[at] = to_f16(value);
    if (element == Element::bf16) reinterpret_cast<bf16*>(memory.data)[at] = to_bf16(value);
  }
};

struct Axis {
  i64 input = 1, kernel = 1, stride = 1, padding = 0, dilation = 1, trailing = padding;
};

inline Order some_order() { return static_cast<Order>(between(0, 2)); }

// A context of one to three threads, whose pool sometimes has only the caller's to give.
Context& some_context();

// Collects the tiles of a [batch, rows, columns] result.
struct Result {
  i64 batch, rows, columns;
  float* values;
  i32* writes;

  Result(i64 batch, i64 rows, i64 columns) : batch(batch), rows(rows), columns(columns) {
    values = static_cast<float*>(calloc(batch * rows * columns + 1, sizeof(float)));
    writes = static_cast<i32*>(calloc(batch * rows * columns + 1, sizeof(i32)));
  }
  Result(const Result&) = delete;
  ~Result() { free(values), free(writes); }

  Epilogue epilogue() const { return {store, this}; }

  static void store(const void* closure, const Tile& tile) {
    const Result& result = *static_cast<const Result*>(closure);
    REQUIRE(tile.batch >= 0 && tile.batch < result.batch);
    REQUIRE(tile.row >= 0 && tile.row + tile.rows <= result.rows);
    REQUIRE(tile.column >= 0 && tile.column + tile.columns <= result.columns);
    for (i64 r = 0; r < tile.rows; r++)
      for (i64 c = 0; c < tile.columns; c++) {
        i64 index = (tile.batch * result.rows + tile.row + r) * result.columns + tile.column + c;
        result.values[index] = tile.data[r * tile.stride + c];
        __atomic_fetch_add(result.writes + index, 1, __ATOMIC_RELAXED);
      }
  }

  template <class Reference>
  void compare(double tolerance, Reference reference) const {
    for (i64 i = 0; i < batch * rows * columns; i++) {
      REQUIRE(writes[i] == 1);
      double expected = reference(i / columns / rows, i / columns % rows, i % columns);
      REQUIRE(close_to(values[i], expected, tolerance));
    }
  }
};

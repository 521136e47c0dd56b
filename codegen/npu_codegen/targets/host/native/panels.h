// What the units for packed weights share. A matrix is [panel][depth][kPanel], and the left operand
// is read where it lies, a strip of rows at a time.
#pragma once

#include "packed.h"
#include "strips.h"

namespace npu {

static_assert(kColumnUnit % kPanel == 0);

// Panels of a matrix, from some depth on.
struct Panels {
  const char* data;
  i64 stride;  // bytes
};

// The panels first, first + step, and so on.
struct Spread {
  i64 first, step, count;
};

// Some rows times some panels, all small enough to stay in cache.
struct Product {
  const float* left;
  i64 left_stride, depth, count;
  Panels panels;
  float* sums;
  i64 sums_stride;
  bool accumulate;
  // Fetched meanwhile: `upcoming_bytes` of each of these panels, and the next rows.
  Panels upcoming;
  i64 upcoming_bytes;
  const float* upcoming_left;
};

struct Format {
  i64 step_bits, step_elements;  // of one column
  void (*pack_panel)(const Unpacked& from, i64 matrix, i64 panel, char* to);
  void (*multiply_strip)(const Product& product, i64 rows);
  // Writes a panel as the strips read it. Null if it is stored like that.
  void (*expand)(const Weights& weights, i64 panel, i64 first, i64 depth, float* to);
  // One row times a few whole panels, straight from storage. May be null.
  void (*multiply_row)(const Weights& weights, Spread panels, const float* row, float* sums);
  // If not null, `multiply_row` takes a row that has gone through this, at most twice as long.
  // It returns false for a row that has to go the usual way.
  bool (*prepare_row)(const Weights& weights, const float* row, float* to);
};

void multiply_float_strip(const Product& product, i64 rows);

NPU_INLINE i64 panel_bytes(i64 depth, i64 step_bits) {
  return round_up(depth, kDepthUnit) * kPanel * step_bits / 8;
}

NPU_INLINE i64 matrix_bytes(i64 depth, i64 columns, i64 step_bits) {
  return panel_bytes(depth, step_bits) * (round_up(columns, kColumnUnit) / kPanel);
}

NPU_INLINE Panels panels_of(const Weights& weights, i64 panel, i64 depth) {
  i64 bits = weights.format.step_bits, stride = panel_bytes(weights.depth, bits);
  return {static_cast<const char*>(weights.data) + panel * stride + depth * kPanel * bits / 8,
          stride};
}

// A single row is multiplied by several distant panels at once. The processor's own prefetcher
// reads a few long runs of memory a fifth faster than it reads one, with or without prefetch
// instructions.
constexpr int kRowPanels = 4;

// Calls `visit(first, count)` for each strip. After the tall ones, they are of nearly equal height.
template <class Visit>
NPU_INLINE void for_each_strip(i64 rows, i64 stride, Visit visit) {
  const i64 tall = tall_rows(rows, stride), strips = greater<i64>(1, ceil_div(rows - tall, kStrip));
  i64 height = (rows - tall) / strips, taller = (rows - tall) % strips;
  for (i64 first = 0; first < rows;) {
    const i64 count = first < tall ? kTallStrip : height + (taller-- > 0);
    visit(first, count);
    first += count;
  }
}

// Copies depth [first, first + depth) of the window at an output position, padding included.
void gather_window(const Image& image, i64 batch, i64 y, i64 x, i64 first, i64 depth, float* to);

template <int kFirst, int kEnd>
NPU_INLINE void fetch_lines(const char* start) {
  NPU_UNROLL
  for (int line = kFirst; line < kEnd; line++) __builtin_prefetch(start + line * kLineBytes, 0, 2);
}

template <class Arithmetic, int kRows>
__attribute__((noinline)) void multiply_rows(const Product& product) {
  using Sum = typename Arithmetic::Sum;
  constexpr i64 kSteps = 8;
  // Half of the lines that a turn reads, so that two strips can fetch all that they will need.
  constexpr i64 kFetchLines = kLanes == 16 ? 8 : 4;
  const i64 stride = product.left_stride, turns = product.depth / kSteps;
  const i64 fetch_step =
      lesser(ceil_div(product.upcoming_bytes, greater<i64>(turns, 1)), kFetchLines * kLineBytes);
  for (i64 panel = 0; panel < product.count; panel++) {
    StripReader<kRows> left(product.left, stride);
    auto* right =
        reinterpret_cast<const float*>(product.panels.data + panel * product.panels.stride);
    const char* upcoming = product.upcoming.data + panel * product.upcoming.stride;
    const float* next_rows = product.upcoming_left + 2 * panel % greater(kRows, kStrip) * stride;
    Sum sums[kRows][kPanelVectors] = {};
    for (i64 turn = turns; turn > 0; turn--) {
      __builtin_prefetch(upcoming, 0, 2);
      __builtin_prefetch(next_rows, 0, 2);
      NPU_UNROLL
      for (int k = 0; k < kSteps; k++) {
        if (k == kSteps / 2) {
          __builtin_prefetch(next_rows + stride, 0, 2);
          if (fetch_step > kLineBytes) fetch_lines<1, 4>(upcoming);
        }
        if (k == kSteps - 2 && fetch_step > 4 * kLineBytes) fetch_lines<4, kFetchLines>(upcoming);
        left.template add_outer_product<Arithmetic>(sums, k, right + k * kPanel);
      }
      left.move(kSteps), advance(next_rows, kSteps);
      advance(right, kSteps * kPanel), advance(upcoming, fetch_step);
    }
    for (i64 k = product.depth % kSteps; k > 0; k--) {
      left.template add_outer_product<Arithmetic>(sums, 0, right);
      left.move(1), advance(right, kPanel);
    }
    const i64 sums_stride = product.sums_stride;
    const bool accumulate = product.accumulate;
    float* to = product.sums + panel * kPanel;
    NPU_UNROLL
    for (int i = 0; i < kRows; i++, advance(to, sums_stride)) {
      NPU_UNROLL
      for (int j = 0; j < kPanelVectors; j++) {
        Vec sum = Arithmetic::to_float(sums[i][j]);
        store(to + j * kLanes, accumulate ? sum + load(to + j * kLanes) : sum);
      }
    }
  }
}

template <class Arithmetic, int kRows = kTallStrip>
void multiply_strip(const Product& product, i64 rows) {
  if (rows == kRows) return multiply_rows<Arithmetic, kRows>(product);
  if constexpr (kRows > 1)
    multiply_strip<Arithmetic, (kRows > kStrip ? kStrip : kRows - 1)>(product, rows);
}

// Elements of type T, `kRun` steps of the source's depth to a step of the panel's.
template <class T, int kRun = 1>
void pack_elements(const Unpacked& from, i64 matrix, i64 panel, char* to) {
  const i64 depth = from.sizes[1], depth_stride = from.strides[1], stride = from.strides[2];
  const i64 columns = lesser(kPanel, from.sizes[2] - panel * kPanel);
  const T* source =
      static_cast<const T*>(from.data) + matrix * from.strides[0] + panel * kPanel * stride;
  T* target = reinterpret_cast<T*>(to);
  for (i64 k = 0; k < depth; k++)
    for (i64 column = 0; column < kPanel; column++)
      target[(k / kRun * kPanel + column) * kRun + k % kRun] =
          column < columns ? source[k * depth_stride + column * stride] : T{};
}

template <class Kernel>
void multiply_row(const Weights& weights, Spread panels, const float* row, float* sums) {
  if (panels.count == kRowPanels)
    return Kernel::template run<kRowPanels>(weights, panels, row, sums);
  if (panels.count == kRowPanels - 1)
    return Kernel::template run<kRowPanels - 1>(weights, panels, row, sums);
  for (; panels.count > 0; panels.count--, panels.first += panels.step, sums += kPanel)
    Kernel::template run<1>(weights, panels, row, sums);
}

NPU_INLINE Panels panels_of(const Weights& weights, Spread spread) {
  const Panels adjacent = panels_of(weights, spread.first, 0);
  return {adjacent.data, adjacent.stride * spread.step};
}

// Adds a row's elements from `first` to `end` times those of some panels, of elements of type T.
// `widen(from, vector)` loads one of their vectors.
template <class T, int kVectors, class Widen>
NPU_INLINE void add_row_product(Panels panels, const float* row, i64 first, i64 end, Widen widen,
                                Vec (&sums)[kVectors]) {
  for (i64 k = first; k < end; k++) {
    const Vec element = splat(row[k]);
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++) {
      auto* panel = reinterpret_cast<const T*>(panels.data + v / kPanelVectors * panels.stride);
      add_product(sums[v], element, widen(panel + k * kPanel + v % kPanelVectors * kLanes, v));
    }
  }
}

template <class T>
struct FloatRow {
  template <int kCount>
  static void run(const Weights& weights, Spread panels, const float* row, float* to) {
    // In runs, so that a long sum rounds no worse than it does in blocks.
    constexpr i64 kRun = 512;
    for (i64 first = 0; first < weights.depth; first += kRun) {
      Vec sums[kCount * kPanelVectors] = {};
      add_row_product<T>(
          panels_of(weights, panels), row, first, lesser(first + kRun, weights.depth),
          [](const T* from, int) { return load_widened(from); }, sums);
      NPU_UNROLL
      for (int v = 0; v < kCount * kPanelVectors; v++)
        store(to + v * kLanes, first ? load(to + v * kLanes) + sums[v] : sums[v]);
    }
  }
};

}  // namespace npu

// What the units for packed weights share. A matrix is [panel][depth][kPanel], and the left operand
// is read where it lies, a strip of rows at a time.
#pragma once

#include "packed.h"
#include "strips.h"
#include "units.h"

namespace npu {

static_assert(kColumnUnit % kPanel == 0);

// The panels first, first + step, and so on.
struct Spread {
  i64 first, step, count;
};

struct Format {
  i64 step_bits, step_elements;  // of one column
  void (*pack_panel)(const Unpacked& from, i64 matrix, i64 panel, char* to);
  const Unit* units;  // a list of unit_table.h
  // Writes a panel as the strips read it. Null if it is stored like that.
  void (*expand)(const Weights& weights, i64 panel, i64 first, i64 depth, float* to);
  // One row times a few whole panels, straight from storage. May be null.
  void (*multiply_row)(const Weights& weights, Spread panels, const float* row, float* sums);
  // If not null, `multiply_row` takes a row that has gone through this, at most twice as long.
  // It returns false for a row that has to go the usual way.
  bool (*prepare_row)(const Weights& weights, const float* row, float* to);
  // Writes `count` words of the left operand as floats, for a unit that widens.
  void (*widen)(const float* words, i64 count, float* to);
  // Whether `multiply_row` wants its panels side by side. With scales that are a second run of
  // memory for each, distant panels would be more runs than the processor can fetch.
  bool reads_adjacent_panels;
  // If not null, the left operand is floats, and this turns each two of them into a word.
  void (*narrow)(const float* floats, i64 count, float* to);
};

// The table's row for float32, which is built once for all formats.
void multiply_float_strip(const Product& product, i64 rows);
constexpr Unit kFloatUnits[] = {
    {multiply_float_strip, kVectorBlocking, false, nullptr, nullptr, /*finishes=*/true}};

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
// A single row is summed in runs, so that a long sum rounds no worse than it does in blocks.
constexpr i64 kSumRun = 512;
constexpr i64 kIntegerRun = 4096;  // steps whose sum can't overflow

// Copies depth [first, first + depth) of the window at an output position, padding included.
void gather_window(const Image& image, i64 batch, i64 y, i64 x, i64 first, i64 depth, float* to);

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

// Vector `v` of some panels of T, counted across them, at depth `k`.
template <class T>
NPU_INLINE const T* vector_at(Panels panels, i64 k, int v) {
  auto* panel = reinterpret_cast<const T*>(panels.data + v / kPanelVectors * panels.stride);
  return panel + k * kPanel + v % kPanelVectors * kLanes;
}

// `add_run(first, end, sums)` adds a row's product with kCount panels, over those steps of depth.
template <class Sum, int kCount, class AddRun>
NPU_INLINE void sum_in_runs(i64 depth, i64 run, AddRun add_run, float* to) {
  for (i64 first = 0; first < depth; first += run) {
    Sum sums[kCount * kPanelVectors] = {};
    add_run(first, lesser(first + run, depth), sums);
    NPU_UNROLL
    for (int v = 0; v < kCount * kPanelVectors; v++)
      store(to + v * kLanes, first ? load(to + v * kLanes) + to_float(sums[v]) : to_float(sums[v]));
  }
}

// Adds a row's elements from `first` to `end` times those of some panels, of elements of type T.
// `widen(from, vector)` loads one of their vectors.
template <class T, int kVectors, class Widen>
NPU_INLINE void add_row_product(Panels panels, const float* row, i64 first, i64 end, Widen widen,
                                Vec (&sums)[kVectors]) {
  for (i64 k = first; k < end; k++) {
    const Vec element = splat(row[k]);
    NPU_UNROLL
    for (int v = 0; v < kVectors; v++)
      add_product(sums[v], element, widen(vector_at<T>(panels, k, v), v));
  }
}

template <class T>
struct FloatRow {
  template <int kCount>
  static void run(const Weights& weights, Spread panels, const float* row, float* to) {
    const auto add_run = [&](i64 first, i64 end, auto& sums) __attribute__((always_inline)) {
      const auto widen = [](const T* from, int) { return load_widened(from); };
      add_row_product<T>(panels_of(weights, panels), row, first, end, widen, sums);
    };
    sum_in_runs<Vec, kCount>(weights.depth, kSumRun, add_run, to);
  }
};

}  // namespace npu

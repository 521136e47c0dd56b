// Part of checks.cpp: products of halves and of integers, which a matrix unit may take. Values are
// such that every sum is exact in any order, so results must be equal.
#pragma once

#include "packed_checks.h"

namespace {

// Mostly near the edges of tiles.
i64 some_edge(i64 limit) {
  return one_in(3) ? between(1, limit)
                   : greater<i64>(1, 16 * between(0, limit / 16) + between(-1, 2));
}

// Nothing that earlier kernels or other libraries left behind may matter.
Context& stale_context() {
  Context& context = some_context();
  if (one_in(16)) memset(context.scratch, 0xff, context.threads * kScratchBytes);
#if NPU_X86_MODEL && NPU_AMX
  if (one_in(4)) x86::configure_otherwise();
#endif
  return context;
}

// [rows][stride] between guard pages. What lies between the rows stays all ones, which is NaN.
template <class T>
struct Rows : Guarded {
  i64 stride;

  template <class Make>
  Rows(i64 rows, i64 columns, i64 gap, Make make)
      : Guarded(greater<i64>(0, rows * (columns + gap) - gap) * sizeof(T)), stride(columns + gap) {
    for (i64 row = 0; row < rows; row++)
      for (i64 column = 0; column < columns; column++) at(row, column) = make();
  }
  T& at(i64 row, i64 column) const { return reinterpret_cast<T*>(data)[row * stride + column]; }
};

float some_special() { return one_in(3) ? NAN : one_in(2) ? INFINITY : -INFINITY; }

// A pair of types: how they are packed, and their values.
template <class Half, Half (*kRound)(float), const Format& kPacked>
struct Halves {
  using Left = Half;
  using Right = Half;
  static constexpr const Format& kFormat = kPacked;
  static constexpr i64 kPerWord = 2, kBits = 32;
  static Half left() { return kRound(between(-16, 16) / 8.0f); }
  static Half right() { return left(); }
  static double value(Half x) { return widen(x); }
  static void poison(Half& x) { x = kRound(some_special()); }
  static u8 filler() { return 0; }
};

template <class Input, int kLow, int kWeights, const Format& kPacked>
struct Integers {
  using Left = Input;
  using Right = i8;
  static constexpr const Format& kFormat = kPacked;
  static constexpr i64 kPerWord = 4 / sizeof(Input), kBits = 8 * kPerWord;
  static Input left() { return one_in(4) ? 255 : between(kLow, 255); }
  static i8 right() {
    return one_in(8) ? -kWeights : one_in(7) ? kWeights - 1 : between(-kWeights, kWeights - 1);
  }
  static double value(int x) { return x; }
  template <class T>
  static void poison(T&) {}
  static u8 filler() { return sizeof(Input) == 1 ? between(0, 255) : 0; }
};

// A matrix of `side` by `side` windows over images, or with a side of 0, a plain one.
template <class Types>
void check_packed_types(i64 m, i64 n, i64 words, i64 side) {
  DESCRIBE("%s, m %ld, n %ld, %ld words, side %ld", __PRETTY_FUNCTION__ + 44, long(m), long(n),
           long(words), long(side));
  const i64 channels = words * Types::kPerWord, taps = side ? side * side : 1, k = taps * channels;
  const i64 width = side ? between(1, 9) : 1, height = ceil_div(m, width), padding = side / 2;
  const i64 gap = one_in(2) ? 0 : one_in(8) ? -words & 511 : between(1, 17), rows = height * width;
  Rows<typename Types::Left> a(rows, channels, gap * Types::kPerWord, Types::left);
  Rows<typename Types::Right> b(k, n, 0, Types::right);
  if (one_in(3)) Types::poison(a.at(between(0, rows - 1), one_in(2) ? 0 : channels - 1));
  if (one_in(3)) Types::poison(b.at(one_in(2) ? between(0, k - 1) : k - 1, between(0, n - 1)));
  Packed packed(Types::kFormat, Types::kBits, b.data, 1, k, n, Types::kPerWord);
  const bool has_offset = &Types::kFormat == &kOffsetUint8Input;
  const float offset = !has_offset ? 0 : one_in(2) ? 128 * between(0, 1) : between(0, 128);
  const Weights weights = {
      Types::kFormat, taps * words, n, packed.data, 0, nullptr, has_offset ? &offset : nullptr};
  const i64 stride = words + gap;
  const Image image = {reinterpret_cast<float*>(a.data),
                       1,
                       words,
                       0,
                       {height, width},
                       {width * stride, stride},
                       {height, width},
                       {side, side},
                       {1, 1},
                       {padding, padding},
                       {1, 1},
                       Types::filler()};
  Result result(1, rows, n);
  if (side) packed_convolution(stale_context(), image, weights, result.epilogue());
  if (!side) packed_matmul(stale_context(), a.data, rows, stride, weights, result.epilogue());
  result.compare(0, [&](i64, i64 row, i64 column) {
    double sum = 0;
    for (i64 tap = 0; tap < taps; tap++) {
      const u64 y = row / width + (side ? tap / side - padding : 0);
      const u64 x = row % width + (side ? tap % side - padding : 0);
      const bool inside = y < u64(height) && x < u64(width);
      for (i64 c = 0; c < channels; c++)
        sum += ((inside ? Types::value(a.at(y * width + x, c)) : image.filler) - offset) *
               Types::value(b.at(tap * channels + c, column));
    }
    return sum;
  });
}

template <class Types>
void check_types(int count) {
  for (int i = 0; i < count; i++) {
    check_packed_types<Types>(one_in(8) ? between(1, 2) : some_edge(70), some_edge(70),
                              some_edge(50), 0);
    if (i % 4 == 0)
      check_packed_types<Types>(some_edge(50), some_edge(40), between(1, 18), between(1, 3));
  }
  // Several blocks of depth, of rows and of columns.
  const i64 large[][3] = {
      {35, 33, 1100}, {600, 20, 18}, {18, 1100, 20}, {17, 260, 270}, {1, 70, 1100}};
  for (const i64* sizes : large) check_packed_types<Types>(sizes[0], sizes[1], sizes[2], 0);
  check_packed_types<Types>(40, 20, 130, 3);
}

void check_integer_winograd(i64 batch, i64 height, i64 width, i64 channels, i64 filters) {
  using Bytes = Integers<u8, 0, 128, kInt16Points>;
  DESCRIBE("Winograd, %ld x %ld, %ld to %ld", long(height), long(width), long(channels),
           long(filters));
  const i64 padding = between(0, 2), words = channels / 4;
  const i64 down = height + 2 * padding - 2, across = width + 2 * padding - 2;
  Rows<u8> a(batch * height * width, channels, 0, Bytes::left);
  Rows<i8> b(9 * channels, filters, 0, Bytes::right);
  const int line[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};  // as in weights/bytes.py
  const auto points = filled<i16>(16 * channels * filters, [&](i64 i) {
    int sum = 0;
    for (i64 tap = 0, point = i / filters / channels; tap < 9; tap++)
      sum += line[point / 4][tap / 3] * line[point % 4][tap % 3] *
             b.at(tap * channels + i / filters % channels, i % filters);
    return sum;
  });
  Packed packed(kInt16Points, 32, points.data(), 16, channels, filters, 2);
  const float offset = one_in(2) ? 0 : between(0, 128);
  const Image image = {reinterpret_cast<float*>(a.data),
                       batch,
                       words,
                       height * width * words,
                       {height, width},
                       {width * words, words},
                       {down, across},
                       {3, 3},
                       {1, 1},
                       {padding, padding},
                       {1, 1},
                       Bytes::filler()};
  Result result(1, batch * down * across, filters);
  packed_integer_winograd(
      stale_context(), image,
      {kInt16Points, 9 * words, filters, packed.data, 0, nullptr, offset ? &offset : nullptr},
      result.epilogue());
  result.compare(0, [&](i64, i64 row, i64 filter) {
    double sum = 0;
    for (i64 tap = 0; tap < 9; tap++) {
      const u64 y = row / across % down + tap / 3 - padding, x = row % across + tap % 3 - padding;
      const bool inside = y < u64(height) && x < u64(width);
      for (i64 c = 0; c < channels; c++)
        sum += ((inside ? a.at((row / across / down * height + y) * width + x, c) : image.filler) -
                offset) *
               b.at(tap * channels + c, filter);
    }
    return sum;
  });
}

// Operands that are not packed ahead, in any layout.
void check_pairs(i64 batch, i64 m, i64 n, i64 k, Order a_order, Order b_order) {
  DESCRIBE("pairs, batch %ld, m %ld, n %ld, k %ld", long(batch), long(m), long(n), long(k));
  Operand a({1, 1, batch, m, k}, a_order, Element::bf16),
      b({1, 1, batch, k, n}, b_order, Element::bf16);
  auto matrix = [](const Operand& x) {
    bf16* values = reinterpret_cast<bf16*>(x.memory.data);
    for (i64 i = 0; i < x.span; i++) values[i] = to_bf16(between(-16, 16) / 8.0f);
    if (x.span && one_in(3)) values[between(0, x.span - 1)] = to_bf16(some_special());
    return Matrix{x.data, x.element, x.strides[2], x.strides[3], x.strides[4]};
  };
  Result result(batch, m, n);
  matmul(stale_context(), {batch, m, n, k, matrix(a), matrix(b), &kBfloat16Pairs},
         result.epilogue());
  result.compare(0, [&](i64 index, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0; i < k; i++) sum += a.at(0, 0, index, row, i) * b.at(0, 0, index, i, column);
    return sum;
  });
}

// With the model, that the best unit ran.
#if NPU_X86_MODEL
void require_reached(x86::Kind tile, x86::Kind vector) {
  DESCRIBE("units %d and %d", tile, vector);
  const bool has_tiles = NPU_AMX && !getenv("DENY_TILES") && tile != vector;
  if (NPU_AMX || vector != x86::kVectorHalves) REQUIRE(x86::has_run[has_tiles ? tile : vector]);
  if (has_tiles && vector == x86::kVectorHalves) REQUIRE(!x86::has_run[vector]);
  memset(x86::has_run, 0, sizeof x86::has_run);
}
#define REACHED(tile, vector) require_reached(x86::tile, x86::vector)
#else
#define REACHED(tile, vector)
#endif

void check_units() {
  check_types<Halves<bf16, to_bf16, kBfloat16Input>>(120);
  REACHED(kTileHalves, kVectorHalves);
  check_types<Halves<f16, to_f16, kFloat16Input>>(30);
  check_types<Integers<u8, 0, 128, kFullUint8Input>>(80);
  REACHED(kTileBytes, kVectorBytes);
  check_types<Integers<u8, 0, 64, kUint8Input>>(20);
  REACHED(kTileBytes, kVectorBytes);
  check_types<Integers<u8, 0, 128, kOffsetUint8Input>>(60);
  check_types<Integers<i16, -255, 128, kInt16Input>>(20);
  for (int i = 0; i < 12; i++)
    check_integer_winograd(between(1, 2), between(3, 9), between(3, 20), 4 * between(8, 13),
                           some_edge(70));
  check_integer_winograd(1, 3, 130, 32, 3);
  REACHED(kVectorShorts, kVectorShorts);
  for (int i = 0; i < 150; i++)
    check_pairs(between(1, 2), some_edge(70), some_edge(70), one_in(30) ? 0 : some_edge(100),
                some_order(), some_order());
  const i64 large[][3] = {
      {35, 40, 2101}, {400, 40, 34}, {20, 1100, 40}, {150, 300, 34}, {100, 17, 9000}};
  for (auto [m, n, k] : large)
    for (int i = 0; i < 2; i++) check_pairs(1, m, n, k, some_order(), some_order());
  REACHED(kTileHalves, kVectorHalves);
}

}  // namespace

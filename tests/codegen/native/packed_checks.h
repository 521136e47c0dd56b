// Part of checks.cpp: the kernels of packed.h.
#pragma once

#include <vector>

#include "harness.h"
#include "packed.h"
#include "x86_instructions.h"

namespace {

// A packed matrix between guard pages, with no more room than packed.h promises.
struct Packed : Guarded {
  Packed(const Format& format, i64 bits, const void* data, i64 count, i64 rows, i64 columns,
         i64 per_step = 1)
      : Guarded(count * ceil_div(rows / per_step, kDepthUnit) * kDepthUnit *
                ceil_div(columns, kColumnUnit) * kColumnUnit * bits / 8) {
    pack(some_context(), format, {data, {count, rows, columns}, {rows * columns, columns, 1}},
         this->data);
  }
  const float* floats() const { return reinterpret_cast<const float*>(data); }
};

template <class T, class Make>
std::vector<T> filled(i64 count, Make make) {
  std::vector<T> values(count);
  for (i64 i = 0; i < count; i++) values[i] = make(i);
  return values;
}

// Half of the time, this has the kernel apply some `Finish`.
struct FinishedResult {
  Result plain;
  const bool finishes = one_in(2);
  const i64 stride = plain.columns + between(0, 2);
  Operand target{{1, 1, 1, plain.rows, stride}, Order::row_major};
  Operand bias{{1, 1, 1, 1, plain.columns}, Order::row_major};
  Operand addend{{1, 1, 1, plain.rows, plain.columns}, Order::row_major};
  const Finish finish = {target.data,
                         stride,
                         one_in(2) ? bias.data : nullptr,
                         one_in(2) ? addend.data : nullptr,
                         plain.columns,
                         one_in(3),
                         -1.5f,
                         one_in(3),
                         2};
  static constexpr float kUnwritten = 12345;

  FinishedResult(i64 rows, i64 columns) : plain(1, rows, columns) {
    for (i64 i = 0; i < target.span; i++) target.data[i] = kUnwritten;
  }

  Epilogue epilogue() const { return finishes ? finishing(finish) : plain.epilogue(); }

  template <class Reference>
  void compare(double tolerance, Reference reference) const {
    if (!finishes) return plain.compare(tolerance, reference);
    for (i64 row = 0; row < plain.rows; row++)
      for (i64 column = 0; column < stride; column++) {
        const float actual = target.data[row * stride + column];
        if (column >= plain.columns) {
          REQUIRE(actual == kUnwritten);
          continue;
        }
        double expected = reference(0, row, column);
        const double rounding = isfinite(expected) ? 0x1p-23 * (fabs(expected) + 2) : 0;
        if (finish.bias) expected += bias.data[column];
        if (finish.addend) expected += addend.data[row * plain.columns + column];
        if (finish.has_low && expected < finish.low) expected = finish.low;
        if (finish.has_high && expected > finish.high) expected = finish.high;
        REQUIRE(close_to(actual, expected, tolerance + rounding));
      }
  }
};

template <class Reference>
void compare_product(const void* left, i64 m, i64 stride, const Weights& weights, double tolerance,
                     Reference reference) {
  FinishedResult result(m, weights.columns);
  packed_matmul(some_context(), left, m, stride, weights, result.epilogue());
  result.compare(tolerance, reference);
}

void check_float_weights(i64 m, i64 n, i64 k) {
  DESCRIBE("floats, m %ld, n %ld, k %ld", long(m), long(n), long(k));
  const i64 kind = between(0, 2), gap = between(0, 3);
  Operand a({1, 1, 1, m, k + gap}, Order::row_major);
  Operand b({1, 1, 1, k, n}, Order::row_major, static_cast<Element>(kind));
  const Format& format = kind == 0 ? kFloat32 : kind == 1 ? kFloat16 : kBfloat16;
  Packed packed(format, kind ? 16 : 32, b.data, 1, k, n);
  compare_product(a.data, m, k + gap, {format, k, n, packed.data}, 1e-7 * k,
                  [&](i64, i64 row, i64 column) {
                    double sum = 0;
                    for (i64 i = 0; i < k; i++)
                      sum += a.at(0, 0, 0, row, i) * b.at(0, 0, 0, i, column);
                    return sum;
                  });
}

void check_integer_weights(i64 m, i64 n, i64 groups, i64 group) {
  const bool nibbles = group % 8 == 0 && !one_in(3), centred = one_in(2);
  const i64 k = groups * group, limit = nibbles ? 8 : 128;
  DESCRIBE("integers below %ld, m %ld, n %ld, %ld groups of %ld", long(limit), long(m), long(n),
           long(groups), long(group));
  Operand a({1, 1, 1, m, k}, Order::row_major);
  if (one_in(4)) a.poison(one_in(2) ? NAN : INFINITY);
  auto integer = [&](i64) { return between(-limit, limit - 1); };
  auto values = filled<i8>(k * n, integer);
  auto zeros = filled<float>(groups * n, [&](i64 i) { return centred ? integer(i) : 0; });
  auto scales = filled<float>(groups * n, [&](i64) { return between(1, 8) / 8.0 / limit; });
  const Format& format = nibbles ? kInt4 : kInt8;
  Packed packed(format, nibbles ? 4 : 8, values.data(), 1, k, n);
  Packed packed_scales(kFloat32, 32, scales.data(), 1, groups, n);
  Packed packed_zeros(kFloat32, 32, zeros.data(), 1, groups, n);
  const Weights weights = {format,
                           k,
                           n,
                           packed.data,
                           group,
                           packed_scales.floats(),
                           centred ? packed_zeros.floats() : nullptr};
  compare_product(a.data, m, k, weights, 2e-7 * k, [&](i64, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0, at; i < k; i++) {
      at = i / group * n + column;
      sum += a.at(0, 0, 0, row, i) * (values[i * n + column] - zeros[at]) * scales[at];
    }
    return sum;
  });
}

// Integers with a scale for each group of their rows, and no zeros.
struct Quantized {
  Packed integers, scales;
  const Weights weights;

  Quantized(const Format& format, const std::vector<i8>& values, const std::vector<float>& factors,
            i64 groups, i64 group, i64 n)
      : integers(format, &format == &kInt4 ? 4 : 8, values.data(), 1, groups * group, n),
        scales(kFloat32, 32, factors.data(), 1, groups, n),
        weights{format, groups * group, n, integers.data, group, scales.floats()} {}
};

// Rows of bfloat16 of any size, some with outliers whose weights are zero.
void check_rounded_rows(i64 m, i64 n, i64 groups, i64 group) {
  const bool nibbles = one_in(2), extreme = one_in(8);
  const i64 k = groups * group, limit = nibbles ? 8 : 128, outlier = between(0, k - 1);
  DESCRIBE("halves by integers below %ld, m %ld, n %ld, %ld groups of %ld", long(limit), long(m),
           long(n), long(groups), long(group));
  auto sizes = filled<float>(m, [](i64) { return ldexpf(1, one_in(4) ? between(-110, 80) : 0); });
  auto a = filled<float>(m * k, [&](i64 i) {
    if (extreme) return -sizes[i / k] * 255 / 256;
    if (i % k == outlier) return one_in(40) ? NAN : ldexpf(sizes[i / k], between(0, 30));
    return widen(to_bf16(sizes[i / k] * some_value() * some_value()));
  });
  auto values = filled<i8>(k * n, [&](i64 i) {
    return extreme ? -limit : i / n == outlier ? 0 : between(-limit, limit - 1);
  });
  auto scales = filled<float>(groups * n, [&](i64) { return between(-8, 8) / 8.0 / limit; });
  const Quantized packed(nibbles ? kInt4 : kInt8, values, scales, groups, group, n);
  Result result(1, m, n);
  packed_matmul_of_halves(some_context(), a.data(), m, k, packed.weights, result.epilogue());
  for (i64 i = 0; i < m * n; i++) result.values[i] /= sizes[i / n];
  result.compare(3e-3 + 2e-6 * k, [&](i64, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0; i < k; i++)
      sum += double(a[row * k + i]) * values[i * n + column] * scales[i / group * n + column];
    return sum / sizes[row];
  });
}

// With a unit for bfloat16, each weight must be rounded to that type just as PyTorch rounds it.
void check_rounded_weights(i64 m, i64 n, i64 groups, i64 group) {
  const bool nibbles = one_in(2);
  const i64 k = groups * group, limit = nibbles ? 8 : 128, stride = k + between(0, 3);
  DESCRIBE("bfloat16 by integers below %ld, m %ld, n %ld, %ld groups of %ld", long(limit), long(m),
           long(n), long(groups), long(group));
  auto a = filled<float>(m * stride, [](i64) { return widen(to_bf16(some_value())); });
  auto values = filled<i8>(k * n, [&](i64) { return between(-limit, limit - 1); });
  auto scales = filled<float>(groups * n, [&](i64) { return some_value() / limit; });
  if (one_in(4)) scales[between(0, groups * n - 1)] = bit_cast<float>(0x7fffffff);
  const Quantized packed(nibbles ? kInt4 : kInt8, values, scales, groups, group, n);
  Result result(1, m, n);
  packed_matmul_of_bfloat16(some_context(), a.data(), m, stride, packed.weights, result.epilogue());
#if NPU_AVX512_BF16
  const bool rounds = true;
#else
  const bool rounds = false;
#endif
  result.compare(rounds ? 2e-7 * k : 3e-3 + 2e-6 * k, [&](i64, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0; i < k; i++) {
      const float weight = values[i * n + column] * scales[i / group * n + column];
      sum += double(a[row * stride + i]) * (rounds ? widen(to_bf16(weight)) : weight);
    }
    return sum;
  });
}

// An outlier makes a row go as floats. Equal terms all round the same way in one long sum.
void check_long_row_of_floats() {
  const i64 m = 3, n = 16, k = 16 << 10;
  DESCRIBE("equal terms beside an outlier, %ld deep", long(k));
  auto a = filled<float>(m * k, [&](i64 i) { return i % k ? 255.0f / 256 : 0x1p30f; });
  auto values = filled<i8>(k * n, [&](i64 i) { return i / n ? 127 - i % n : 0; });
  auto scales = filled<float>(n, [](i64) { return 1.0f / 128; });
  const Quantized packed(kInt8, values, scales, 1, k, n);
  Result result(1, m, n);
  packed_matmul_of_halves(some_context(), a.data(), m, k, packed.weights, result.epilogue());
  result.compare(
      2e-6 * k, [&](i64, i64, i64 column) { return (k - 1) * 255.0 / 256 * (127 - column) / 128; });
}

void check_int16_input(i64 m, i64 n, i64 words) {
  DESCRIBE("int16 input, m %ld, n %ld, %ld words", long(m), long(n), long(words));
  const i64 k = 2 * words;
  const bool centred = one_in(2), extreme = one_in(8);
  auto a = filled<i16>(m * k, [&](i64) { return extreme ? 255 : between(-255, 255); });
  auto values = filled<i8>(k * n, [&](i64) { return extreme ? -128 : between(-128, 127); });
  auto zeros = filled<float>(n, [&](i64) { return centred ? between(-128, 127) : 0; });
  Packed packed(kInt16Input, 16, values.data(), 1, k, n, 2),
      packed_zeros(kFloat32, 32, zeros.data(), 1, 1, n);
  const Weights weights = {
      kInt16Input, words, n, packed.data, k, nullptr, centred ? packed_zeros.floats() : nullptr};
  // Exact, but for the rounding of a sum to float32.
  compare_product(a.data(), m, words, weights, 0.02 * k, [&](i64, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0; i < k; i++) sum += a[row * k + i] * (values[i * n + column] - zeros[column]);
    return sum;
  });
}

void check_uint8_input(i64 m, i64 n, i64 words) {
  DESCRIBE("uint8 input, m %ld, n %ld, %ld words", long(m), long(n), long(words));
  const i64 k = 4 * words;
  const bool extreme = one_in(8);
  auto a = filled<u8>(m * k, [&](i64) { return extreme ? 255 : between(0, 255); });
  const bool full = one_in(2);
  const i64 low = full ? -128 : -64;
  const Format& format = full ? kFullUint8Input : kUint8Input;
  auto values = filled<i8>(k * n, [&](i64) { return extreme ? low : between(low, -1 - low); });
  Packed packed(format, 32, values.data(), 1, k, n, 4);
  compare_product(a.data(), m, words, {format, words, n, packed.data}, 0,
                  [&](i64, i64 row, i64 column) {
                    double sum = 0;
                    for (i64 i = 0; i < k; i++) sum += a[row * k + i] * values[i * n + column];
                    return sum;
                  });
}

void check_sampled(i64 batch, i64 m, i64 n, i64 k, i64 choices) {
  DESCRIBE("%ld samples of %ld, m %ld, k %ld", long(n), long(choices), long(m), long(k));
  Operand a({1, 1, batch, m, k}, Order::row_major), b({1, 1, choices, batch, k}, Order::row_major);
  if (one_in(2)) b.poison(one_in(2) ? NAN : INFINITY);
  const auto picks = filled<i64>(m * n, [&](i64) { return between(0, choices - 1); });
  Result result(batch, m, n);
  sampled_product(
      some_context(),
      {batch, m, n, k, a.data, b.data, picks.data(), {{m * k, k, 1}, {k, batch * k, 1}, {0, 1, m}}},
      result.epilogue());
  result.compare(1e-7 * k, [&](i64 h, i64 i, i64 j) {
    double sum = 0;
    for (i64 at = 0; at < k; at++)
      sum += a.at(0, 0, h, i, at) * b.at(0, 0, picks[j * m + i], h, at);
    return sum;
  });
}

void check_packed() {
  for (int i = 0; i < 30; i++)
    check_sampled(some_size(3), some_size(40), some_size(300), some_size(70), between(1, 400));
  auto rows = [] { return one_in(3) ? between(1, 3) : some_size(100); };
  for (int i = 0; i < 200; i++) {
    check_float_weights(rows(), between(1, 150), between(1, 200));
    check_integer_weights(rows(), between(1, 100), between(1, 5),
                          one_in(3) ? between(1, 40) : 8 * between(1, 5));
    check_rounded_rows(rows(), between(1, 150), between(1, 3), 32 * between(1, 3));
    check_int16_input(rows(), between(1, 100), between(1, 80));
    check_uint8_input(rows(), between(1, 100), between(1, 40));
  }
  const i64 large[][3] = {{1, 2100, 530}, {700, 40, 1100}, {20, 1700, 64}, {2, 3, 400008}};
  for (auto [m, n, k] : large) {
    check_float_weights(m, n, k);
    check_integer_weights(m, n, k / 8, 8);
    check_int16_input(m, n, lesser<i64>(k, 2000));
  }
  check_rounded_rows(620, 70, 5, 32), check_rounded_rows(60, 20, 1, 16 << 10);
  check_long_row_of_floats();
  for (int i = 0; i < 20; i++)
    check_rounded_weights(between(8, 70), between(1, 100), between(1, 4), 16 * between(1, 4));
  check_rounded_weights(600, 40, 3, 32), check_rounded_weights(33, 70, 50, 48);
  // A single row adds up so deep a product in several runs.
  check_int16_input(1, 150, 4200);
  check_uint8_input(2, 150, 4200);
}

enum class Kind { direct, winograd, product, max, sum };

// The filters' points, as passes/weights/winograd.py computes them.
std::vector<float> transform_filters(const Operand& weight, i64 size, i64 channels, i64 filters) {
  const double points[2][5] = {{0, 1, -1}, {0, 0.625, -0.625, 1.5, -1.5}};
  auto line = [&](i64 point, i64 tap) {
    return point == size + 1 ? tap == 2 : pow(points[size / 4][point], tap);
  };
  return filled<float>((size + 2) * (size + 2) * channels * filters, [&](i64 i) {
    double sum = 0;
    for (i64 tap = 0, point = i / filters / channels; tap < 9; tap++)
      sum += line(point / (size + 2), tap / 3) * line(point % (size + 2), tap % 3) *
             weight.at(0, tap / 3, tap % 3, i / filters % channels, i % filters);
    return sum;
  });
}

// `input` is [1, batch, height, width, channels].
Image image_of(const Operand& input, i64 channels, const Axis (&axes)[2]) {
  Image image = {input.data, input.sizes[1], channels, input.strides[1]};
  for (int i = 0; i < 2; i++) {
    auto [size, kernel, stride, padding, dilation, trailing] = axes[i];
    i64 room = size + padding + trailing - (kernel - 1) * dilation;
    image.input[i] = size, image.input_strides[i] = input.strides[2 + i];
    image.output[i] = room > 0 ? ceil_div(room, stride) : 0;
    image.kernel[i] = kernel, image.stride[i] = stride;
    image.padding[i] = padding, image.dilation[i] = dilation;
  }
  return image;
}

// Calls `visit(tap, y, x)` for the taps of one output that are not padding.
template <class Visit>
void for_each_tap(const Image& image, i64 row, Visit visit) {
  const auto [height, width] = image.output;
  for (i64 i = 0; i < image.kernel[0]; i++)
    for (i64 j = 0; j < image.kernel[1]; j++) {
      u64 y = row / width % height * image.stride[0] - image.padding[0] + i * image.dilation[0];
      u64 x = row % width * image.stride[1] - image.padding[1] + j * image.dilation[1];
      if (y < u64(image.input[0]) && x < u64(image.input[1])) visit(i * image.kernel[1] + j, y, x);
    }
}

// `channels` and `filters` are those of one group.
void check_groups(i64 batch, i64 groups, i64 channels, i64 filters, const Axis (&axes)[2]) {
  DESCRIBE("%ld groups of %ld to %ld, input %ld x %ld", long(groups), long(channels), long(filters),
           long(axes[0].input), long(axes[1].input));
  Operand input({1, batch, axes[0].input, axes[1].input, groups * channels}, some_order());
  if (one_in(4)) input.poison(one_in(2) ? NAN : INFINITY);
  const Image image = image_of(input, groups * channels, axes);
  const i64 depth = axes[0].kernel * axes[1].kernel * channels;
  const i64 pixels = image.output[0] * image.output[1];
  Operand weight({1, 1, groups, depth, filters}, Order::row_major);
  Packed packed(kFloat32, 32, weight.data, groups, depth, filters);
  FinishedResult result(batch * pixels, groups * filters);
  packed_direct(some_context(), image, input.strides[4], groups,
                {kFloat32, depth, filters, packed.data}, result.epilogue());
  result.compare(3e-7 * depth, [&](i64, i64 row, i64 column) {
    const i64 group = column / filters;
    double total = 0;
    for_each_tap(image, row, [&](i64 tap, i64 y, i64 x) {
      for (i64 c = 0; c < channels; c++)
        total += input.at(0, row / pixels, y, x, group * channels + c) *
                 weight.at(0, 0, group, tap * channels + c, column % filters);
    });
    return total;
  });
}

void check_image(Kind kind, i64 batch, i64 channels, i64 filters, const Axis (&axes)[2]) {
  DESCRIBE("kind %d, %ld to %ld, input %ld x %ld", int(kind), long(channels), long(filters),
           long(axes[0].input), long(axes[1].input));
  const bool dense = kind == Kind::direct || kind == Kind::winograd;
  const i64 depth = dense ? channels : 1, gap = one_in(3) ? between(1, 3) : 0;
  Operand input({1, batch, axes[0].input, axes[1].input, channels + gap}, Order::row_major);
  Operand weight({1, axes[0].kernel, axes[1].kernel, depth, filters}, Order::row_major);
  if (one_in(4)) input.poison(one_in(2) ? NAN : INFINITY);
  const Image image = image_of(input, channels, axes);
  const i64 height = image.output[0], width = image.output[1];
  const i64 terms = image.kernel[0] * image.kernel[1] * depth, size = one_in(2) ? 2 : 4;
  FinishedResult result(batch * height * width, filters);
  Packed packed(kFloat32, 32, weight.data, 1, terms, filters);
  const Weights weights = {kFloat32, terms, filters, packed.data};
  if (kind == Kind::winograd) {
    Packed points(kFloat32, 32, transform_filters(weight, size, channels, filters).data(),
                  (size + 2) * (size + 2), channels, filters);
    packed_winograd(some_context(), image, 1, weights, size, points.floats(), result.epilogue());
  }
  if (kind == Kind::direct) packed_convolution(some_context(), image, weights, result.epilogue());
  if (kind == Kind::product)
    channelwise_product(some_context(), image, weight.data, result.epilogue());
  if (kind == Kind::max) channelwise_max(some_context(), image, result.epilogue());
  if (kind == Kind::sum) channelwise_sum(some_context(), image, result.epilogue());

  result.compare(3e-7 * terms, [&](i64, i64 row, i64 filter) {
    double total = kind == Kind::max ? -INFINITY : 0;
    for_each_tap(image, row, [&](i64 tap, i64 y, i64 x) {
      for (i64 c = 0; c < depth; c++) {
        double value = input.at(0, row / width / height, y, x, dense ? c : filter);
        if (kind == Kind::max) {
          total = value > total || isnan(value) ? value : total;
        } else {
          total += kind == Kind::sum ? value : value * weight.at(0, 0, tap, c, filter);
        }
      }
    });
    return total;
  });
}

void check_images() {
  auto axis = [](i64 limit) {
    return Axis{between(1, limit), between(1, 7), between(1, 3),
                between(0, 3),     one_in(4) + 1, between(0, 3)};
  };
  for (int i = 0; i < 150; i++) {
    check_image(Kind::direct, some_size(2), between(1, 30), between(1, 40), {axis(12), axis(25)});
    for (Kind kind : (Kind[]){Kind::product, Kind::product, Kind::max, Kind::sum}) {
      i64 channels = between(kMinChannels, one_in(20) ? 1100 : 50);
      check_image(kind, some_size(2), channels, channels, {axis(9), axis(25)});
    }
  }
  for (int i = 0; i < 150; i++)
    check_groups(some_size(2), between(1, 3), between(1, 9),
                 one_in(2) ? 8 * between(1, 7) : some_size(110) + 1, {axis(12), axis(25)});
  check_groups(1, 2, 40, 48, {{1}, {300, 16, 1, 8}});                // several blocks of depth
  check_groups(1, 1, 600, 4, {{9, 3, 4, 4, 4}, {400, 3, 9, 1, 8}});  // too much to stage at once
  auto plain = [](i64 limit) { return Axis{between(3, limit), 3, 1, between(0, 2)}; };
  for (int i = 0; i < 40; i++)
    check_image(Kind::winograd, between(1, 2), between(kMinChannels, 50), between(1, 80),
                {plain(14), plain(30)});
  check_image(Kind::winograd, 1, kMaxWinogradChannels, 5, {plain(20), plain(20)});
  check_image(Kind::direct, 1, 300, 20, {{9, 3, 1, 1}, {9, 3, 1, 1}});
  check_image(Kind::direct, 1, 900, 1, {{4, 4}, {300, 4}});
  check_image(Kind::direct, 1, 1500, 100, {{4, 4}, {99, 4, 1, 1}});
}

}  // namespace

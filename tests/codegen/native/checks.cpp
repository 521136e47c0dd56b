// Compares each kernel with a naive reference. Run as `checks NAME`.
#include <pthread.h>

#include "harness.h"
#include "packed_checks.h"
#include "unit_checks.h"

namespace {

constexpr i64 kMaxThreads = 3;

struct Call {
  void (*body)(i64, i64, void*);
  void* closure;
  i64 index;
};

int threaded_for(i64 begin, i64 end, i64, void (*body)(i64, i64, void*), void* closure) {
  pthread_t threads[kMaxThreads];
  Call calls[kMaxThreads];
  auto start = [](void* argument) -> void* {
    Call& call = *static_cast<Call*>(argument);
    call.body(call.index, call.index + 1, call.closure);
    return nullptr;
  };
  for (i64 i = begin; i < end; i++) {
    calls[i] = {body, closure, i};
    pthread_create(threads + i, nullptr, start, calls + i);
  }
  for (i64 i = begin; i < end; i++) pthread_join(threads[i], nullptr);
  return 0;
}

int nested_for(i64 begin, i64 end, i64, void (*body)(i64, i64, void*), void* closure) {
  body(begin, end, closure);
  return 0;
}

void check_parallel() {
  for (int i = 0; i < 300; i++) {
    i64 items = some_size(5000), cycles = between(0, 1) << between(0, 30);
    DESCRIBE("%ld items, %ld cycles", long(items), long(cycles));
    Result result(1, 1, items);
    auto body = [](const void* closure, i64 item, i64 thread) {
      REQUIRE(thread < kMaxThreads);
      float value = item;
      Result::store(closure, {&value, 1, 0, 0, 1, item, 1});
    };
    parallel(some_context(), items, cycles, body, &result);
    result.compare(0, [](i64, i64, i64 item) { return item; });
  }
}

void check_product(i64 batch, i64 m, i64 n, i64 k, Order a_order, Order b_order, bool halves) {
  DESCRIBE("batch %ld, m %ld, n %ld, k %ld", long(batch), long(m), long(n), long(k));
  Operand a({1, 1, batch, m, k}, a_order, static_cast<Element>(between(0, 2 * halves)));
  Operand b({1, 1, batch, k, n}, b_order, static_cast<Element>(between(0, 2 * halves)));
  auto matrix = [](const Operand& x) {
    return Matrix{x.data, x.element, x.strides[2], x.strides[3], x.strides[4]};
  };
  Result result(batch, m, n);
  matmul(some_context(), {batch, m, n, k, matrix(a), matrix(b)}, result.epilogue());
  result.compare(1e-7 * k, [&](i64 index, i64 row, i64 column) {
    double sum = 0;
    for (i64 i = 0; i < k; i++) sum += a.at(0, 0, index, row, i) * b.at(0, 0, index, i, column);
    return sum;
  });
}

void check_matmul() {
  for (int i = 0; i < 600; i++)
    check_product(some_size(3), some_size(100), some_size(150), some_size(200), some_order(),
                  some_order(), one_in(3));
  const i64 large[][3] = {{1, 2100, 530},  {5, 1111, 77}, {49, 150, 3100}, {257, 400, 130},
                          {128, 2100, 20}, {3000, 2, 70}, {1, 1, 700001},  {18, 35, 30011},
                          {900, 1000, 3},  {33, 70001, 2}};
  for (auto [m, n, k] : large)
    for (Order order : (Order[]){Order::row_major, Order::last_two_swapped, Order::any})
      check_product(1, m, n, k, order == Order::any ? order : Order::row_major, order,
                    order == Order::any);
}

enum class Slide { convolution, depthwise, max, sum };

void check_slide(Slide kind, i64 batch, i64 groups, i64 group_channels, i64 group_filters,
                 const Axis (&axes)[3], Order order) {
  i64 channels = groups * group_channels, filters = groups * group_filters;
  DESCRIBE("kind %d, %ld groups of %ld to %ld, input %ld x %ld x %ld", int(kind), long(groups),
           long(group_channels), long(group_filters), long(axes[0].input), long(axes[1].input),
           long(axes[2].input));
  Operand input({batch, channels, axes[0].input, axes[1].input, axes[2].input}, order);
  Operand weight({filters, group_channels, axes[0].kernel, axes[1].kernel, axes[2].kernel},
                 Order::row_major);
  if (one_in(4)) input.poison(one_in(2) ? NAN : INFINITY);
  Window w = {input.data, batch, channels, input.strides[0], input.strides[1]};
  for (int i = 0; i < 3; i++) {
    auto [size, kernel, stride, padding, dilation, trailing] = axes[i];
    i64 room = size + padding + trailing - (kernel - 1) * dilation;
    w.input[i] = size, w.input_strides[i] = input.strides[2 + i];
    w.output[i] = room > 0 ? ceil_div(room, stride) : 0;
    w.kernel[i] = kernel, w.stride[i] = stride, w.padding[i] = padding, w.dilation[i] = dilation;
  }
  Result result(batch, filters, w.output[0] * w.output[1] * w.output[2]);
  Context& context = some_context();
  Epilogue epilogue = result.epilogue();
  if (kind == Slide::convolution) convolution(context, w, weight.data, filters, groups, epilogue);
  if (kind == Slide::depthwise) depthwise(context, w, weight.data, filters, epilogue);
  if (kind == Slide::max) window_max(context, w, epilogue);
  if (kind == Slide::sum) window_sum(context, w, epilogue);

  i64 terms = group_channels * w.kernel[0] * w.kernel[1] * w.kernel[2];
  result.compare(3e-7 * terms, [&](i64 image, i64 filter, i64 position) {
    i64 line = position / w.output[2];
    i64 place[3] = {line / w.output[1], line % w.output[1], position % w.output[2]};
    auto coordinate = [&](int axis, i64 tap) {
      i64 index = place[axis] * w.stride[axis] - w.padding[axis] + tap * w.dilation[axis];
      return index < w.input[axis] ? index : -1;
    };
    double total = kind == Slide::max ? -INFINITY : 0;
    for (i64 i = 0; i < w.kernel[0]; i++)
      for (i64 j = 0; j < w.kernel[1]; j++)
        for (i64 k = 0; k < w.kernel[2]; k++) {
          i64 z = coordinate(0, i), y = coordinate(1, j), x = coordinate(2, k);
          for (i64 c = 0; c < group_channels && z >= 0 && y >= 0 && x >= 0; c++) {
            double value = input.at(image, filter / group_filters * group_channels + c, z, y, x);
            if (kind == Slide::max) {
              total = value > total || isnan(value) ? value : total;
            } else {
              total += kind == Slide::sum ? value : value * weight.at(filter, c, i, j, k);
            }
          }
        }
    return total;
  });
}

void check_random_slide(Slide kind, i64 groups, i64 group_channels, i64 group_filters) {
  Axis axes[3];
  const i64 limits[3] = {5, 14, 50};
  bool pointwise = one_in(6);
  for (int i = between(0, 2); i < 3; i++) {
    axes[i] = {some_size(limits[i])};
    if (!pointwise)
      axes[i] = {axes[i].input, between(1, 4), between(1, 3),
                 between(0, 2), between(1, 2), between(0, 2)};
  }
  check_slide(kind, some_size(2), groups, group_channels, group_filters, axes,
              one_in(2) ? Order::row_major : some_order());
}

void check_convolution() {
  auto check = [](i64 channels, i64 filters, Axis height, Axis width) {
    check_slide(Slide::convolution, 1, 1, channels, filters, {{}, height, width}, Order::row_major);
  };
  for (int i = 0; i < 600; i++)
    check_random_slide(Slide::convolution, between(1, 3), some_size(20), some_size(30));
  check(3, 20, {75, 7, 2, 3}, {75, 7, 2, 3});
  check(400, 50, {7, 3, 1, 1}, {7, 3, 1, 1});
  check(300, 200, {14}, {14});
  check(3, 40, {56, 14, 14}, {70, 14, 14});
  check(2, 3, {}, {70000, 3, 2, 1});
  check(2, 2, {603, 600}, {604, 600});
}

// Shapes that take Winograd's way. Its transforms must not spread a NaN or an infinity.
void check_winograd() {
  auto check = [](i64 batch, i64 channels, i64 filters, i64 height, i64 width) {
    Axis rows = {height, 3, 1, between(0, 2)}, columns = {width, 3, 1, between(0, 2)};
    check_slide(Slide::convolution, batch, 1, channels, filters, {{}, rows, columns},
                Order::row_major);
  };
  for (int i = 0; i < 40; i++)
    check(between(1, 2), 16 * between(1, 5), between(20, 50), between(4, 24), between(4, 36));
  for (int i = 0; i < 4; i++) check(1, 256, 70, 7, 7);
  check(1, 128, 30, 28, 28);
  check(1, 16, 17, 9, 2040);
  check(1, 16, 17, 1500, 4);
  check(1, 2048, 20, 8, 8);
}

void check_window() {
  for (Slide kind : (Slide[]){Slide::depthwise, Slide::max, Slide::sum}) {
    for (int i = 0; i < 300; i++)
      check_random_slide(kind, between(1, 20), 1, kind == Slide::depthwise ? between(1, 3) : 1);
    check_slide(kind, 1, 3, 1, 1, {{}, {113, 3, 2, 1}, {211, 3, 2, 1}}, Order::row_major);
    check_slide(kind, 1, 2, 1, 1, {{}, {3, 2}, {9001, 5, 2, 2}}, Order::row_major);
    check_slide(kind, 1, 1, 1, 1, {{}, {1101, 1100}, {1102, 1100}}, Order::row_major);
    check_slide(kind, 1, 1, 1, 1, {{}, {1200, 2, 1, 0, 1190}, {1200, 2, 1, 0, 1190}}, Order::any);
  }
}

// As a sliding window, padding or a cache that is partly filled does.
void hide_outside_band(Operand& mask) {
  const i64 queries = mask.sizes[3], keys = mask.sizes[4], slope = between(0, 1);
  const i64 first = one_in(2) ? -queries : between(0, keys), end = between(0, keys);
  const float hidden = one_in(3) ? -0x1p127f : -INFINITY;
  for (i64 i = 0; i < mask.sizes[1] * mask.sizes[2] * queries * keys; i++) {
    const i64 key = i % keys, query = i / keys % queries, head = i / keys / queries;
    const i64 place = key - slope * query;
    // The reference takes no maximum, so each row keeps a key unless -inf hides it.
    const bool shown = (first <= place && place < end) || (key == 0 && hidden != -INFINITY);
    mask.data[mask.offset(0, head / mask.sizes[2], head % mask.sizes[2], query, key)] =
        shown ? 0 : hidden;
  }
  for (i64 i = 0; hidden != -INFINITY && mask.strides[4] == 0 && i < mask.span; i++)
    reinterpret_cast<float*>(mask.memory.data)[i] = 0;
}

void check_heads(i64 batch, i64 key_heads, i64 sharing, i64 queries, i64 keys, i64 depth,
                 i64 value_depth) {
  DESCRIBE("%ld queries, %ld keys, depths %ld and %ld", long(queries), long(keys), long(depth),
           long(value_depth));
  i64 heads = key_heads * sharing;
  auto order = [] { return one_in(2) ? Order::row_major : some_order(); };
  Operand query({1, batch, heads, queries, depth}, order());
  auto element = [] { return static_cast<Element>(one_in(2) ? 0 : between(1, 2)); };
  Operand key({1, batch, key_heads, keys, depth}, order(), element());
  Operand value({1, batch, key_heads, keys, value_depth}, order(), element());
  Operand mask({1, batch, heads, queries, keys}, order());
  Operand output({1, batch, heads, queries, value_depth}, order(), Element::f32, false);
  Operand logsumexp({1, batch, heads, queries, 1}, order(), Element::f32, false);
  bool masked = one_in(2), causal = one_in(3), wants_logsumexp = !one_in(4);
  if (one_in(2)) {
    for (i64 i = 0; i < mask.span / 4; i++) mask.poison(-INFINITY);
  } else {
    hide_outside_band(mask);
  }
  for (i64 i = 0; i < keys && mask.span; i++) mask.data[mask.offset(0, 0, 0, 0, i)] = -INFINITY;
  if (one_in(8)) query.poison(NAN);
  // These come through a mask. What a causal one does with them depends on the size of a block.
  if (!causal && one_in(4)) (one_in(2) ? key : value).poison(NAN);
  auto view = [](const Operand& x, bool present = true) {
    return Heads{present ? x.data : nullptr,
                 {x.strides[1], x.strides[2], x.strides[3], x.strides[4]},
                 x.element};
  };
  float scale = between(1, 8) / sqrtf(depth + 1);
  attention(some_context(), {batch, heads, key_heads, queries, keys, depth, value_depth,
                             view(query), view(key), view(value), view(mask, masked), view(output),
                             view(logsumexp, wants_logsumexp), scale, causal});

  double* weights = static_cast<double*>(calloc(keys + 1, sizeof(double)));
  for (i64 row = 0; row < batch * heads * queries; row++) {
    i64 b = row / queries / heads, h = row / queries % heads, q = row % queries;
    i64 visible = causal ? lesser(keys, q + 1) : keys;
    double sum = 0;
    for (i64 k = 0; k < visible; k++) {
      double score = 0;
      for (i64 d = 0; d < depth; d++)
        score += query.at(0, b, h, q, d) * key.at(0, b, h / sharing, k, d);
      sum += weights[k] = exp(score * scale + (masked ? mask.at(0, b, h, q, k) : 0));
    }
    if (sum == 0) sum = 1, visible = 0;
    if (wants_logsumexp) REQUIRE(close_to(logsumexp.at(0, b, h, q, 0), log(sum), 1e-4));
    for (i64 d = 0; d < value_depth; d++) {
      double total = 0;
      for (i64 k = 0; k < visible; k++) total += weights[k] * value.at(0, b, h / sharing, k, d);
      REQUIRE(close_to(output.at(0, b, h, q, d), total / sum, 2e-5));
    }
  }
  free(weights);
}

void check_attention() {
  for (int i = 0; i < 250; i++)
    check_heads(some_size(2), between(1, 2), one_in(8) ? 5 : between(1, 2),
                some_size(one_in(3) ? 4 : 130), some_size(430), one_in(3) ? 64 : some_size(70),
                one_in(3) ? 32 : some_size(70));
  for (int i = 0; i < 4; i++) {
    check_heads(1, 1, 2, 257, 257, 64, 64);
    check_heads(1, 2, 1, 1, 3000, 64, 64);
    check_heads(1, 1, 1, 20, 200, 1024, 1023);
    check_heads(1, 1, 1, 19, 101, 2100, 1100);
  }
}

}  // namespace

Context& some_context() {
  static Guarded scratch(kMaxThreads * kScratchBytes);
  static Context context;
  i64 threads = between(1, kMaxThreads);
  // The last block ends at the guard page.
  context = {one_in(4) ? nested_for : threaded_for, threads,
             scratch.data + (kMaxThreads - threads) * kScratchBytes};
  context.tiling = between(0, kTilingCount - 1);
  return context;
}

int main(int, char** arguments) {
#ifdef ONLY_UNITS  // which needs few of the sources
  return check_units(), 0;
#else
  const struct {
    const char* name;
    void (*run)();
  } checks[] = {
      {"parallel", check_parallel}, {"matmul", check_matmul}, {"convolution", check_convolution},
      {"winograd", check_winograd}, {"window", check_window}, {"attention", check_attention},
      {"packed", check_packed},     {"images", check_images}, {"units", check_units}};
  for (auto [name, run] : checks)
    if (strcmp(name, arguments[1]) == 0) return run(), 0;
  return 2;
#endif
}

// Repeats a program's trial at its first call, as `_run/replay.py` does, on the same numbers.
#include <algorithm>
#include <random>

#include "run.h"

namespace npu {
namespace {

// As in `_run/noise.py` and `_run/agreement.py`.
constexpr double kMaskedShare = 0.25, kNegligible = 1e-3, kMask = -1e8, kTipped = 0.01;
constexpr uint64_t kMostShuffled = 1 << 20;

// Gives the numbers of NumPy's RandomState.
class Random {
 public:
  explicit Random(uint32_t seed) : bits_(seed) {}

  double uniform() {
    const uint64_t high = bits_() >> 5, low = bits_() >> 6;
    return double(high << 26 | low) * 0x1p-53;
  }

  uint64_t up_to(uint64_t most) {
    if (!most) return 0;
    for (const uint64_t mask = ~uint64_t(0) >> __builtin_clzll(most);;) {
      uint64_t value = bits_();
      if (most >> 32) value = value << 32 | bits_();
      if ((value & mask) <= most) return value & mask;
    }
  }

 private:
  std::mt19937 bits_;
};

char* element(const Tensor& x, i64 flat) {
  i64 offset = 0;
  for (int axis = x.shape.size - 1; axis >= 0; flat /= x.shape[axis--])
    offset += flat % x.shape[axis] * x.strides[axis];
  return x.data() + offset * x.item_bytes();
}

// `x` is dense.
void fill(const Tensor& x, const Replay::Input& noise, uint32_t seed) {
  Random random(seed);
  const i64 count = count_of(x.shape);
  const uint64_t range = uint64_t(noise.most) - uint64_t(noise.least);
  const auto store = [&](i64 at, Number value) {
    store_number(x.dtype, x.data() + at * x.item_bytes(), value);
  };
  if (noise.pattern.size) {
    for (i64 at = 0; at < count; at++)
      store(at, Number::of_float(noise.pattern[at % noise.pattern.size]));
  } else if (!noise.is_whole) {
    for (i64 at = 0; at < count; at++)
      store(at, Number::of_float(noise.low + (noise.high - noise.low) * random.uniform()));
  } else if (range < kMostShuffled && uint64_t(count) <= range + 1) {
    std::vector<i64> choices(range + 1);
    std::iota(choices.begin(), choices.end(), noise.least);
    for (i64 at = range; at > 0; at--) std::swap(choices[at], choices[random.up_to(at)]);
    for (i64 at = 0; at < count; at++) store(at, choices[at]);
  } else {
    for (i64 at = 0; at < count; at++) store(at, i64(noise.least + random.up_to(range)));
  }
  for (i64 at = 0; at < count && noise.is_masked && x.shape.size; at++)
    if (random.uniform() < kMaskedShare && at % x.shape[x.shape.size - 1])
      store(at, Number::of_float(-INFINITY));
}

// How `got` is wrong, or "".
std::string breach(const Replay& replay, const Replay::Answer& answer, const Tensor& got) {
  const i64 count = count_of(got.shape), sampled = answer.sample.size;
  const bool is_float = got.dtype.code == NPU_FLOAT || got.dtype.code == NPU_BFLOAT;
  Random random(0);
  std::vector<double> errors;
  double total = 0;
  for (i64 at = 0; at < sampled; at++) {
    const char* place = element(got, count <= sampled ? at : random.up_to(count - 1));
    const double value = load_number(got.dtype, place).to_float(), want = answer.sample[at];
    const bool is_same = value == want || (std::isnan(value) && std::isnan(want));
    const double apart = std::fabs(value - want);
    errors.push_back(is_same ? 0 : is_float && !std::isnan(apart) ? apart : INFINITY);
    if (std::isfinite(want) && want >= kMask) total += std::fabs(want);
  }
  std::sort(errors.begin(), errors.end());
  if (replay.tips && sampled > 1) errors.resize(sampled - i64(std::ceil(kTipped * sampled)));
  if (errors.empty() || errors.back() == 0) return "";
  if (!is_float) return "with other integers or booleans than eager's";
  const double mean = std::accumulate(errors.begin(), errors.end(), 0.0) / errors.size();
  const double error = std::max(errors.back() / std::max(answer.scale, kNegligible),
                                mean / std::max(total / sampled, kNegligible));
  if (error <= replay.share) return "";
  if (std::isinf(error)) return "with a NaN or an infinity";
  return std::to_string(std::llround(std::min(error, 1e9) * 100)) + "% off";
}

}  // namespace

void Run::try_program(const StoredProgram& program, const std::vector<Tensor>& like, i64 inputs) {
  const Replay& replay = *program.replay;
  std::vector<Tensor> given;
  const auto take_steps = [&] {
    given.clear();
    for (const i64* layout = replay.layouts.data; given.size() < like.size();) {
      const i64 at = given.size(), rank = *layout++;
      const Sizes shape(layout, rank), strides(layout + rank, rank);
      const Tensor x = fresh(like[at].dtype, shape, at < inputs ? dense_strides(shape) : strides);
      if (in_earnest_ && at < inputs) fill(x, replay.inputs[at], uint32_t(at));
      given.push_back(conform(x, strides));
      layout += 2 * rank;
    }
    operands_ = given;
    run_padded(program, inputs, replay.sizes.data);
  };
  try {
    take_steps();
    begin_in_earnest();
    take_steps();
    for (int at : program.updates) given.push_back(given[at]);
    for (i64 at = 0; at < replay.answers.size; at++) {
      const std::string how = breach(replay, replay.answers[at], given[inputs + at]);
      if (!how.empty()) fail(NPU_DEVICE_ERROR, "it gave a wrong answer, ", how);
    }
  } catch (const Failure& failure) {
    if (failure.status == NPU_NO_MEMORY) throw;
    fail(NPU_DEVICE_ERROR, "a program fails its trial on this ", kPackage.device,
         tries_cpu_ ? "'s CPU: " : ": ", failure.message);
  }
}

}  // namespace npu

#include "boundary.h"

#include "half.h"

namespace npu::hexagon {
namespace {

// `clamp_mask`, which compares in float32. With no levels it changes nothing.
class Clamp {
 public:
  Clamp() = default;
  Clamp(const Tensor& x, const Limits& limits) : levels_(limits.mask_levels) {
    if (!is_mask()) return;
    level_ = levels_[kMasked];
    Ends finite;
    each_piece(x, [&](const double* numbers, i64 count) {
      for (const double& number : List<double>(numbers, count))
        if (number < float(levels_[kMasked]) && number > -INFINITY) finite.add(&number, 1);
    });
    if (finite.least != finite.most) return;
    for (const Limits::SoleRange& range : limits.sole_ranges) {
      if (!(float(range.low) < finite.least && finite.least < float(range.high))) continue;
      level_ = range.level;
      break;
    }
  }

  bool is_mask() const { return levels_.size; }

  void apply(double* numbers, i64 count) const {
    for (i64 at = 0; at < count && is_mask(); at++) {
      const double number = numbers[at];
      numbers[at] = number == -INFINITY                ? levels_[kHidden]
                    : number <= float(kRules.absorbs)  ? levels_[kAbsorbing]
                    : number < float(levels_[kMasked]) ? level_
                                                       : number;
    }
  }

 private:
  enum { kMasked, kAbsorbing, kHidden };
  List<double> levels_;
  double level_ = 0;
};

void require(bool holds, const char* otherwise) {
  if (!holds) fail(NPU_DECLINED, "the NPU can't run this call: ", otherwise);
}

void admit_floats(const Tensor& x, const Clamp& clamp, double largest, const Limits& limits) {
  require(largest <= limits.largest, kRules.large_input);
  const bool is_narrowed = clamp.is_mask() || !(x.dtype == NpuType{NPU_FLOAT, 16, 1});
  const bool has_runs = limits.run < count_of(x.shape);
  const auto is_faint = [](double size) { return 0 < size && size < kRules.smallest_normal; };
  bool is_whole = largest <= kRules.largest_whole, keeps_signs = true;
  bool has_faint_run = is_faint(largest);
  if (limits.is_whole || (is_narrowed && (limits.is_compared_with_zero || has_runs))) {
    double in_run = 0;
    i64 left = limits.run;
    each_piece(x, [&](double* numbers, i64 count) {
      clamp.apply(numbers, count);
      for (const double number : List<double>(numbers, count)) {
        is_whole &= !limits.is_whole || number == std::trunc(number);
        keeps_signs &= !limits.is_compared_with_zero || !number || to_half(float(number)) & 0x7fff;
        in_run = std::max(in_run, std::fabs(number));
        if (--left) continue;
        has_faint_run |= is_faint(in_run);
        in_run = 0;
        left = limits.run;
      }
    });
  }
  require(!limits.is_whole || is_whole, kRules.not_whole);
  if (!is_narrowed) return;
  require(keeps_signs, kRules.rounds_to_zero);
  require(!has_faint_run, kRules.small_input);
}

bool passes(const RangeCheck& check, const double* measured) {
  const double least = measured[check.least], most = measured[check.most];
  if (!(check.low <= least && least <= most && most <= check.high)) return false;
  const double largest = std::max(most, -least);
  if (largest > 0) return largest >= check.floor;
  for (const int at : check.zero_with)
    if (!measured[2 * at] && !measured[2 * at + 1]) return true;
  return check.may_be_zeros;
}

}  // namespace

void admit(const Tensor& x, Ends ends, const Limits& limits, bool is_watched) {
  if (limits.indexes >= 0 && (ends.least < 0 || ends.most >= limits.indexes))
    fail(NPU_BAD_INDEX, "an index is out of range");
  if (!is_float(x.dtype)) return require(ends.largest() <= limits.largest, kRules.large_integer);
  if (is_watched) admit_floats(x, {}, ends.largest(), limits);
}

Ends narrow(const Tensor& to, const Tensor& x, const Limits& limits, bool is_watched) {
  const Clamp clamp(x, limits);
  Ends ends;
  Cursor target(to);
  each_piece(x, [&](double* numbers, i64 count) {
    clamp.apply(numbers, count);
    ends.add(numbers, count);
    target.write(numbers, count);
  });
  if (!clamp.is_mask()) {
    admit(x, ends, limits, is_watched);
  } else if (is_watched) {
    admit_floats(x, clamp, ends.largest(), limits);
  }
  return ends;
}

void check_ranges(const Program& program, const double* measured) {
  for (const RangeCheck& check : program.watch) require(passes(check, measured), check.reason);
  // The bounds rule this out, unless the NPU has a fault of its own.
  for (const double end : List<double>(measured + 2 * program.inputs.size, 2 * program.results))
    require(std::fabs(end) < kRules.largest_half, kRules.large_result);
}

}  // namespace npu::hexagon

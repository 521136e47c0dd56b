#include "mirrors.h"

namespace npu::hexagon {
namespace {

Tensor halves_of(const Mirror& mirror, const Tensor& state) {
  return {{NPU_FLOAT, 16, 1}, state.shape, state.strides, mirror.halves.data()};
}

bool overlaps(const Mirror& mirror, const void* start, i64 bytes) {
  const uintptr_t first = uintptr_t(mirror.of), end = first + mirror.count * mirror.dtype.bits / 8;
  return uintptr_t(start) < end && first < uintptr_t(start) + bytes;
}

}  // namespace

Mirror* Mirrors::find(const Tensor& state) {
  const i64 count = count_of(state.shape);
  for (Mirror& mirror : mirrors_)
    if (mirror.of == state.data() && mirror.dtype == state.dtype && mirror.count == count)
      return &mirror;
  return nullptr;
}

const Mirror* Mirrors::of(const Tensor& state) {
  Mirror* mirror = find(state);
  if (!mirror) {
    // Otherwise a slice that moves along the state would leave a copy at each place.
    const auto is_left_behind = [&](const Mirror& old) {
      return !old.is_current && overlaps(old, state.data(), state.span_bytes());
    };
    mirrors_.remove_if(is_left_behind);
    const i64 count = count_of(state.shape);
    try {
      mirrors_.push_front({state.data(), state.dtype, count, {setup_, 2 * count}, {}});
    } catch (const Failure&) {  // an earlier program of this call may have changed the state
      return nullptr;
    }
    mirror = &mirrors_.front();
  }
  if (!mirror->is_current) {
    mirror->ends = convert(halves_of(*mirror, state), state);
  } else if (!mirror->is_measured) {
    mirror->ends = ends_of(state);
  }
  mirror->is_current = mirror->is_measured = true;
  return mirror;
}

void Mirrors::write(const Rows& rows, const Tensor& input, bool mirrored) {
  Mirror* const mirror = mirrored ? find(input) : nullptr;
  written(input.data(), input.span_bytes(), mirror);
  if (!mirror || !mirror->is_current) return rows.write_to(input);
  Ends& ends = mirror->ends;
  for (i64 at = 0; at < rows.count(); at++) {
    const Tensor place = rows.place_in(input, at);
    const Ends old = ends_of(place);
    copy(place, rows.values_for(at));
    const Ends fresh = convert(rows.place_in(halves_of(*mirror, input), at), place);
    // An end that was overwritten may have been the only one. A NaN fails both tests.
    const auto stands = [](double end, double old, double fresh) {
      return fresh <= end || (old > end && fresh > end);
    };
    mirror->is_measured &=
        stands(ends.least, old.least, fresh.least) && stands(-ends.most, -old.most, -fresh.most);
    ends = {std::min(ends.least, fresh.least), std::max(ends.most, fresh.most)};
  }
}

void Mirrors::written(const void* start, i64 bytes, const Mirror* except) {
  for (Mirror& mirror : mirrors_)
    if (&mirror != except && overlaps(mirror, start, bytes)) mirror.is_current = false;
}

}  // namespace npu::hexagon

// Intel's AMX. A tile is 16 rows of 16 words. Four hold the sums of 32 rows by a panel, two the
// left operand, and two the right.
#pragma once

#include "strips.h"
#include "units.h"
#include "x86_instructions.h"

#if NPU_AMX
namespace npu::amx {

constexpr i64 kSide = 16, kRowBytes = kSide * 4, kPanelBytes = kPanel * 4;
static_assert(kPanel == 2 * kSide);
// At this depth a strip stays in the L1 cache while the panels stream past it.
constexpr Blocking kBlocking = {2 * kSide, kSide, 256, 8};

enum { kTopFirst, kTopSecond, kBottomFirst, kBottomSecond, kTop, kBottom, kFirst, kSecond };

// An old kernel, a sandbox, or a small stack for signals can each make the system refuse.
inline bool is_granted() {
  static int answer;  // threads that ask at once all get the same
  if (!__atomic_load_n(&answer, __ATOMIC_ACQUIRE)) {
    int unknown = 0;
    __atomic_compare_exchange_n(&answer, &unknown, x86::request_tiles() ? 1 : -1, false,
                                __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  }
  return __atomic_load_n(&answer, __ATOMIC_ACQUIRE) > 0;
}

// Or the system would save 8 KiB of tiles at each switch of threads.
inline void release() { x86::tilerelease(); }

struct alignas(kLineBytes) Configuration {
  u8 palette, start_row, reserved[14];
  u16 row_bytes[16];
  u8 rows[16];
};
static_assert(sizeof(Configuration) == 64);

// Tiles get just the strip's rows, so that no others are read or written. Other libraries configure
// this thread's tiles too, so the processor is asked what they are now.
inline void configure(i64 rows) {
  Configuration wanted = {1}, present;
  const i64 top = lesser(rows, kSide), bottom = rows - top;
  const i64 heights[] = {top, top, bottom, bottom, top, bottom, kSide, kSide};
  for (int tile = 0; tile < 8; tile++)
    wanted.rows[tile] = heights[tile], wanted.row_bytes[tile] = heights[tile] ? kRowBytes : 0;
  x86::sttilecfg(&present);
  if (__builtin_memcmp(&wanted, &present, sizeof wanted)) x86::ldtilecfg(&wanted);
}

struct Bfloat16 {
  static constexpr bool kSumsFloats = true;
  template <int kSum, int kLeft, int kRight>
  static NPU_INLINE void add() {
    x86::tdpbf16ps<kSum, kLeft, kRight>();
  }
};

struct Bytes {
  static constexpr bool kSumsFloats = false;
  template <int kSum, int kLeft, int kRight>
  static NPU_INLINE void add() {
    x86::tdpbusd<kSum, kLeft, kRight>();
  }
};

// The tiles of sums. The bottom ones exist only in a strip that is tall.
template <class Types>
struct Sums {
  bool tall;

  NPU_INLINE void zero() const {
    x86::tilezero<kTopFirst>(), x86::tilezero<kTopSecond>();
    if (tall) x86::tilezero<kBottomFirst>(), x86::tilezero<kBottomSecond>();
  }

  NPU_INLINE void load(const float* from, i64 stride) const {
    x86::tileloadd<kTopFirst>(from, stride * 4);
    x86::tileloadd<kTopSecond>(from + kSide, stride * 4);
    if (!tall) return;
    x86::tileloadd<kBottomFirst>(from + kSide * stride, stride * 4);
    x86::tileloadd<kBottomSecond>(from + kSide * stride + kSide, stride * 4);
  }

  NPU_INLINE void store(float* to, i64 stride) const {
    x86::tilestored<kTopFirst>(to, stride * 4);
    x86::tilestored<kTopSecond>(to + kSide, stride * 4);
    if (!tall) return;
    x86::tilestored<kBottomFirst>(to + kSide * stride, stride * 4);
    x86::tilestored<kBottomSecond>(to + kSide * stride + kSide, stride * 4);
  }

  // Takes kSide words of depth.
  NPU_INLINE void add(const float* left, i64 stride, const float* right) const {
    x86::tileloadd<kTop>(left, stride * 4);
    x86::tileloaddt1<kFirst>(right, kPanelBytes);
    Types::template add<kTopFirst, kTop, kFirst>();
    x86::tileloaddt1<kSecond>(right + kSide, kPanelBytes);
    Types::template add<kTopSecond, kTop, kSecond>();
    if (!tall) return;
    x86::tileloadd<kBottom>(left + kSide * stride, stride * 4);
    Types::template add<kBottomFirst, kBottom, kFirst>();
    Types::template add<kBottomSecond, kBottom, kSecond>();
  }
};

template <class Types>
void multiply(const Product& product, i64 rows) {
  constexpr i64 kLeftLines = 4;  // of the next strip, fetched at each step
  const i64 stride = product.left_stride, steps = product.depth / kSide;
  const i64 whole = steps * kSide, rest = product.depth - whole;
  const i64 lines = ceil_div(product.upcoming_bytes, greater<i64>(steps, 1) * kLineBytes);
  const Sums<Types> sums = {rows > kSide};
  // The last words of depth are copied, with zeros after them on both sides: what follows them in
  // memory may be unreadable, or a NaN.
  alignas(kLineBytes) float left_rest[2 * kSide * kSide], right_rest[kSide * kPanel];
  alignas(kLineBytes) float integers[2 * kSide * kPanel];
  if (rest) {
    __builtin_memset(left_rest, 0, sizeof left_rest);
    __builtin_memset(right_rest, 0, sizeof right_rest);
    for (i64 row = 0; row < rows; row++)
      copy_floats(product.left + row * stride + whole, rest, left_rest + row * kSide);
  }
  configure(rows);
  for (i64 panel = 0; panel < product.count; panel++) {
    auto* right =
        reinterpret_cast<const float*>(product.panels.data + panel * product.panels.stride);
    const char* upcoming = product.upcoming.data + panel * product.upcoming.stride;
    const float* next_rows = product.upcoming_left + panel * kLeftLines % kBlocking.rows * stride;
    float* to = product.sums + panel * kPanel;
    if (rest) copy_floats(right + whole * kPanel, rest * kPanel, right_rest);
    if (Types::kSumsFloats && product.accumulate) {
      sums.load(to, product.sums_stride);
    } else {
      sums.zero();
    }
    for (i64 k = 0; k < whole; k += kSide) {
      sums.add(product.left + k, stride, right + k * kPanel);
      for (i64 i = 0; i < lines; i++, upcoming += kLineBytes) fetch_ahead(upcoming);
      for (i64 i = 0; i < kLeftLines; i++) fetch_ahead(next_rows + i * stride + k);
    }
    if (rest) sums.add(left_rest, kSide, right_rest);
    if constexpr (Types::kSumsFloats) {
      sums.store(to, product.sums_stride);
    } else {
      sums.store(integers, kPanel);
      for (i64 row = 0; row < rows; row++, to += product.sums_stride)
        for (i64 i = 0; i < kPanel; i += kLanes) {
          const Vec sum = to_float(IntVec(load(integers + row * kPanel + i)));
          store(to + i, product.accumulate ? sum + load(to + i) : sum);
        }
    }
  }
}

}  // namespace npu::amx
#endif

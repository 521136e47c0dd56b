// Loops that run at the machine's limits, for the profiler to time.
#include "program.h"
#include "simd.h"

using namespace npu;

namespace {

constexpr int kChains = 12;  // enough independent sums to fill two FMA pipes, in 16 registers

void on_all_threads(const Call& call, i64 items, Body body, const void* closure) {
  Context context{call.parallel_for, call.threads};
  parallel(context, items, i64(1) << 40, body, closure);
}

void keep(Vec value) { asm volatile("" : : "m"(value)); }

}  // namespace

// Returns the floating-point operations done.
NPU_EXPORT i64 npu_multiply_add(const Call& call, i64 steps) {
  const Body body = [](const void* closure, i64 item, i64) {
    const Vec factor = Vec{} + 1e-3f * (item + 1);
    Vec sums[kChains];
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; chain++) sums[chain] = factor * float(chain);
    for (i64 step = *static_cast<const i64*>(closure); step; step--) {
#pragma GCC unroll 12
      for (int chain = 0; chain < kChains; chain++) sums[chain] = sums[chain] * factor + factor;
    }
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; chain++) keep(sums[chain]);
  };
  on_all_threads(call, call.threads, body, &steps);
  return 2 * kLanes * kChains * steps * call.threads;
}

// Reads `blocks` MiB, several runs at a time as a matrix-vector product does. Returns the bytes.
NPU_EXPORT i64 npu_read(const Call& call, const float* data, i64 blocks) {
  constexpr i64 kBlock = (1 << 20) / sizeof(float), kRuns = 4;
  const Body body = [](const void* closure, i64 block, i64) {
    const float* start = static_cast<const float*>(closure) + block * kBlock;
    Vec sums[kRuns] = {};
    for (i64 at = 0; at < kBlock / kRuns; at += kLanes) {
#pragma GCC unroll 4
      for (int run = 0; run < kRuns; run++) sums[run] += load(start + run * kBlock / kRuns + at);
    }
    keep(sums[0] + sums[1] + sums[2] + sums[3]);
  };
  on_all_threads(call, blocks, body, data);
  return blocks << 20;
}

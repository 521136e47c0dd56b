// What every kernel sees of a running program. No standard header is included anywhere in the
// native code: parsing one costs more than building a kernel.
#pragma once

namespace npu {

using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using u64 = __UINT64_TYPE__;

#define NPU_INLINE inline __attribute__((always_inline))

// Private to each thread for the length of one kernel, 64-byte aligned. Pages that no kernel
// touches are never backed by memory.
constexpr i64 kScratchBytes = 4 << 20;

struct Team;

// The state of one call. Concurrent calls each have their own.
struct Context {
  // PyTorch's `torch_parallel_for`, so that kernels run on its thread pool.
  int (*parallel_for)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*), void* closure);
  i64 threads;
  char* scratch;      // `threads` blocks of kScratchBytes
  const i64* sizes;   // the values of the program's size symbols
  i32 fault;          // set by a kernel that meets bad data; the program stops after it
  i32 detail;         // a custom kernel's own status
  Team* team;         // null outside `with_team`
  bool used_threads;  // set by a job that was shared between threads
  i32 tiling;         // which way the running kernel cuts up its work; 0 unless it was tuned
};

constexpr i32 kTilingCount = 6;

// Calls `body` once for each item in [0, items), and returns when all are done. `thread` is below
// `context.threads`. Each thread starts with an equal run of consecutive items, in rising order,
// and then takes what slower threads have left. `cycles` is a rough cost of the whole job on one
// core: a job too small to repay waking the pool runs on the caller's thread.
using Body = void (*)(const void* closure, i64 item, i64 thread);
void parallel(Context& context, i64 items, i64 cycles, Body body, const void* closure);

// Calls `lead` on this thread while the pool's other threads stand by for its jobs. That spares
// each job a fork and a join, and a job doesn't wait for a thread that the system has not let
// start.
void with_team(Context& context, void (*lead)(void* closure), void* closure);

// Runs `count` streams on the pool, each with its own context, until `is_over`. Any thread may call
// `advance`, which returns whether it ran anything; threads with nothing to run join others' jobs.
struct Streams {
  i64 count;
  Context* (*context)(void* closure, i64 stream);
  bool (*advance)(void* closure, i64 stream, i64 thread);
  bool (*is_over)(void* closure);
  void* closure;
};
constexpr i64 kMaxStreams = 16;
void run_streams(const Streams& streams);

template <class T>
NPU_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NPU_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

// GCC has __builtin_bit_cast only from release 11.
template <class To, class From>
NPU_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

NPU_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Takes the index that changes fastest off an item's number.
NPU_INLINE i64 take_index(i64& item, i64 count) {
  i64 index = item % count;
  item /= count;
  return index;
}

}  // namespace npu

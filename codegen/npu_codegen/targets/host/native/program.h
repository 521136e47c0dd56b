// All that generated code includes.
#pragma once

#include "bridge.h"
#include "custom.h"
#include "gradients.h"
#include "packed.h"
#include "runtime.h"
#include "scalar.h"
#include "sequences.h"
#include "tiled.h"

#define NPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace npu {

// What a kernel hands to the threads that it starts.
struct Frame {
  Context& context;
  void* const* arguments;
};

using Units = void (*)(Context& context, void* const* arguments, i64 first, i64 end);

// Runs units [0, count), in order and on this thread when `cycles` is 0.
void for_units(Context& context, void* const* arguments, i64 count, i64 cycles, Units units);

// Whether the row at `offset` belongs to one of the owners [first, end), out of `owners`. Rows
// that lie close together mostly have one owner, so that threads seldom share a cache line.
NPU_INLINE bool owns(i64 offset, i64 first, i64 end, i64 owners) {
  const i64 owner = u64(u32(offset >> 10) * 0x9e3779b1u) * owners >> 32;
  return u64(owner - first) < u64(end - first);
}

// It has two axes or more. The last should be the one that is adjacent in `to`, and the one before
// it the one that is in `from`, if that is another.
struct Copy {
  struct Axis {
    i64 size, from_stride, to_stride;
  };
  const f32* from;
  f32* to;
  i64 rank;
  const Axis* axes;
};
void copy_blocks(Context& context, const Copy& copy);

// An epilogue that only stores. Its closure is a `Destination`.
struct Destination {
  f32* data;
  i64 batch_stride, row_stride;
};
void store_tile(const void* closure, const Tile& tile);

// Nanoseconds. A task in a loop has its first start, and the sum of its durations.
struct Timing {
  i64 start, duration, launches;
};

// Asks for each task to be timed, or shown to PyTorch's profiler, or both.
struct Trace {
  Timing* timings;  // one per task, zeroed; or null
  i64 clock;
  const char* const* names;  // one per task; or null
  int (*begin_range)(const char* name, void* keywords, const void* inputs, u64 count, void** range);
  int (*end_range)(void* range);
};

// The resources of one call, filled in by the caller, and what went wrong.
struct Call {
  decltype(Context::parallel_for) parallel_for;
  i64 threads;
  char* scratch;  // for each stream, a block per thread
  char* workspace;
  const Trace* trace;  // or null
  i64 faulty_task, detail;
  const u8* tilings;  // one per task; or null
};

struct Task {
  // A library task, ATen's or the user's, runs on the calling thread and may use the pool itself.
  enum { kLaunch, kLibrary, kRecord, kWait, kLabel, kJump, kSwitch, kEnd } kind;
  void (*kernel)(Context& context, void* const* arguments);
  i32 first_slot, slot_count;
  i32 target;  // an event; or where a jump goes, and a switch whose argument is false
  i32 stream;
};

struct Program {
  const Task* tasks;  // ends with kEnd
  const i32* slots;
  i64 given;           // slots below this are in the caller's table
  const i64* offsets;  // the others are in the workspace
  i64 streams;
  i64 widest;  // the most arguments of any task
};

// Returns 0 or a fault. `arguments` has room for the widest task on each stream.
i32 run(const Program& program, Call& call, void* const* table, const i64* sizes, void** arguments,
        bool* events);

}  // namespace npu

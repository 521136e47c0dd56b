// All that generated code includes.
#pragma once

#include "bridge.h"
#include "runtime.h"
#include "scalar.h"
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

// The resources of one call, filled in by the caller.
struct Call {
  decltype(Context::parallel_for) parallel_for;
  i64 threads;
  char* scratch;
  char* workspace;
};

struct Task {
  // A library task runs on the pool by itself, so no team may hold that.
  enum { kLaunch, kLibrary, kLabel, kJump, kSwitch, kEnd } kind;
  void (*kernel)(Context& context, void* const* arguments);
  i32 first_slot, slot_count;
  i32 target;  // where a jump goes, and a switch whose argument is false
};

struct Program {
  const Task* tasks;  // ends with kEnd
  const i32* slots;
  i64 given;           // slots below this are in the caller's table
  const i64* offsets;  // the others are in the workspace
};

// Returns 0, or the fault in the low byte and its task above. `arguments` has room for any task's.
i64 run(const Program& program, const Call& call, void* const* table, const i64* sizes,
        void** arguments);

}  // namespace npu

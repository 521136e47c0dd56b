// All that generated code includes, and the loop that runs a program's tasks.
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
__attribute__((noinline)) inline void for_units(Context& context, void* const* arguments, i64 count,
                                                i64 cycles, Units units) {
  if (count <= 0) return;
  if (cycles == 0) return units(context, arguments, 0, count);
  struct Job {
    Frame frame;
    Units units;
    i64 count, items;
  } job{{context, arguments}, units, count, lesser(count, 8 * context.threads)};
  const Body body = [](const void* closure, i64 item, i64) {
    const Job& job = *static_cast<const Job*>(closure);
    job.units(job.frame.context, job.frame.arguments, job.count * item / job.items,
              job.count * (item + 1) / job.items);
  };
  parallel(context, job.items, cycles, body, &job);
}

// The resources of one call, filled in by the caller.
struct Call {
  decltype(Context::parallel_for) parallel_for;
  i64 threads;
  char* scratch;
  char* workspace;
};

struct Task {
  enum { kLaunch, kLabel, kJump, kSwitch, kEnd } kind;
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

// Returns 0, or the fault in the low byte and its task above.
inline i64 run(const Program& program, const Call& call, void* const* table, const i64* sizes,
               void** arguments) {
  Context context{call.parallel_for, call.threads, call.scratch, sizes, 0};
  for (const Task* task = program.tasks; task->kind != Task::kEnd; ++task) {
    for (i32 i = 0; i < task->slot_count; ++i) {
      const i32 slot = program.slots[task->first_slot + i];
      arguments[i] = slot < program.given ? table[slot]
                                          : call.workspace + program.offsets[slot - program.given];
    }
    if (task->kind == Task::kLaunch) {
      task->kernel(context, arguments);
      if (context.fault) return (task - program.tasks) << 8 | context.fault;
    } else if (task->kind != Task::kSwitch || !*static_cast<const b8*>(arguments[0])) {
      task = program.tasks + task->target;
    }
  }
  return 0;
}

}  // namespace npu

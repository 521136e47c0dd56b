// The loop that runs a program's tasks.
#include "program.h"

namespace npu {
namespace {

struct Progress {
  const Program& program;
  const Call& call;
  void* const* table;
  void** arguments;
  Context context;
  const Task* task;

  bool is_over() const { return context.fault || task->kind == Task::kEnd; }
  bool is_before_own_task() const { return !is_over() && task->kind != Task::kLibrary; }

  // After a fault, `task` stays the one that met it.
  void step() {
    for (i32 i = 0; i < task->slot_count; ++i) {
      const i32 slot = program.slots[task->first_slot + i];
      arguments[i] = slot < program.given ? table[slot]
                                          : call.workspace + program.offsets[slot - program.given];
    }
    if (task->kernel) {
      task->kernel(context, arguments);
    } else if (task->kind != Task::kSwitch || !*static_cast<const b8*>(arguments[0])) {
      task = program.tasks + task->target;
    }
    if (!context.fault) ++task;
  }
};

void run_own_tasks(void* closure) {
  Progress& progress = *static_cast<Progress*>(closure);
  while (progress.is_before_own_task()) progress.step();
}

}  // namespace

i64 run(const Program& program, const Call& call, void* const* table, const i64* sizes,
        void** arguments) {
  const Context start{call.parallel_for, call.threads, call.scratch, sizes};
  Progress progress{program, call, table, arguments, start, program.tasks};
  Context& context = progress.context;
  while (!progress.is_over()) {
    // A program of small kernels never wakes the pool.
    if (context.used_threads && progress.is_before_own_task()) {
      with_team(context, run_own_tasks, &progress);
    } else {
      progress.step();
    }
  }
  return context.fault ? (progress.task - program.tasks) << 8 | context.fault : 0;
}

void for_units(Context& context, void* const* arguments, i64 count, i64 cycles, Units units) {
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

}  // namespace npu

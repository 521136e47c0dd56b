// The loops that run a program's tasks.
#include "program.h"

struct Moment {
  long seconds, nanoseconds;
};
#ifdef _WIN32  // only deployed models are built for it, and they time no task
static void clock_gettime(int, Moment* moment) { *moment = {}; }
#else
extern "C" int clock_gettime(int clock, Moment* moment);
#endif

namespace npu {
namespace {

i64 now(const Trace& trace) {
  Moment moment;
  clock_gettime(trace.clock, &moment);
  return moment.seconds * 1000000000ll + moment.nanoseconds;
}

// One stream's way through the tasks.
struct alignas(128) Progress {
  const Program* program;
  const Call* call;
  void* const* table;
  void** arguments;
  bool* events;
  i64 stream;
  Context context;
  const Task* task;  // after a fault, the one that met it

  bool is_over() const { return context.fault || task->kind == Task::kEnd; }
  bool is_before_own_task() const { return !is_over() && task->kind != Task::kLibrary; }

  bool is_ready(i64 thread) const {
    if (task->stream != stream) return true;
    if (task->kind == Task::kWait) return __atomic_load_n(&events[task->target], __ATOMIC_ACQUIRE);
    return task->kind != Task::kLibrary || thread == 0;
  }

  void step() {
    if (task->stream == stream) perform();
    if (!context.fault) ++task;
  }

  void perform() {
    for (i32 i = 0; i < task->slot_count; ++i) {
      const i32 slot = program->slots[task->first_slot + i];
      arguments[i] = slot < program->given
                         ? table[slot]
                         : call->workspace + program->offsets[slot - program->given];
    }
    if (call->tilings) context.tiling = call->tilings[task - program->tasks];
    if (task->kernel)
      return call->trace ? launch_traced(*call->trace) : task->kernel(context, arguments);
    if (task->kind == Task::kRecord)
      __atomic_store_n(&events[task->target], true, __ATOMIC_RELEASE);
    if (task->kind == Task::kJump ||
        (task->kind == Task::kSwitch && !*static_cast<const b8*>(arguments[0])))
      task = program->tasks + task->target;
  }

  void launch_traced(const Trace& trace) {
    const i64 index = task - program->tasks;
    void* range = nullptr;
    if (trace.names) trace.begin_range(trace.names[index], nullptr, nullptr, 0, &range);
    const i64 start = now(trace);
    task->kernel(context, arguments);
    if (trace.timings) {
      Timing& timing = trace.timings[index];
      timing.duration += now(trace) - start;
      if (timing.launches++ == 0) timing.start = start;
    }
    if (range) trace.end_range(range);
  }
};

void run_one_stream(Progress& progress) {
  const auto run_own_tasks = [](void* closure) {
    Progress& progress = *static_cast<Progress*>(closure);
    while (progress.is_before_own_task()) progress.step();
  };
  while (!progress.is_over()) {
    // A program of small kernels never wakes the pool.
    if (progress.context.used_threads && progress.is_before_own_task()) {
      with_team(progress.context, run_own_tasks, &progress);
    } else {
      progress.step();
    }
  }
}

void run_several_streams(Progress* progress, i64 count) {
  struct Shared {
    Progress* progress;
    i64 unfinished;  // at most 0 after a fault
  } shared{progress, count};
  const auto context = [](void* closure, i64 stream) {
    return &static_cast<Shared*>(closure)->progress[stream].context;
  };
  const auto is_over = [](void* closure) {
    return __atomic_load_n(&static_cast<Shared*>(closure)->unfinished, __ATOMIC_ACQUIRE) <= 0;
  };
  const auto advance = [](void* closure, i64 stream, i64 thread) {
    Shared& shared = *static_cast<Shared*>(closure);
    Progress& own = shared.progress[stream];
    if (own.is_over() || !own.is_ready(thread)) return false;
    do own.step();
    while (!own.is_over() && own.is_ready(thread));
    if (own.is_over())
      __atomic_sub_fetch(&shared.unfinished, own.context.fault ? kMaxStreams : 1, __ATOMIC_RELEASE);
    return true;
  };
  run_streams({count, context, advance, is_over, &shared});
}

}  // namespace

i32 run(const Program& program, Call& call, void* const* table, const i64* sizes, void** arguments,
        bool* events) {
  Progress progress[kMaxStreams];
  for (i64 stream = 0; stream < program.streams; ++stream) {
    char* scratch = call.scratch + stream * call.threads * kScratchBytes;
    const Context context{call.parallel_for, call.threads, scratch, sizes};
    progress[stream] = {&program, &call,  table,   arguments + stream * program.widest,
                        events,   stream, context, program.tasks};
  }
  program.streams == 1 ? run_one_stream(progress[0])
                       : run_several_streams(progress, program.streams);
  for (i64 stream = 0; stream < program.streams; ++stream) {
    const Progress& own = progress[stream];
    if (!own.context.fault) continue;
    call.faulty_task = own.task - program.tasks;
    call.detail = own.context.detail;
    return own.context.fault;
  }
  return 0;
}

void store_tile(const void* closure, const Tile& tile) {
  const Destination& rows = *static_cast<const Destination*>(closure);
  f32* to = rows.data + tile.batch * rows.batch_stride + tile.row * rows.row_stride + tile.column;
  const f32* from = tile.data;
  const i64 count = tile.columns;
  for (i64 row = 0; row < tile.rows; ++row, from += tile.stride, to += rows.row_stride) {
#pragma omp simd
    for (i64 i = 0; i < count; ++i) to[i] = from[i];
  }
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

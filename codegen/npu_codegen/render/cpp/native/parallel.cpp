// Shares a kernel's items between the threads of PyTorch's pool.
#include "runtime.h"

namespace npu {
namespace {

// Waking a spinning pool and waiting for it costs a few thousand cycles, and moves the data to
// another core's cache.
constexpr i64 kCyclesPerThread = 6000;
// Cheap items are claimed several at a time, so that the atomic add stays a small part of the work.
constexpr i64 kCyclesPerClaim = 2000;
constexpr i64 kMaxThreads = 256;

// Two cache lines each, because processors fetch lines in pairs.
struct alignas(128) Run {
  i64 next, end;
};

struct Job {
  Body body;
  const void* closure;
  i64 threads, claim;
  Run runs[kMaxThreads];
};

// A pool that is short of threads passes several indices at once. Only the first is needed, since
// every worker goes on to drain the others' runs.
void work(i64 thread, i64, void* closure) {
  Job& job = *static_cast<Job*>(closure);
  for (i64 offset = 0; offset < job.threads; offset++) {
    Run& run = job.runs[(thread + offset) % job.threads];
    while (__atomic_load_n(&run.next, __ATOMIC_RELAXED) < run.end) {
      i64 first = __atomic_fetch_add(&run.next, job.claim, __ATOMIC_RELAXED);
      i64 end = lesser(first + job.claim, run.end);
      for (i64 item = first; item < end; item++) job.body(job.closure, item, thread);
    }
  }
}

}  // namespace

void parallel(Context& context, i64 items, i64 cycles, Body body, const void* closure) {
  i64 threads =
      lesser(lesser(context.threads, kMaxThreads), lesser(items, cycles / kCyclesPerThread));
  if (threads <= 1) {
    for (i64 item = 0; item < items; item++) body(closure, item, 0);
    return;
  }
  Job job;
  job.body = body;
  job.closure = closure;
  job.threads = threads;
  job.claim = greater<i64>(1, items / (cycles / kCyclesPerClaim));
  for (i64 thread = 0; thread < threads; thread++)
    job.runs[thread] = {items * thread / threads, items * (thread + 1) / threads};
  context.parallel_for(0, threads, 1, work, &job);
}

}  // namespace npu

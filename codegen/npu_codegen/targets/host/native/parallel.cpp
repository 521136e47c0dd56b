// Shares a kernel's items between the threads of PyTorch's pool.
#include "runtime.h"

#ifdef _WIN32
extern "C" __declspec(dllimport) int SwitchToThread();
static int sched_yield() { return SwitchToThread(); }
#else
extern "C" int sched_yield();
#endif

namespace npu {
namespace {

// Waking a spinning pool and waiting for it costs a few thousand cycles, and moves the data to
// another core's cache.
constexpr i64 kCyclesPerThread = 6000;
// Cheap items are claimed several at a time, so that the atomic add stays a small part of the work.
constexpr i64 kCyclesPerClaim = 2000;
constexpr i64 kMaxThreads = 256;
constexpr i64 kSpinsBeforeYield = 2000;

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

template <class T>
T load(const T& place) {
  return __atomic_load_n(&place, __ATOMIC_SEQ_CST);
}

template <class T>
void store(T& place, T value) {
  __atomic_store_n(&place, value, __ATOMIC_SEQ_CST);
}

// Spins, then offers the core to others, since the awaited thread may be waiting for it.
template <class Condition>
void wait_until(Condition condition) {
  for (i64 spins = 0; !condition(); spins++) {
    if (spins > kSpinsBeforeYield) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

struct Team {
  alignas(128) Job* job;  // on the leader's stack; null once no thread may join it
  i64 announcements;
  i64 leader;
  bool dismissed, taken;
  alignas(128) i64 joined;  // threads that may be reading `job`
};

static void join(Team& team, i64 thread) {
  __atomic_add_fetch(&team.joined, 1, __ATOMIC_SEQ_CST);
  Job* job = load(team.job);
  if (job) {
    // Within a job the leader is thread 0, whichever of the pool's it is.
    const i64 index = thread == 0 ? team.leader : thread;
    if (index < job->threads) work(index, 0, job);
  }
  __atomic_sub_fetch(&team.joined, 1, __ATOMIC_SEQ_CST);
}

static void stand_by(Team& team, i64 thread) {
  for (i64 seen = 0;;) {
    wait_until([&] { return load(team.announcements) != seen; });
    seen = load(team.announcements);
    if (load(team.dismissed)) return;
    join(team, thread);
  }
}

static void share(Team& team, Job& job) {
  store(team.job, &job);
  store(team.announcements, team.announcements + 1);
  work(0, 0, &job);
  store<Job*>(team.job, nullptr);
  wait_until([&] { return load(team.joined) == 0; });
}

void with_team(Context& context, void (*lead)(void*), void* closure) {
  struct Meeting {
    Team team;
    void (*lead)(void*);
    void* closure;
  } meeting{{}, lead, closure};
  const auto attend = [](i64 thread, i64, void* closure) {
    Meeting& meeting = *static_cast<Meeting*>(closure);
    if (thread != 0) return stand_by(meeting.team, thread);
    meeting.lead(meeting.closure);
    store(meeting.team.dismissed, true);
    store(meeting.team.announcements, meeting.team.announcements + 1);
  };
  context.team = &meeting.team;
  context.parallel_for(0, lesser(context.threads, kMaxThreads), 1, attend, &meeting);
  context.team = nullptr;
}

void run_streams(const Streams& streams) {
  struct Crew {
    const Streams& streams;
    Team teams[kMaxStreams];
  } crew{streams, {}};
  const auto attend = [](i64 thread, i64, void* closure) {
    auto& [streams, teams] = *static_cast<Crew*>(closure);
    i64 seen[kMaxStreams] = {};
    const auto find_work = [&, &streams = streams, &teams = teams] {
      bool found = false;
      for (i64 offset = 0; offset < streams.count; offset++) {
        const i64 stream = (thread + offset) % streams.count;
        Team& team = teams[stream];
        if (!load(team.taken) && !__atomic_exchange_n(&team.taken, true, __ATOMIC_SEQ_CST)) {
          team.leader = thread;
          found |= streams.advance(streams.closure, stream, thread);
          store(team.taken, false);
        }
      }
      for (i64 stream = 0; stream < streams.count && !found; stream++) {
        const i64 announcements = load(teams[stream].announcements);
        if (announcements == seen[stream]) continue;
        seen[stream] = announcements;
        join(teams[stream], thread);
        found = true;
      }
      return found || streams.is_over(streams.closure);
    };
    while (!streams.is_over(streams.closure)) wait_until(find_work);
  };
  for (i64 stream = 0; stream < streams.count; stream++)
    streams.context(streams.closure, stream)->team = &crew.teams[stream];
  const Context& first = *streams.context(streams.closure, 0);
  first.parallel_for(0, lesser(first.threads, kMaxThreads), 1, attend, &crew);
}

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
  context.used_threads = true;
  if (context.team) return share(*context.team, job);
  context.parallel_for(0, threads, 1, work, &job);
}

}  // namespace npu

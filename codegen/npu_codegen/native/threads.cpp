#include "threads.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "os.h"

namespace npu {

constexpr int kMaxThreads = 256;
// For so long a worker stays awake after a job, since calls often come in a row.
constexpr std::chrono::microseconds kPatience(500);

thread_local Threads* Threads::chosen_;

void Threads::start(const NpuOptions& options) {
  count_ = std::clamp(options.threads ? options.threads : os::cpu_count(), 1, kMaxThreads);
  parallel_ = options.parallel;
  pool_ = options.pool;
  workers_.reserve(count_);
  const auto serve = [](void* self) { static_cast<Threads*>(self)->serve(); };
  for (i64 at = 1; at < count_ && !parallel_; at++)
    workers_.push_back(os::start_thread(serve, this));
}

Threads::~Threads() {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    is_stopping_ = true;
    announcements_++;
  }
  wake_.notify_all();
  for (void* worker : workers_) os::join_thread(worker);
}

// Indices are taken in order, whichever task starts first. A kernel's later indices wait for its
// first, so a pool that runs its tasks one after another would otherwise never finish.
void Threads::take_part(void* given) {
  Job& job = *static_cast<Job*>(given);
  for (i64 at; (at = job.next++) < job.end;) job.body(at, at + 1, job.closure);
}

int Threads::parallel_for(i64 begin, i64 end, i64, void (*body)(i64, i64, void*), void* closure) {
  Threads& self = *chosen_;
  Job job{body, closure, {begin}, end};
  if (end - begin <= 1) {
    take_part(&job);
  } else if (self.parallel_) {
    self.parallel_(self.pool_, int32_t(end - begin), take_part, &job);
  } else {
    self.share(job);
  }
  self.choose();  // while it waited, the app's pool may have run another model on this thread
  return 0;
}

// The first index is the caller's, and a worker that is late is not waited for.
void Threads::share(Job& job) {
  const i64 first = job.next++;
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    job_ = &job;
    announcements_++;
  }
  wake_.notify_all();
  job.body(first, first + 1, job.closure);
  take_part(&job);
  job_ = nullptr;
  while (joined_) std::this_thread::yield();
}

void Threads::serve() {
  using Clock = std::chrono::steady_clock;
  for (i64 seen = 0;;) {
    const auto has_news = [&] { return announcements_ != seen; };
    for (const auto end = Clock::now() + kPatience; !has_news() && Clock::now() < end;)
      std::this_thread::yield();
    if (!has_news()) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, has_news);
    }
    seen = announcements_;
    if (is_stopping_) return;
    joined_++;
    if (Job* job = job_) take_part(job);
    joined_--;
  }
}

}  // namespace npu

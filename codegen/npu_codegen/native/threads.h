// The threads that kernels run on: the app's, or the model's own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "failure.h"

namespace npu {

class Threads {
 public:
  Threads() = default;
  ~Threads();
  void start(const NpuOptions& options);

  i64 count() const { return count_; }
  // `NpuLaunch::parallel_for` has no room for a pool, so it takes the one that this thread chose.
  void choose() { chosen_ = this; }
  static int parallel_for(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*),
                          void* closure);

 private:
  struct Job {
    void (*body)(i64, i64, void*);
    void* closure;
    std::atomic<i64> next;
    i64 end;
  };
  static void take_part(void* job);
  void share(Job& job);
  void serve();

  static thread_local Threads* chosen_;
  i64 count_ = 1;
  decltype(NpuOptions::parallel) parallel_ = nullptr;
  void* pool_ = nullptr;

  std::vector<void*> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<i64> announcements_{0}, joined_{0};
  std::atomic<bool> is_stopping_{false};
};

}  // namespace npu

#include "ascend_driver.h"

#include <unistd.h>

#include <atomic>
#include <mutex>

#include "call.h"

namespace npu::ascend {
namespace {

struct Model {
  std::shared_ptr<Card> card;
  std::vector<std::unique_ptr<Loaded>> programs;
  NpuProblem* closing = nullptr;

  ~Model() {
    if (card) card->mirrors.leave(this);
  }
};

std::atomic<pid_t> process;  // that first used ACL
std::mutex turn;             // for the rest of these, and for `cann`
aclrtContext context;
std::weak_ptr<Card> shared_card;
Call call;

bool is_forked() { return process != getpid(); }

// The first failure is the one that is told, whether it was thrown or only noted.
template <class Work>
NpuStatus serve(NpuProblem& problem, const char* doing, const Described* program, Work work) {
  problem.task = -1;
  return guarded(problem, [&] {
    if (is_forked())
      fail(NPU_DEVICE_ERROR, "ACL doesn't survive a fork: start processes with the method 'spawn'");
    const std::lock_guard<std::mutex> lock(turn);
    cann.failure.status = NPU_OK;
    cann.task = -1;
    try {
      work();
    } catch (const Failure&) {
      if (cann.failure.status == NPU_OK) throw;
    }
    const auto& [status, message] = cann.failure;
    if (status == NPU_OK) return;
    if (const i64 task = problem.task = cann.failed_task; task >= 0)
      fail(status, "ascend failed in task ", task, " (", program->tasks[task], "): ", message);
    const bool is_late = message.rfind("aclrtSynchronizeStream", 0) == 0;
    fail(status, "ascend can't ", doing, ": ", message,
         is_late ? ". Set ASCEND_LAUNCH_BLOCKING=1 to learn which task failed" : "");
  });
}

// The work is done whatever becomes of the context, since it may be to free something.
template <class Work>
void on_card(Work work) {
  const KeptContext kept(cann);
  NPU_NOTE(aclrtSetCurrentContext, context);  // which is a property of the thread
  work();
}

NpuStatus start(const NpuSetup* setup, void** device, NpuProblem* problem) {
  const Programs& programs = *static_cast<const Programs*>(setup->programs);
  pid_t none = 0;
  process.compare_exchange_strong(none, getpid());
  return serve(*problem, "load a program", nullptr, [&] {
    cann.libraries.assign(programs.libraries.begin(), programs.libraries.end());
    cann.bind();
    context = programs.context;
    std::unique_ptr<Model> model;
    on_card([&] {
      cann.require_no_failure();
      auto made = std::make_unique<Model>();
      made->closing = programs.closing;
      if (!(made->card = shared_card.lock())) shared_card = made->card = std::make_shared<Card>();
      for (const Described& described : programs.described)
        made->programs.push_back(std::make_unique<Loaded>(described, *setup, *made->card));
      model = std::move(made);
    });
    if (cann.failure.status != NPU_OK) on_card([&] { model.reset(); });
    *device = model.release();
  });
}

i64 workspace_bytes(void* device, i64 program, const i64*, i64) {
  return Call::workspace_bytes(*static_cast<Model*>(device)->programs[program]);
}

NpuStatus run(void* device, i64 program, const NpuLaunch* launch, NpuProblem* problem) {
  Loaded& loaded = *static_cast<Model*>(device)->programs[program];
  return serve(*problem, "run a program", &loaded.described, [&] {
    on_card([&] {
      cann.require_no_failure();
      call.run(loaded, *launch, device);
    });
    cann.require_no_failure();
    call.write_updates();  // last, so that a call that fails changes no input
  });
}

void written(void* device, const void* start, i64 bytes) {
  if (is_forked()) return;  // and the lock may be held for ever
  const std::lock_guard<std::mutex> lock(turn);
  static_cast<Model*>(device)->card->mirrors.note_write(start, bytes);
}

void stop(void* device) {
  if (is_forked()) return;
  Model* model = static_cast<Model*>(device);
  NpuProblem unread;
  serve(model->closing ? *model->closing : unread, "unload a program", nullptr,
        [&] { on_card([&] { delete model; }); });
}

}  // namespace

const NpuDriver kDriver = {start, workspace_bytes, run, written, stop};

NpuStatus forget(const void* start, i64 bytes, NpuProblem* problem) {
  if (is_forked()) return NPU_OK;
  return serve(*problem, "free a tensor's copy", nullptr, [&] {
    if (const auto card = shared_card.lock()) on_card([&] { card->mirrors.forget(start, bytes); });
  });
}

}  // namespace npu::ascend

// Runs Programs through ACL. One copy serves all of a process's programs, in turn.
#include <exception>
#include <mutex>

#include "loaded.h"

namespace npu {
namespace {

constexpr size_t kStatusBytes = 64;  // what aclrtGetOverflowStatus writes

std::mutex turn;

// One call of a program.
class Run final : public Launcher {
 public:
  explicit Run(Loaded& loaded) : loaded_(loaded), program_(loaded.program) {}

  // Queued tasks use memory that is about to be freed or reused, so they finish first.
  ~Run() {
    if (!queued_) return;
    for (aclrtStream stream : loaded_.streams) NPU_NOTE(aclrtSynchronizeStream, stream);
  }

  // Returns the first task to overflow, or -1.
  int64_t execute(char* const* host, bool blocking) {
    const size_t count = program_.tasks.size();
    const size_t status_bytes = loaded_.watches_overflow ? count * kStatusBytes : 0;
    char* const arena = fill_table(host, program_.arena_bytes + status_bytes);
    char* const statuses = arena + program_.arena_bytes;
    copy_ports(host, 0, program_.inputs, ACL_MEMCPY_HOST_TO_DEVICE);
    queued_ = true;
    if (status_bytes) NPU_CHECK(aclrtResetOverflowStatus, loaded_.streams[0]);
    for (size_t index = 0; index < count; ++index) {
      cann.task = index;
      queue(program_.tasks.begin()[index]);
      if (status_bytes) {
        NPU_CHECK(aclrtGetOverflowStatus, statuses + index * kStatusBytes, kStatusBytes, stream());
      }
      if (blocking) NPU_CHECK(aclrtSynchronizeStream, stream());
    }
    cann.task = -1;
    for (aclrtStream stream : loaded_.streams) NPU_CHECK(aclrtSynchronizeStream, stream);
    queued_ = false;
    copy_ports(host, program_.inputs, program_.ports.size(), ACL_MEMCPY_DEVICE_TO_HOST);
    return status_bytes ? first_overflow(statuses, count) : -1;
  }

  aclTensor* tensor(int argument, aclDataType type, aclFormat format, List<int64_t> shape,
                    List<int64_t> strides, int64_t offset) override {
    int64_t storage = offset + 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      storage += (shape.begin()[axis] - 1) * strides.begin()[axis];
    }
    aclTensor* made = cann.aclCreateTensor(shape.begin(), shape.size(), type, strides.begin(),
                                           offset, format, &storage, 1, address(argument));
    if (!made) cann.fail("aclCreateTensor returned null");
    descriptions_.add([made] { NPU_NOTE(aclDestroyTensor, made); });
    return made;
  }

  // A list destroys its tensors.
  aclTensorList* list(aclTensor* just_made) override {
    aclTensorList* made = cann.aclCreateTensorList(&just_made, 1);
    if (!made) cann.fail("aclCreateTensorList returned null");
    descriptions_.replace_last([made] { NPU_NOTE(aclDestroyTensorList, made); });
    return made;
  }

  aclIntArray* integers(List<int64_t> values) override {
    aclIntArray* made = cann.aclCreateIntArray(values.begin(), values.size());
    if (!made) cann.fail("aclCreateIntArray returned null");
    descriptions_.add([made] { NPU_NOTE(aclDestroyIntArray, made); });
    return made;
  }

  aclScalar* scalar(float value) override { return scalar(&value, ACL_FLOAT); }
  aclScalar* scalar(int64_t value) override { return scalar(&value, ACL_INT64); }

  void* planner(int op) override { return loaded_.operators[op].first; }

  void enqueue(int op, int status, uint64_t bytes, aclOpExecutor* executor) override {
    const std::string name = program_.operators.begin()[op];
    cann.check((name + "GetWorkspaceSize").c_str(), status);
    void* scratch = nullptr;
    try {
      if (bytes) scratch = workspace(bytes);
    } catch (...) {
      NPU_NOTE(aclDestroyAclOpExecutor, executor);  // otherwise the op's second step does
      throw;
    }
    using Function = int (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);
    const auto function = reinterpret_cast<Function>(loaded_.operators[op].second);
    cann.check(name.c_str(), function(scratch, bytes, executor, stream()));
  }

  // A kernel with fixed sizes takes its pointers, packed, and nothing else.
  void launch(int binary, List<Pointer> pointers) override {
    std::vector<char*> packed;
    for (const Pointer& each : pointers) packed.push_back(address(each.argument) + each.bytes);
    NPU_CHECK(aclrtLaunchKernelWithHostArgs, loaded_.functions[binary], loaded_.blocks, stream(),
              nullptr, packed.data(), packed.size() * sizeof(char*), nullptr, 0);
  }

 private:
  // Another program may have moved the arena since the last call. Returns it.
  char* fill_table(char* const* host, size_t bytes) {
    std::unique_ptr<Memory>& arena = loaded_.shared->arena;
    if (!arena || arena->bytes < bytes) {
      arena.reset();
      arena = std::make_unique<Memory>(bytes);
    }
    for (const Port& port : program_.ports) {
      char* const given = host[table_.size()];
      table_.push_back(port.offset == Port::kOnCard ? given : arena->address + port.offset);
    }
    for (const auto& constant : loaded_.constants) table_.push_back(constant->address);
    for (int64_t offset : program_.temporaries) table_.push_back(arena->address + offset);
    return arena->address;
  }

  void copy_ports(char* const* host, size_t first, size_t end, aclrtMemcpyKind kind) {
    for (size_t slot = first; slot < end; ++slot) {
      const size_t bytes = program_.ports.begin()[slot].bytes;
      char *to = table_[slot], *from = host[slot];
      if (kind == ACL_MEMCPY_DEVICE_TO_HOST) std::swap(to, from);
      if (bytes) NPU_CHECK(aclrtMemcpy, to, bytes, from, bytes, kind);
    }
  }

  void queue(const Task& task) {
    task_ = &task;
    if (task.kind == Task::kRecord)
      NPU_CHECK(aclrtRecordEvent, loaded_.events[task.event], stream());
    if (task.kind == Task::kWait)
      NPU_CHECK(aclrtStreamWaitEvent, stream(), loaded_.events[task.event]);
    if (task.kind == Task::kLaunch) task.launch(*this);
    descriptions_.release();
  }

  // The status is sticky, so the first one that is set belongs to the task that overflowed.
  int64_t first_overflow(const char* statuses, size_t count) {
    constexpr size_t kWords = kStatusBytes / sizeof(uint32_t);
    std::vector<uint32_t> words(count * kWords);
    const size_t bytes = count * kStatusBytes;
    NPU_CHECK(aclrtMemcpy, words.data(), bytes, statuses, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
    for (size_t task = 0; task < count; ++task) {
      if (words[task * kWords]) return task;
    }
    return -1;
  }

  char* workspace(size_t bytes) {
    std::unique_ptr<Memory>& memory = loaded_.shared->workspaces[task_->stream];
    if (!memory || memory->bytes < bytes) {
      outgrown_.push_back(std::move(memory));  // queued tasks still use it
      memory = std::make_unique<Memory>(bytes);
    }
    return memory->address;
  }

  aclScalar* scalar(void* value, aclDataType type) {
    aclScalar* made = cann.aclCreateScalar(value, type);
    if (!made) cann.fail("aclCreateScalar returned null");
    descriptions_.add([made] { NPU_NOTE(aclDestroyScalar, made); });
    return made;
  }

  char* address(int argument) const {
    return table_[program_.slots.begin()[task_->first_slot + argument]];
  }
  aclrtStream stream() const { return loaded_.streams[task_->stream]; }

  Loaded& loaded_;
  const Program& program_;
  const Task* task_ = nullptr;
  bool queued_ = false;
  std::vector<char*> table_;
  std::vector<std::unique_ptr<Memory>> outgrown_;
  Owner descriptions_;
};

template <typename Request>
void serve(Report& report, Request request) {
  const std::lock_guard<std::mutex> lock(turn);
  cann.report = &report;
  cann.task = -1;
  try {
    request();
  } catch (const Failed&) {
  } catch (const std::exception& error) {
    cann.note(error.what());
  }
}

}  // namespace

// Each of these has failed if the report, which must start empty, has a message.

NPU_EXPORT void* npu_load(const Setup& setup, Report& report) {
  Loaded* result = nullptr;
  serve(report, [&] {
    cann.libraries.clear();
    for (void* const* each = setup.libraries; *each; ++each) cann.libraries.push_back(*each);
    cann.bind();
    NPU_CHECK(aclrtSetCurrentContext, setup.context);
    auto loaded = std::make_unique<Loaded>(setup);
    if (!report.message[0]) result = loaded.release();
  });
  return result;
}

// `host` has the address of each input and output. Returns the first task to overflow, or -1.
NPU_EXPORT int64_t npu_run(void* handle, char* const* host, bool blocking, Report& report) {
  int64_t overflow = -1;
  serve(report, [&] {
    Loaded& loaded = *static_cast<Loaded*>(handle);
    NPU_CHECK(aclrtSetCurrentContext, loaded.context);  // which is a property of the thread
    overflow = Run(loaded).execute(host, blocking);
  });
  return overflow;
}

NPU_EXPORT void npu_unload(void* handle, Report& report) {
  serve(report, [&] {
    const std::unique_ptr<Loaded> loaded(static_cast<Loaded*>(handle));
    NPU_NOTE(aclrtSetCurrentContext, loaded->context);
  });
}

}  // namespace npu

// Queues a Program's tasks through ACL, and waits for them.
#pragma once

#include <cstdlib>

#include "loaded.h"

namespace npu::ascend {

// One serves every call, so that its vectors stop growing.
class Execution final : public Launcher {
 public:
  // What a program needs in the arena, after its own bytes.
  static i64 status_bytes(const Loaded& loaded) {
    return loaded.watches_overflow ? loaded.program.tasks.size() * kStatusBytes : 0;
  }

  // `ports` has the address on the card of each input and output. Returns the first task to
  // overflow, or -1. Even after a failure, no task is left queued.
  i64 run(Loaded& loaded, const std::vector<char*>& ports) {
    loaded_ = &loaded;
    const Program& program = loaded.program;
    char* const arena = loaded.card.arena->address;
    char* const statuses = loaded.watches_overflow ? arena + program.arena_bytes : nullptr;
    table_ = ports;
    for (const auto& constant : loaded.constants) table_.push_back(constant->address);
    for (int64_t offset : program.temporaries) table_.push_back(arena + offset);
    try {
      queue_all(statuses);
      for (aclrtStream stream : loaded.streams) NPU_CHECK(aclrtSynchronizeStream, stream);
    } catch (...) {
      // Queued tasks use memory that is about to be freed or reused, so they finish first.
      for (aclrtStream stream : loaded.streams) NPU_NOTE(aclrtSynchronizeStream, stream);
      descriptions_.release();
      outgrown_.clear();
      throw;
    }
    outgrown_.clear();
    return statuses ? first_overflow(statuses, program.tasks.size()) : -1;
  }

  aclTensor* tensor(int argument, aclDataType type, aclFormat format, Items<int64_t> shape,
                    Items<int64_t> strides, int64_t offset) override {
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

  aclIntArray* integers(Items<int64_t> values) override {
    aclIntArray* made = cann.aclCreateIntArray(values.begin(), values.size());
    if (!made) cann.fail("aclCreateIntArray returned null");
    descriptions_.add([made] { NPU_NOTE(aclDestroyIntArray, made); });
    return made;
  }

  aclScalar* scalar(float value) override { return scalar(&value, ACL_FLOAT); }
  aclScalar* scalar(int64_t value) override { return scalar(&value, ACL_INT64); }

  void* planner(int op) override { return loaded_->operators[op].first; }

  void enqueue(int op, int status, uint64_t bytes, aclOpExecutor* executor) override {
    const char* name = loaded_->program.operators.begin()[op];
    if (status != ACL_SUCCESS) cann.check(std::string(name) + "GetWorkspaceSize", status);
    void* scratch = nullptr;
    try {
      if (bytes) scratch = workspace(bytes);
    } catch (...) {
      NPU_NOTE(aclDestroyAclOpExecutor, executor);  // otherwise the op's second step does
      throw;
    }
    using Function = int (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);
    const auto function = reinterpret_cast<Function>(loaded_->operators[op].second);
    cann.check(name, function(scratch, bytes, executor, stream()));
  }

  // A kernel with fixed sizes takes its pointers, packed, and nothing else.
  void launch(int binary, Items<Pointer> pointers) override {
    packed_.clear();
    for (const Pointer& each : pointers) packed_.push_back(address(each.argument) + each.bytes);
    NPU_CHECK(aclrtLaunchKernelWithHostArgs, loaded_->functions[binary], loaded_->blocks, stream(),
              nullptr, packed_.data(), packed_.size() * sizeof(char*), nullptr, 0);
  }

 private:
  static constexpr size_t kStatusBytes = 64;  // what aclrtGetOverflowStatus writes

  void queue_all(char* statuses) {
    const char* setting = std::getenv("ASCEND_LAUNCH_BLOCKING");
    const bool blocking = setting && std::string_view(setting) == "1";
    if (statuses) NPU_CHECK(aclrtResetOverflowStatus, loaded_->streams[0]);
    for (const Task& task : loaded_->program.tasks) {
      const i64 index = cann.task = &task - loaded_->program.tasks.begin();
      queue(task);
      if (statuses)
        NPU_CHECK(aclrtGetOverflowStatus, statuses + index * kStatusBytes, kStatusBytes, stream());
      if (blocking) NPU_CHECK(aclrtSynchronizeStream, stream());
    }
    cann.task = -1;
  }

  void queue(const Task& task) {
    task_ = &task;
    if (task.kind == Task::kRecord)
      NPU_CHECK(aclrtRecordEvent, loaded_->events[task.event], stream());
    if (task.kind == Task::kWait)
      NPU_CHECK(aclrtStreamWaitEvent, stream(), loaded_->events[task.event]);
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

  char* workspace(i64 bytes) {
    std::unique_ptr<CardMemory>& memory = loaded_->card.workspaces[task_->stream];
    if (!memory || memory->bytes < bytes) {
      outgrown_.push_back(std::move(memory));  // queued tasks still use it
      memory = std::make_unique<CardMemory>(bytes);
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
    return table_[loaded_->program.slots.begin()[task_->first_slot + argument]];
  }
  aclrtStream stream() const { return loaded_->streams[task_->stream]; }

  Loaded* loaded_ = nullptr;
  const Task* task_ = nullptr;
  std::vector<char*> table_, packed_;
  std::vector<std::unique_ptr<CardMemory>> outgrown_;
  Owner descriptions_;
};

}  // namespace npu::ascend

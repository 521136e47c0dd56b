// CANN's functions, found at run time, and the checks and releases that go with calling them.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "failure.h"
#include "program.h"

namespace npu::ascend {

constexpr int kNoContext = 107002, kOutOfMemory = 207001;  // ACL's statuses

// Those that acl.h declares. Their types come from there.
#define NPU_ACL_FUNCTIONS(X)       \
  X(aclGetRecentErrMsg)            \
  X(aclrtGetCurrentContext)        \
  X(aclrtSetCurrentContext)        \
  X(aclrtMalloc)                   \
  X(aclrtFree)                     \
  X(aclrtMemcpy)                   \
  X(aclrtCreateStream)             \
  X(aclrtSynchronizeStream)        \
  X(aclrtDestroyStream)            \
  X(aclrtCreateEventExWithFlag)    \
  X(aclrtRecordEvent)              \
  X(aclrtStreamWaitEvent)          \
  X(aclrtDestroyEvent)             \
  X(aclrtBinaryLoadFromData)       \
  X(aclrtBinaryGetFunction)        \
  X(aclrtLaunchKernelWithHostArgs) \
  X(aclrtBinaryUnLoad)             \
  X(aclrtGetDeviceSatMode)         \
  X(aclrtSetDeviceSatMode)         \
  X(aclrtSetStreamOverflowSwitch)  \
  X(aclrtResetOverflowStatus)      \
  X(aclrtGetOverflowStatus)

// Those of aclnn/acl_meta.h, with their results and parameters.
#define NPU_ACLNN_FUNCTIONS(X)                                                       \
  X(aclCreateTensor, aclTensor*, const int64_t* shape, uint64_t rank, aclDataType,   \
    const int64_t* strides, int64_t offset, aclFormat, const int64_t* storage_shape, \
    uint64_t storage_rank, void* data)                                               \
  X(aclCreateTensorList, aclTensorList*, const aclTensor* const*, uint64_t count)    \
  X(aclCreateIntArray, aclIntArray*, const int64_t* values, uint64_t count)          \
  X(aclCreateScalar, aclScalar*, void* value, aclDataType)                           \
  X(aclDestroyTensor, int, const aclTensor*)                                         \
  X(aclDestroyTensorList, int, const aclTensorList*)                                 \
  X(aclDestroyIntArray, int, const aclIntArray*)                                     \
  X(aclDestroyScalar, int, const aclScalar*)                                         \
  X(aclDestroyAclOpExecutor, int, aclOpExecutor*)

struct Cann {
#define NPU_FROM_HEADER(name) decltype(&::name) name = nullptr;
#define NPU_FROM_TABLE(name, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  NPU_ACL_FUNCTIONS(NPU_FROM_HEADER)
  NPU_ACLNN_FUNCTIONS(NPU_FROM_TABLE)

  std::vector<void*> libraries;
  i64 task = -1;  // that is being queued
  // The first thing that went wrong in the request that is being served.
  Failure failure{NPU_OK, {}};
  i64 failed_task = -1;

  void bind() {
#define NPU_BIND(name, ...) name = reinterpret_cast<decltype(name)>(find(#name));
    NPU_ACL_FUNCTIONS(NPU_BIND)
    NPU_ACLNN_FUNCTIONS(NPU_BIND)
  }

  void* find(const std::string& name) {
    for (void* library : libraries) {
      if (void* function = dlsym(library, name.c_str())) return function;
    }
    fail("CANN's libraries have no " + name + "; install a newer CANN, with its operators");
  }

  void note(NpuStatus status, const std::string& problem) {
    if (failure.status != NPU_OK) return;
    failure = {status, problem};
    failed_task = task;
  }

  void require_no_failure() const {
    if (failure.status != NPU_OK) throw failure;
  }

  [[noreturn]] void fail(const std::string& problem) {
    note(NPU_DEVICE_ERROR, problem);
    throw failure;
  }

  // For calls that release something, after which the rest must still be released.
  bool succeeded(const std::string_view function, int status) {
    if (status == ACL_SUCCESS) return true;
    std::string problem = std::string(function) + " returned " + std::to_string(status);
    if (const char* detail = aclGetRecentErrMsg(); detail && *detail) (problem += ": ") += detail;
    note(status == kOutOfMemory ? NPU_NO_MEMORY : NPU_DEVICE_ERROR, problem);
    return false;
  }

  void check(const std::string_view function, int status) {
    if (!succeeded(function, status)) throw failure;
  }
};

inline Cann cann;

#define NPU_CHECK(function, ...) cann.check(#function, cann.function(__VA_ARGS__))
#define NPU_NOTE(function, ...) cann.succeeded(#function, cann.function(__VA_ARGS__))

// Gives the thread its context back. Ours also moves it to our card, which the app or `torch_npu`
// would not notice. A thread that had none keeps ours, since ACL can't take one away.
class KeptContext {
 public:
  explicit KeptContext(Cann& acl) : acl_(acl) {
    const int status = acl.aclrtGetCurrentContext(&previous_);
    if (status != kNoContext) acl.succeeded("aclrtGetCurrentContext", status);
  }
  KeptContext(const KeptContext&) = delete;
  ~KeptContext() {
    if (previous_) acl_.succeeded("aclrtSetCurrentContext", acl_.aclrtSetCurrentContext(previous_));
  }

 private:
  Cann& acl_;
  aclrtContext previous_ = nullptr;
};

// Releases what was acquired, the last first.
class Owner {
 public:
  Owner() = default;
  Owner(const Owner&) = delete;
  ~Owner() { release(); }

  void add(std::function<void()> undo) { undos_.push_back(std::move(undo)); }
  void replace_last(std::function<void()> undo) { undos_.back() = std::move(undo); }

  void release() {
    for (; !undos_.empty(); undos_.pop_back()) undos_.back()();
  }

 private:
  std::vector<std::function<void()>> undos_;
};

struct CardMemory {
  explicit CardMemory(i64 bytes) : bytes(bytes) {
    void* memory = nullptr;
    const int status = cann.aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
    cann.check("aclrtMalloc of " + std::to_string(bytes) + " bytes", status);
    address = static_cast<char*>(memory);
  }
  CardMemory(const CardMemory&) = delete;
  ~CardMemory() { NPU_NOTE(aclrtFree, address); }

  // Returns `count`.
  i64 upload(const void* from, i64 count, i64 offset = 0) const {
    NPU_CHECK(aclrtMemcpy, address + offset, count, from, count, ACL_MEMCPY_HOST_TO_DEVICE);
    return count;
  }

  i64 bytes;
  char* address;
};

}  // namespace npu::ascend

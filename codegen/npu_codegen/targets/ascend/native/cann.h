// CANN's functions, found at run time, and the checks and releases that go with calling them.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "program.h"

namespace npu {

// The first thing that went wrong in a request.
struct Report {
  int64_t task;  // or -1
  char message[2048];
};

// Thrown once the report has the cause.
struct Failed {};

// Those that acl.h declares. Their types come from there.
#define NPU_ACL_FUNCTIONS(X)       \
  X(aclGetRecentErrMsg)            \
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
  Report* report = nullptr;  // of the request that is being served
  int64_t task = -1;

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

  void note(const std::string& problem) {
    if (report->message[0]) return;
    report->task = task;
    std::snprintf(report->message, sizeof report->message, "%s", problem.c_str());
  }

  [[noreturn]] void fail(const std::string& problem) {
    note(problem);
    throw Failed{};
  }

  // For calls that release something, after which the rest must still be released.
  bool succeeded(const char* function, int status) {
    if (status == ACL_SUCCESS) return true;
    const char* detail = aclGetRecentErrMsg();
    note(function + (" returned " + std::to_string(status)) + (detail ? ": " : "") +
         (detail ? detail : ""));
    return false;
  }

  void check(const char* function, int status) {
    if (!succeeded(function, status)) throw Failed{};
  }
};

inline Cann cann;

#define NPU_CHECK(function, ...) cann.check(#function, cann.function(__VA_ARGS__))
#define NPU_NOTE(function, ...) cann.succeeded(#function, cann.function(__VA_ARGS__))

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

  char* allocate(size_t bytes) {
    void* memory = nullptr;
    const int status = cann.aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
    cann.check(("aclrtMalloc of " + std::to_string(bytes) + " bytes").c_str(), status);
    add([memory] { NPU_NOTE(aclrtFree, memory); });
    return static_cast<char*>(memory);
  }

 private:
  std::vector<std::function<void()>> undos_;
};

}  // namespace npu

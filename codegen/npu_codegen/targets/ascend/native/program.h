// All that generated task code includes. A package has its own copy, and runs on the installed
// driver: so add virtual functions only at the end, and change no layout.
#pragma once

#include <acl/acl.h>

#include <cstdint>
#include <initializer_list>

#ifndef NPU_EXPORT
#define NPU_EXPORT extern "C" __attribute__((visibility("default")))
#endif

// The handles of the aclnn library.
struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclIntArray;
struct aclOpExecutor;

namespace npu::ascend {

template <typename T>
using Items = std::initializer_list<T>;

struct Pointer {
  int argument;
  int64_t bytes;
};

// What a task can do, on its stream and with its arguments. A failure is thrown.
class Launcher {
 public:
  // The descriptions last until the task has been queued. `offset` counts elements.
  virtual aclTensor* tensor(int argument, aclDataType type, aclFormat format, Items<int64_t> shape,
                            Items<int64_t> strides, int64_t offset) = 0;
  virtual aclIntArray* integers(Items<int64_t> values) = 0;
  virtual aclScalar* scalar(float value) = 0;
  virtual aclScalar* scalar(int64_t value) = 0;

  // The two steps of a library op: its GetWorkspaceSize function, and what to do with the answer.
  virtual void* planner(int op) = 0;
  virtual void enqueue(int op, int status, uint64_t workspace_bytes, aclOpExecutor* executor) = 0;

  virtual void launch(int binary, Items<Pointer> pointers) = 0;

  virtual aclTensorList* list(aclTensor* just_made) = 0;

 protected:
  ~Launcher() = default;
};

template <typename... Parameters>
struct Operator {
  int index;  // in Program::operators

  void operator()(Launcher& at, Parameters... arguments) const {
    using Planner = int (*)(Parameters..., uint64_t*, aclOpExecutor**);
    uint64_t bytes = 0;
    aclOpExecutor* executor = nullptr;
    const int status =
        reinterpret_cast<Planner>(at.planner(index))(arguments..., &bytes, &executor);
    at.enqueue(index, status, bytes, executor);
  }
};

struct Task {
  enum { kLaunch, kRecord, kWait } kind;
  int stream, event;
  void (*launch)(Launcher& at);
  int first_slot;  // its arguments start there in Program::slots
};

// The place in the arena of an input or an output. An input that nothing reads has no bytes.
struct Port {
  static constexpr int64_t kOnCard = -1;  // it has memory of its own, which outlasts a call
  int64_t offset, bytes;
};

// The argument table holds the inputs, outputs, constants and temporaries, in that order.
struct Program {
  Items<const char*> operators, binaries;
  Items<Port> ports;
  Items<int64_t> temporaries;  // offsets in the arena
  Items<Task> tasks;
  Items<int> slots;
  int inputs, constants, streams, events;
  int64_t arena_bytes;
};

}  // namespace npu::ascend

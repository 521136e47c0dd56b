// What a device gives to whoever runs a plan: its programs, behind a few C functions.
#pragma once

#include "npu.h"

extern "C" {

// Why a function failed. `task` and `detail` are the driver's own.
struct NpuProblem {
  int64_t task, detail;
  char message[1024];
};

struct NpuBlob {
  const void* data;  // at a multiple of 64
  int64_t bytes;
};

// What a loaded model lends to a driver. All of it lasts until `close`.
struct NpuSetup {
  const void* programs;  // the driver's own description of them
  const NpuBlob* blobs;  // mapped from the weight file
  const char* folder;    // of the weight file, and so of the device's other files
  // Says that some weights have been copied, and need not stay in memory. It may be null.
  void (*page_out)(const void* start, int64_t bytes);
  // For anything large. `Memory`, in memory.h, calls these.
  void* (*allocate)(void* allocator, size_t bytes, size_t alignment);
  void (*release)(void* allocator, void* memory, size_t bytes);
  void* allocator;
  const char *cache_folder, *soc;  // as in NpuOptions, for a deployed model. Each may be null
  const char* weights;  // the start of the weight file, which every instance has the same
};

// What a driver may assume of a tensor that is at the same address as in an earlier launch.
enum NpuRole : uint8_t {
  NPU_ARGUMENT,  // nothing
  NPU_WEIGHT,    // it is the same
  NPU_STATE,     // it is the same, but for this driver's writes and what `written` has told of
};

struct NpuLaunch {
  // The inputs and then the outputs, with the types and strides of the program's Graph.
  const NpuTensor* tensors;
  const NpuRole* roles;
  int64_t input_count, output_count;
  const int64_t* sizes;  // one for each of the Graph's symbols
  char* workspace;       // at a multiple of 64, and kept only for this launch
  // Calls `body(i, i + 1, closure)` for each i from `begin` to `end`, of which there are at most
  // `threads`. It has the type of PyTorch's `torch_parallel_for`.
  int (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                      void (*body)(int64_t, int64_t, void*), void* closure);
  int64_t threads;
  const void* probe;  // the driver's own, for profiling and tuning; or null
  bool is_trial = false;
  bool on_cpu = false;  // only for a driver that has `reject`
};

// `device` is the context of one loaded model, which all of its programs share. They are numbered
// from 0. A deployed model makes one call at a time, though not always on the same thread.
struct NpuDriver {
  NpuStatus (*open)(const NpuSetup* setup, void** device, NpuProblem* problem);
  int64_t (*workspace_bytes)(void* device, int64_t program, const int64_t* sizes, int64_t threads);
  // Fills the outputs, and writes the Graph's updates to the inputs. With NPU_DECLINED or
  // NPU_BAD_INDEX it has changed no input.
  NpuStatus (*run)(void* device, int64_t program, const NpuLaunch* launch, NpuProblem* problem);
  // Something else has written to this part of the state. It may be null.
  void (*written)(void* device, const void* start, int64_t bytes);
  void (*close)(void* device);
  // A deployed model calls it before a program's first launch, and before that call changes any
  // state. It may load the program. If it sets `identity`, to all about the chip and the tools that
  // a trial's verdict depends on, the verdict is cached. It may be null.
  NpuStatus (*prepare)(void* device, int64_t program, const char** identity,
                       NpuProblem* problem) = nullptr;
  // Null, unless the driver can run each program on the CPU too. It is told that `prepare` or the
  // trial has failed, and says whether to repeat both. If not, every launch is `on_cpu`. One that
  // it declines or fails is repeated so too. The CPU gets a trial of its own.
  bool (*reject)(void* device, int64_t program) = nullptr;
};
}

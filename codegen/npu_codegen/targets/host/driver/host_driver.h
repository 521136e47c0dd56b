// `host`'s side of driver.h. Python and deployed models both run their programs through it.
#pragma once

#include "driver.h"

extern "C" {

// `NpuSetup::programs` is an array of these.
struct NpuHostProgram {
  // Its generated `npu_run` and `npu_workspace_bytes`.
  int32_t (*run)(void* call, void* const* table, const int64_t* sizes);
  int64_t (*workspace_bytes)(const int64_t* sizes);
  int64_t arguments, streams;
  int64_t constant_count;
  void* const* constants;
};

// `NpuLaunch::probe`, with the `trace` and `tilings` of a `Call`.
struct NpuHostProbe {
  const void* trace;
  const uint8_t* tilings;
};
}

namespace npu {

// Strides are part of a program's code, so of the tensors it reads only the addresses. A problem's
// `task` is the one that met it, and its message is to be followed by that task's op. It keeps
// nothing between launches, so threads may run it at the same time.
extern const NpuDriver kHostDriver;

}  // namespace npu

// The driver as a library for Python. One copy serves all of a process's programs.
#include "ascend_driver.cpp"
#include "rows.cpp"
#include "tensor.cpp"

NPU_EXPORT const NpuDriver* npu_driver() { return &npu::ascend::kDriver; }

NPU_EXPORT NpuStatus npu_forget(const void* start, int64_t bytes, NpuProblem* problem) {
  return npu::ascend::forget(start, bytes, problem);
}

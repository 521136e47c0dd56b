#include "host_driver.h"

#include "program.h"

namespace npu {
namespace {

// The workspace holds the threads' scratch memory, the table of addresses, and the program's own.
i64 scratch_bytes(const NpuHostProgram& program, i64 threads) {
  return program.streams * threads * kScratchBytes;
}

i64 table_bytes(const NpuHostProgram& program) {
  return ceil_div((program.arguments + program.constant_count) * sizeof(void*), 4096) * 4096;
}

NpuStatus open(const NpuSetup* setup, void** device, NpuProblem*) {
  *device = const_cast<void*>(setup->programs);
  return NPU_OK;
}

i64 workspace_bytes(void* device, i64 number, const i64* sizes, i64 threads) {
  const NpuHostProgram& program = static_cast<const NpuHostProgram*>(device)[number];
  const i64 own = program.workspace_bytes(sizes);
  if (own < 0 || own >> 62) return -1;
  return scratch_bytes(program, threads) + table_bytes(program) + own;
}

NpuStatus report(NpuProblem& problem, NpuStatus status, const char* message) {
  for (char* to = problem.message; (*to++ = *message++);) continue;
  return status;
}

NpuStatus run_program(void* device, i64 number, const NpuLaunch* launch, NpuProblem* problem) {
  const NpuHostProgram& program = static_cast<const NpuHostProgram*>(device)[number];
  char* const after_scratch = launch->workspace + scratch_bytes(program, launch->threads);
  void** const table = reinterpret_cast<void**>(after_scratch);
  for (i64 at = 0; at < program.arguments; at++) table[at] = launch->tensors[at].data;
  for (i64 at = 0; at < program.constant_count; at++)
    table[program.arguments + at] = program.constants[at];

  Call call = {};
  call.parallel_for = launch->parallel_for;
  call.threads = launch->threads;
  call.scratch = launch->workspace;
  call.workspace = after_scratch + table_bytes(program);
  if (const auto* probe = static_cast<const NpuHostProbe*>(launch->probe)) {
    call.trace = static_cast<const Trace*>(probe->trace);
    call.tilings = probe->tilings;
  }
  const i32 fault = program.run(&call, table, launch->sizes);
  problem->task = call.faulty_task;
  problem->detail = call.detail;
  switch (fault) {
    case 0:
      return NPU_OK;
    case kBadIndex:
      return report(*problem, NPU_BAD_INDEX, "an index is out of range");
    case kZeroDivision:
      return report(*problem, NPU_BAD_VALUE, "ZeroDivisionError: integer division by zero");
    case kMisfit:
      return report(*problem, NPU_BAD_VALUE,
                    "a number can't be converted to its dtype without overflow");
    case kCustomError:
      return report(*problem, NPU_DEVICE_ERROR, "a custom kernel failed");
    default:
      return report(*problem, NPU_BAD_VALUE, "an ATen kernel failed");
  }
}

}  // namespace

const NpuDriver kHostDriver = {open, workspace_bytes, run_program, nullptr, [](void*) {}};

}  // namespace npu

#ifndef NPU_DEPLOYED
NPU_EXPORT const NpuDriver* npu_driver() { return &npu::kHostDriver; }
#endif

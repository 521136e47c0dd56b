// `ascend` behind the NpuDriver. Python fills these structs, and `deploy` writes them out.
#pragma once

#include "program.h"
#include "tensor.h"

namespace npu::ascend {

// As `_devices/ascend/description.py` gives it. Its ports are the launch's inputs and outputs, the
// outputs for its rows, each other update as a dense tensor, and then its checks.
struct Described {
  const Program* program;
  List<NpuBlob> binaries;
  List<i64> constants;  // which of the setup's blobs they are
  List<i64> rows;       // for `RowWriter`
  List<i64> updates;    // the inputs that it writes to
  List<i64> patched;    // those of the inputs on the card that are not state
  List<const char*> tasks;
  i64 checks;  // each is a float, which is not 0 if an index was out of range
  i64 watches_overflow;
};

// What `NpuSetup::programs` points to. Only `open` reads it, the blobs and the binaries.
struct Programs {
  List<Described> described;
  const char* const* digests;  // of the setup's blobs
  List<void*> libraries;       // CANN's
  aclrtContext context;
  i64 blocks;           // that the binaries were built for
  NpuProblem* closing;  // where `close` says what failed; or null
};

// What `NpuLaunch::probe` points to, for `run` to fill.
struct Probe {
  i64 sent_bytes, fetched_bytes;
  i64 sending_ns, running_ns, fetching_ns;
  i64 overflow;  // the first task to overflow, or -1
};

// All the models of a library take turns, since they share memory on the card.
extern const NpuDriver kDriver;

// Frees the card's copy of some state that is gone, while its model stays open.
NpuStatus forget(const void* start, i64 bytes, NpuProblem* problem);

}  // namespace npu::ascend

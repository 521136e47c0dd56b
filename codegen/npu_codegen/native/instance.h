// A loaded model: its weights, its state, and its devices.
#pragma once

#include <vector>

#include "memory.h"
#include "package.h"
#include "threads.h"
#include "weights.h"

namespace npu {

struct OpenDevice {
  const NpuDriver* driver = nullptr;  // null until it is open
  void* context = nullptr;
  NpuSetup setup = {};
  std::vector<NpuBlob> blobs;

  ~OpenDevice() {
    if (driver) driver->close(context);
  }
};

struct Readiness {
  bool on_device = false;  // it is prepared, and has passed its trial here
  bool is_rejected = false, on_cpu = false;
  std::string failures;  // on the way to that
};

struct Instance {
  explicit Instance(const NpuOptions& options);
  void reset_state();
  // Tells every device but `writer` of a write to the state.
  void note_write(const void* start, i64 bytes, const OpenDevice* writer = nullptr);

  std::string cache_folder, soc;
  NpuSetup setup = {};
  WeightFile file;
  Threads threads;
  std::vector<Memory> state;
  std::vector<OpenDevice> devices;
  std::vector<Readiness> readiness;  // of each program
};

}  // namespace npu

// Qualcomm's execution provider, on the NPU or on the emulator, and the chip that it stands for.
#pragma once

#include "described.h"
#include "ort.h"

namespace npu::hexagon {

// All instances share it. Like the libraries, it lasts as long as the process.
struct Libraries {
  ort::Env* env = nullptr;
  ort::MemoryInfo* memory = nullptr;
  const ort::ProviderDevice* device = nullptr;
  std::string backend;   // the path of QnnHtp
  std::string versions;  // of them all
  i64 process = 0;       // which has their threads

  bool is_forked() const { return process != os::process_id(); }
  void require_not_forked() const;
};

struct Provider {
  // Throws if a library or the NPU is missing, or the programs are for another chip.
  explicit Provider(const NpuSetup& setup);

  const char* emulated_chip = nullptr;  // its number; or null on hardware
  std::string identity;
  const Libraries* libraries;
};

}  // namespace npu::hexagon

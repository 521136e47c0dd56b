// The weight file, and the checks that it is this model's and is whole.
#pragma once

#include <string>

#include "os.h"
#include "threads.h"

namespace npu {

class WeightFile {
 public:
  WeightFile() = default;
  WeightFile(const WeightFile&) = delete;
  ~WeightFile();
  void open(const NpuOptions& options);
  void verify(Threads& threads) const;  // reads all of it
  void require_unchanged() const;

  char* at(i64 start) const { return const_cast<char*>(data_) + start; }
  const char* folder() const { return folder_.c_str(); }
  bool is_mapped() const { return mapped_.data; }

 private:
  os::MappedFile mapped_ = {};
  const char* data_ = nullptr;
  std::string name_, folder_;
};

}  // namespace npu

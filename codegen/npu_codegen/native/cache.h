// The folder in which an app lets a model keep what is slow to find out again. Processes may share
// it. An entry that is missing, damaged or can't be written only costs time, so that is no error.
#pragma once

#include "os.h"

namespace npu {

// CRC-32, as zlib has it.
uint32_t checksum(const void* data, i64 bytes);

class CacheEntry {
 public:
  // `key` is a file's name. `identity` is all else that the entry depends on.
  CacheEntry(const char* folder, const char* key, const std::string& identity);
  CacheEntry(const CacheEntry&) = delete;
  ~CacheEntry();

  // The data is null if there is no sound entry. It lasts as long as this does.
  NpuBlob read();
  // A file to write, which `keep` then makes the entry. If there is none, the entry is empty.
  const std::string& draft() const { return draft_; }
  void keep();
  void discard();

 private:
  void unmap();

  std::string identity_, path_, draft_;
  os::MappedFile mapped_ = {};
};

}  // namespace npu

// Large pieces of memory, from the app or from the system.
#pragma once

#include <utility>

#include "number.h"

namespace npu {

constexpr i64 kAlignment = 128;

inline i64 aligned(i64 bytes) { return plus(bytes, kAlignment - 1) / kAlignment * kAlignment; }

class Memory {
 public:
  Memory() = default;
  // `setup` must outlive it.
  Memory(const NpuSetup& setup, i64 bytes) : setup_(&setup), bytes_(aligned(bytes ? bytes : 1)) {
    if (bytes >= 0 && uint64_t(bytes_) <= SIZE_MAX)
      data_ = static_cast<char*>(setup.allocate(setup.allocator, bytes_, kAlignment));
    if (!data_) fail(NPU_NO_MEMORY, "can't allocate ", bytes, " bytes");
    if (uintptr_t(data_) % kAlignment == 0) return;
    setup.release(setup.allocator, data_, bytes_);
    fail(NPU_BAD_ARGUMENT, "`allocate` gave memory that is not at a multiple of ", kAlignment);
  }
  Memory(Memory&& other) noexcept { *this = std::move(other); }
  Memory& operator=(Memory&& other) noexcept {
    std::swap(setup_, other.setup_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Memory() {
    if (data_) setup_->release(setup_->allocator, data_, bytes_);
  }

  char* data() const { return data_; }
  i64 bytes() const { return bytes_; }

 private:
  const NpuSetup* setup_ = nullptr;
  char* data_ = nullptr;
  i64 bytes_ = 0;
};

}  // namespace npu

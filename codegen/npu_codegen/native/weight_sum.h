// Finds damage in a weight file, as fast as memory can be read. It is no signature.
#pragma once

#include <stdint.h>

namespace npu {

// The share of the 8-byte words from `first` to `end` in the file's checksum, which is the sum of
// all shares. `_deploy/weight_file.py` computes the same.
uint64_t weight_sum(const char* file, int64_t first, int64_t end);

}  // namespace npu

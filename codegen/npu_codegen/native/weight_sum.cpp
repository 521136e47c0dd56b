// A unit of its own, since it is optimised in every kind of build.
#include "weight_sum.h"

namespace npu {

// Each word is mixed with its place by SplitMix64's steps. They lose nothing, so a change to one
// word always changes the sum.
uint64_t weight_sum(const char* file, int64_t first, int64_t end) {
  uint64_t sum = 0;
#pragma GCC unroll 4
  for (int64_t at = first; at < end; at++) {
    uint64_t word;
    __builtin_memcpy(&word, file + 8 * at, 8);
    word += uint64_t(at) * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    sum += word ^ word >> 31;
  }
  return sum;
}

}  // namespace npu

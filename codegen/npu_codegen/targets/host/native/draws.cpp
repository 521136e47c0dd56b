// Dropout's masks from PyTorch's own generator, a Mersenne Twister. ATen takes its numbers one at a
// time, and this takes the same ones in vectors. `_devices/host/draws.py` checks that they are.
#include "program.h"

extern "C" int pthread_mutex_lock(void* mutex);
extern "C" int pthread_mutex_unlock(void* mutex);

namespace npu::aten {
namespace {

constexpr i64 kWords = 624, kShift = 397;

struct Twister {
  u64 seed;
  i32 left;  // one more than the words that remain
  bool seeded;
  u32 next;
  u32 words[kWords];
};

void* bound_mutex;
Twister* bound_twister;

NPU_INLINE u32 twisted(u32 word, u32 following, u32 far) {
  const u32 joined = (word & 0x80000000) | (following & 0x7fffffff);
  return far ^ (joined >> 1) ^ (-(following & 1) & 0x9908b0df);
}

void refill(Twister& twister) {
  constexpr i64 kBack = kWords - kShift;
  u32 old[kWords];
  u32* words = twister.words;
  __builtin_memcpy(old, words, sizeof old);
#pragma omp simd
  for (i64 i = 0; i < kBack; i++) words[i] = twisted(old[i], old[i + 1], old[i + kShift]);
#pragma omp simd safelen(64)
  for (i64 i = kBack; i < kWords - 1; i++) words[i] = twisted(old[i], old[i + 1], words[i - kBack]);
  words[kWords - 1] = twisted(old[kWords - 1], words[0], words[kShift - 1]);
  twister.left = kWords + 1;
  twister.next = 0;
}

void take_words(Twister& twister, i64 count, u32* to) {
  while (count > 0) {
    if (twister.left == 1) refill(twister);
    const i64 run = lesser<i64>(count, twister.left - 1);
    const u32* from = twister.words + twister.next;
#pragma omp simd
    for (i64 i = 0; i < run; i++) {
      u32 word = from[i];
      word ^= word >> 11;
      word ^= (word << 7) & 0x9d2c5680;
      word ^= (word << 15) & 0xefc60000;
      to[i] = word ^ (word >> 18);
    }
    twister.left -= run, twister.next += run, to += run, count -= run;
  }
}

// Two words make a fraction of 53 bits, and an element is true if that is below the probability.
void fill_mask(Twister& twister, f64 probability, i64 count, b8* mask) {
  constexpr i64 kAtOnce = 1024;
  const u64 limit = u64(__builtin_ceil(probability * 0x1p53));
  const u32 high_limit = limit >> 32, low_limit = u32(limit);
  u32 words[2 * kAtOnce];
  for (; count > 0; count -= kAtOnce, mask += kAtOnce) {
    const i64 run = lesser(count, kAtOnce);
    take_words(twister, 2 * run, words);
#pragma omp simd
    for (i64 i = 0; i < run; i++) {
      const u32 high = words[2 * i] & 0x1fffff, low = words[2 * i + 1];
      mask[i] = high < high_limit + (low < low_limit);
    }
  }
}

}  // namespace

NPU_EXPORT bool npu_draw_mask(void* mutex, void* state, f64 probability, i64 count, b8* mask) {
  Twister& twister = *static_cast<Twister*>(state);
  pthread_mutex_lock(mutex);
  // `set_state` takes counts that disagree.
  const bool is_sound = twister.left > 0 && twister.next + i64(twister.left) - 1 <= kWords;
  if (is_sound) fill_mask(twister, probability, count, mask);
  pthread_mutex_unlock(mutex);
  return is_sound;
}

NPU_EXPORT void npu_bind_generator(void* mutex, void* state) {
  bound_mutex = mutex;
  bound_twister = static_cast<Twister*>(state);
}

bool draw_mask(f64 probability, i64 count, b8* mask) {
  return bound_twister && npu_draw_mask(bound_mutex, bound_twister, probability, count, mask);
}

}  // namespace npu::aten

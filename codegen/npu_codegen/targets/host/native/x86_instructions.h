// The instructions of x86's matrix units, and which of them this build may use. The tests put a
// software model in this file's place, by defining its guard.
#ifndef NPU_X86_INSTRUCTIONS
#define NPU_X86_INSTRUCTIONS

#include "simd.h"

#define NPU_AVX512 (NPU_FULL_X86_VECTORS && NPU_LANES == 16)

namespace npu::x86 {

#if NPU_AVX512 && defined(__AVX512VNNI__)
#define NPU_VNNI 1
NPU_INLINE void dpbusd(IntVec& sum, Vec a, Vec b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
NPU_INLINE void dpwssd(IntVec& sum, Vec a, Vec b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#elif NPU_FULL_X86_VECTORS && NPU_LANES == 8 && defined(__AVXVNNI__)
#define NPU_VNNI 1
// Without the prefix, assemblers choose AVX-512's encoding.
NPU_INLINE void dpbusd(IntVec& sum, Vec a, Vec b) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
NPU_INLINE void dpwssd(IntVec& sum, Vec a, Vec b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
#endif

#if NPU_AVX512 && defined(__AVX512BF16__)
#define NPU_AVX512_BF16 1
NPU_INLINE void dpbf16ps(Vec& sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#endif

// Clang's names for these once had no underscore.
#if NPU_AVX512 && defined(__linux__) &&                  \
    ((defined(__AMX_BF16__) && defined(__AMX_INT8__)) || \
     (defined(__AMXBF16__) && defined(__AMXINT8__)))
#define NPU_AMX 1
// The compiler doesn't know of the tiles. Volatile statements keep their order, and the clobbers
// order them with the loads and stores around them.
NPU_INLINE void ldtilecfg(const void* from) {
  asm volatile("ldtilecfg (%0)" ::"r"(from) : "memory");
}
NPU_INLINE void sttilecfg(void* to) { asm volatile("sttilecfg (%0)" ::"r"(to) : "memory"); }
NPU_INLINE void tilerelease() { asm volatile("tilerelease"); }

template <int kTile>
NPU_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
NPU_INLINE void tileloadd(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
// For data that is not worth keeping in the L1 cache.
template <int kTile>
NPU_INLINE void tileloaddt1(const void* from, i64 stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
NPU_INLINE void tilestored(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
template <int kSum, int kLeft, int kRight>
NPU_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
}
template <int kSum, int kLeft, int kRight>
NPU_INLINE void tdpbusd() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
}

// Linux gives the tiles only to a process that has asked, and then to all of its threads.
constexpr i64 kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
inline bool request_tiles() {
  i64 result = kArchPrctl;
  asm volatile("syscall"
               : "+a"(result)
               : "D"(kRequestPermission), "S"(kTileData)
               : "rcx", "r11", "memory");
  return result == 0;
}
#endif

}  // namespace npu::x86

#endif

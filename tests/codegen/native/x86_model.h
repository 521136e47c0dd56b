// A software model of AMX, VNNI and AVX-512 BF16, after the operations and exceptions in Intel's
// Software Developer's Manual. Given to the compiler with -include, it takes the place of
// x86_instructions.h. Sixteen lanes get all three, and eight get VNNI.
//
// Where a processor would raise a fault, the program stops. Set DENY_TILES to play a system that
// refuses them.
#pragma once
#define NPU_X86_INSTRUCTIONS
#define NPU_X86_MODEL 1

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simd.h"

#define NPU_VNNI 1
#define NPU_AVX512_BF16 (NPU_LANES == 16)
#define NPU_AMX (NPU_LANES == 16)

// Out of line, which keeps the unrolled kernels quick to build.
#define MODELLED inline __attribute__((noinline))
#define FAULT_UNLESS(condition) \
  if (!(condition)) fprintf(stderr, "%s faults: %s\n", __func__, #condition), abort()

namespace npu::x86 {

// What has run, so that the checks can tell which unit they reached.
enum Kind { kTileHalves, kTileBytes, kVectorHalves, kVectorBytes, kVectorShorts, kKinds };
inline bool has_run[kKinds];
inline void note(Kind kind) {
  if (!__atomic_load_n(has_run + kind, __ATOMIC_RELAXED))
    __atomic_store_n(has_run + kind, true, __ATOMIC_RELAXED);
}

// Subnormal operands count as zero, and subnormal results become zero.
inline float flushed(float x) {
  const u32 bits = bit_cast<u32>(x);
  return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

inline float add_halves(float sum, u32 a, u32 b, int half) {
  auto part = [&](u32 word) { return flushed(bit_cast<float>(word >> 16 * half << 16)); };
  return flushed(__builtin_fmaf(part(a), part(b), flushed(sum)));
}

// Unsigned bytes times signed ones. Sums wrap.
inline u32 dot_of_bytes(u32 a, u32 b) {
  u32 sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += u8(a >> shift) * i8(b >> shift);
  return sum;
}

MODELLED void dpbusd(IntVec& sum, const Vec& a, const Vec& b) {
  note(kVectorBytes);
  for (int i = 0; i < kLanes; i++) sum[i] += dot_of_bytes(IntVec(a)[i], IntVec(b)[i]);
}

MODELLED void dpwssd(IntVec& sum, const Vec& a, const Vec& b) {
  note(kVectorShorts);
  for (int i = 0; i < kLanes; i++)
    for (int shift : (int[]){0, 16})
      sum[i] += i16(IntVec(a)[i] >> shift) * i16(IntVec(b)[i] >> shift);
}

// The odd elements are added first.
MODELLED void dpbf16ps(Vec& sum, const Vec& a, const Vec& b) {
  note(kVectorHalves);
  for (int i = 0; i < kLanes; i++)
    for (int half : (int[]){1, 0}) sum[i] = add_halves(sum[i], IntVec(a)[i], IntVec(b)[i], half);
}

// Each thread has its own. Palette 0 means that they are not configured.
struct Tiles {
  u8 configuration[64];
  u32 words[8][16][16];

  int rows(int tile) const { return configuration[48 + tile]; }
  int bytes(int tile) const {
    return configuration[16 + 2 * tile] | configuration[17 + 2 * tile] << 8;
  }
};
inline thread_local Tiles tiles;
inline bool is_permitted;

inline bool request_tiles() {
  __atomic_store_n(&is_permitted, !getenv("DENY_TILES"), __ATOMIC_RELAXED);
  return !getenv("DENY_TILES");
}

inline void tilerelease() { tiles = {}; }
inline void sttilecfg(void* to) { memcpy(to, tiles.configuration, 64); }

inline void ldtilecfg(const void* from) {
  tilerelease();
  const u8* bytes = static_cast<const u8*>(from);
  FAULT_UNLESS(bytes[0] <= 1);
  if (bytes[0] == 0) return;
  memcpy(tiles.configuration, from, 64);
  for (int at = 1; at < 64; at++) {
    const bool is_size = (at >= 16 && at < 32) || (at >= 48 && at < 56);
    FAULT_UNLESS(is_size || bytes[at] == 0);  // stricter than Intel about the row to start at
  }
  for (int tile = 0; tile < 8; tile++) {
    FAULT_UNLESS(tiles.rows(tile) <= 16 && tiles.bytes(tile) <= 64);
    FAULT_UNLESS((tiles.rows(tile) == 0) == (tiles.bytes(tile) == 0));
  }
}

inline void use_tile(int tile) {
  FAULT_UNLESS(__atomic_load_n(&is_permitted, __ATOMIC_RELAXED));
  FAULT_UNLESS(tiles.configuration[0] == 1 && tile >= 0 && tile < 8);
  FAULT_UNLESS(tiles.rows(tile) > 0 && tiles.bytes(tile) % 4 == 0);
}

template <int kTile>
MODELLED void tilezero() {
  use_tile(kTile);
  memset(tiles.words[kTile], 0, sizeof tiles.words[kTile]);
}

template <int kTile>
MODELLED void tileloadd(const void* from, i64 stride) {
  tilezero<kTile>();
  for (int row = 0; row < tiles.rows(kTile); row++)
    memcpy(tiles.words[kTile][row], static_cast<const char*>(from) + row * stride,
           tiles.bytes(kTile));
}

template <int kTile>
void tileloaddt1(const void* from, i64 stride) {
  tileloadd<kTile>(from, stride);
}

template <int kTile>
MODELLED void tilestored(void* to, i64 stride) {
  use_tile(kTile);
  for (int row = 0; row < tiles.rows(kTile); row++)
    memcpy(static_cast<char*>(to) + row * stride, tiles.words[kTile][row], tiles.bytes(kTile));
}

// `add(sums, left row, right tile, depth, columns)` for each row of the sums.
template <class Add>
void multiply_tiles(int sum, int left, int right, Add add) {
  use_tile(sum), use_tile(left), use_tile(right);
  FAULT_UNLESS(sum != left && sum != right && left != right);
  FAULT_UNLESS(tiles.rows(sum) == tiles.rows(left) && tiles.bytes(sum) == tiles.bytes(right));
  FAULT_UNLESS(tiles.bytes(left) / 4 == tiles.rows(right));
  for (int row = 0; row < tiles.rows(sum); row++)
    add(tiles.words[sum][row], tiles.words[left][row], tiles.words[right], tiles.rows(right),
        tiles.bytes(sum) / 4);
}

// Even and odd elements have sums of their own, which meet at the end.
MODELLED void add_row_of_halves(u32* sums, const u32* left, const u32 (*right)[16], int depth,
                                int columns) {
  float parts[2][16] = {};
  for (int k = 0; k < depth; k++)
    for (int half = 0; half < 2; half++)
      for (int n = 0; n < 16; n++)
        parts[half][n] = add_halves(parts[half][n], left[k], right[k][n], half);
  for (int n = 0; n < columns; n++)
    sums[n] = bit_cast<u32>(
        flushed(flushed(bit_cast<float>(sums[n])) + flushed(parts[0][n] + parts[1][n])));
}

MODELLED void add_row_of_bytes(u32* sums, const u32* left, const u32 (*right)[16], int depth,
                               int columns) {
  for (int k = 0; k < depth; k++)
    for (int n = 0; n < columns; n++) sums[n] += dot_of_bytes(left[k], right[k][n]);
}

template <int kSum, int kLeft, int kRight>
void tdpbf16ps() {
  note(kTileHalves);
  multiply_tiles(kSum, kLeft, kRight, add_row_of_halves);
}

template <int kSum, int kLeft, int kRight>
void tdpbusd() {
  note(kTileBytes);
  multiply_tiles(kSum, kLeft, kRight, add_row_of_bytes);
}

// What another library might leave behind on a thread.
inline void configure_otherwise() {
  u8 configuration[64] = {1};
  for (int tile = 0; tile < 8; tile++)
    configuration[16 + 2 * tile] = 12, configuration[48 + tile] = 3;
  ldtilecfg(configuration);
}

}  // namespace npu::x86

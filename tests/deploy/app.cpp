// An app with two models, its own pool and its own memory. Its arguments are their weight files.
#include <ATen/dlpack.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "npu_decoder.h"
#include "npu_padded.h"

#define SAME_PLACE(field) static_assert(offsetof(NpuTensor, field) == offsetof(DLTensor, field))
SAME_PLACE(device);
SAME_PLACE(ndim);
SAME_PLACE(dtype);
SAME_PLACE(strides);
SAME_PLACE(byte_offset);
static_assert(sizeof(NpuTensor) == sizeof(DLTensor) && int(NPU_BOOL) == kDLBool);

#define REQUIRE(condition) \
  if (!(condition)) return std::printf("line %d: %s\n", __LINE__, api->last_error()), 1

static long allocations, pieces, held_bytes, jobs;
static bool is_full;

void* operator new(size_t bytes) { return allocations++, std::malloc(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

static float x[512 * 64], y[512 * 64], first[512 * 64];

int main(int, char** paths) {
  const NpuApi *api = npu_decoder_api(NPU_VERSION), *other = npu_padded_api(NPU_VERSION);
  REQUIRE(!npu_decoder_api(NPU_VERSION + 1));
  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.threads = 3;
  options.parallel = [](void*, int32_t count, void (*task)(void*), void* closure) {
    for (jobs++; count--;) task(closure);
  };
  options.allocate = [](void*, size_t bytes, size_t alignment) -> void* {
    if (is_full) return nullptr;
    allocations++, pieces++, held_bytes += bytes;
    return std::memset(std::aligned_alloc(alignment, bytes), 0xff, bytes);
  };
  options.release = [](void*, void* memory, size_t bytes) {
    held_bytes -= bytes, std::free(std::memset(memory, 0xff, bytes));
  };
  NpuModel *model, *second;
  options.weights_path = paths[1];
  REQUIRE(api->open(&options, &model) == NPU_OK);
  options.weights_path = paths[2];
  REQUIRE(other->open(&options, &second) == NPU_OK);
  REQUIRE(api->reset_state(second) == NPU_BAD_ARGUMENT);

  for (int at = 0; at < 512 * 64; at++) x[at] = at % 7 - 3;
  int64_t shape[] = {2, 64};
  const NpuTensor in = npu_tensor(x, {NPU_FLOAT, 32, 1}, 2, shape);
  const NpuTensor out = npu_tensor(y, {NPU_FLOAT, 32, 1}, 2, shape);
  is_full = true;
  REQUIRE(api->run(model, "forward", &in, 1, &out, 1) == NPU_NO_MEMORY);
  is_full = false;
  REQUIRE(api->run(model, "forward", &in, 1, &out, 1) == NPU_OK);
  std::memcpy(first, y, sizeof y);
  shape[0] = 512;
  REQUIRE(api->run(model, "project", &in, 1, &out, 1) == NPU_OK && jobs > 0);

  const long before = allocations;
  REQUIRE(api->run(model, "project", &in, 1, &out, 1) == NPU_OK);
  shape[0] = 2;
  REQUIRE(api->reset_state(model) == NPU_OK);
  REQUIRE(api->run(model, "forward", &in, 1, &out, 1) == NPU_OK);
  REQUIRE(allocations == before && y[0] == y[0] && !std::memcmp(first, y, 2 * 64 * sizeof(float)));

  // Another instance packs nothing again, and the packed weights outlive the first.
  options.weights_path = paths[1];
  NpuModel* twin;
  REQUIRE(api->open(&options, &twin) == NPU_OK);
  const long opened = pieces;
  REQUIRE(api->run(twin, "forward", &in, 1, &out, 1) == NPU_OK);
  REQUIRE(pieces == opened + 1);  // its workspace
  api->close(model);
  REQUIRE(api->reset_state(twin) == NPU_OK);
  REQUIRE(api->run(twin, "forward", &in, 1, &out, 1) == NPU_OK);
  REQUIRE(!std::memcmp(first, y, 2 * 64 * sizeof(float)));

  api->close(twin);
  other->close(second);
  REQUIRE(held_bytes == 0);
}

// An app with two models, each with its own copy of the vendor's libraries. Its arguments are their
// weight files and a cache folder.
#include <link.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "npu_checked.h"
#include "npu_stepper.h"

#define REQUIRE(condition) \
  if (!(condition)) return std::fprintf(stderr, "line %d: %s\n", __LINE__, api->last_error()), 1

static long ours, vendors;
static bool is_counting;

static bool is_ours(void* code) {
  const auto holds = [](dl_phdr_info* library, size_t, void* code) -> int {
    if (!std::strstr(library->dlpi_name, "libnpu_")) return 0;
    const uintptr_t offset = uintptr_t(code) - library->dlpi_addr;
    for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum;
         part++)
      if (offset - part->p_vaddr < part->p_memsz) return 1;
    return 0;
  };
  return dl_iterate_phdr(holds, code);
}

void* operator new(size_t bytes) {
  if (is_counting) ++(is_ours(__builtin_return_address(0)) ? ours : vendors);
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

int main(int, char** paths) {
  const NpuApi *api = npu_stepper_api(NPU_VERSION), *other = npu_checked_api(NPU_VERSION);
  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.allocate = [](void*, size_t bytes, size_t alignment) -> void* {
    return ours++, std::memset(std::aligned_alloc(alignment, bytes), 0xff, bytes);
  };
  options.release = [](void*, void* memory, size_t) { std::free(memory); };
  options.cache_folder = paths[3];
  NpuModel *model, *second;
  options.weights_path = paths[1];
  REQUIRE(api->open(&options, &model) == NPU_OK);
  options.weights_path = paths[2];
  REQUIRE(other->open(&options, &second) == NPU_OK);
  REQUIRE(!std::strcmp(std::getenv("ORT_DISABLE_TELEMETRY"), "1"));

  int64_t ids[] = {3, 4}, at[] = {0, 1}, shape[] = {2, 64}, pair[] = {2};
  float y[2 * 64], first[2 * 64], a[] = {6, 1}, b[] = {2, 4}, quotient[2];
  const NpuType whole = {NPU_INT, 64, 1}, real = {NPU_FLOAT, 32, 1};
  const NpuTensor in[] = {npu_tensor(ids, whole, 1, shape), npu_tensor(at, whole, 1, shape)};
  const NpuTensor out = npu_tensor(y, real, 2, shape), result = npu_tensor(quotient, real, 1, pair);
  const NpuTensor operands[] = {npu_tensor(a, real, 1, pair), npu_tensor(b, real, 1, pair)};
  REQUIRE(api->run(model, "forward", in, 2, &out, 1) == NPU_OK && ours > 0);
  REQUIRE(other->run(second, "forward", operands, 2, &result, 1) == NPU_OK);
  REQUIRE(quotient[0] == 3 && quotient[1] == 0.25);
  std::memcpy(first, y, sizeof y);
  other->close(second);

  ours = 0, is_counting = true;
  REQUIRE(api->run(model, "forward", in, 2, &out, 1) == NPU_OK);
  REQUIRE(api->reset_state(model) == NPU_OK);
  REQUIRE(api->run(model, "forward", in, 2, &out, 1) == NPU_OK);
  is_counting = false;
  REQUIRE(ours == 0 && vendors > 0 && !std::memcmp(first, y, sizeof y));

  if (fork() == 0) {
    const bool refuses = api->run(model, "forward", in, 2, &out, 1) == NPU_DEVICE_ERROR;
    _exit(refuses && std::strstr(api->last_error(), "forked") ? 0 : 1);
  }
  int status;
  REQUIRE(wait(&status) > 0 && status == 0);
  api->close(model);
}

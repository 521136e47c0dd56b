// stress WEIGHTS OPENS CALLS: four threads share that many opens and calls of the tiny generator.
// Each has instances of its own, and all have one in common. Every answer is checked.
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "npu_model.h"
#include "require.h"

namespace {

constexpr int kThreads = 4, kLongest = 63;
const NpuApi& api = *npu_model_api(NPU_VERSION);
const int64_t kWords = api.methods[0].outputs[0].shape[2];
std::vector<float> expected;
std::atomic<long> held_bytes, pool_jobs;

NpuStatus call(NpuModel* model, int64_t start, int64_t count, float* logits) {
  std::vector<int64_t> ids(count), positions(count);
  std::iota(positions.begin(), positions.end(), start);
  for (int64_t at = 0; at < count; at++) ids[at] = positions[at] * 7 % kWords;
  int64_t shape[] = {1, count, kWords};
  const NpuTensor inputs[] = {npu_tensor(ids.data(), {NPU_INT, 64, 1}, 2, shape),
                              npu_tensor(positions.data(), {NPU_INT, 64, 1}, 1, shape + 1)};
  const NpuTensor output = npu_tensor(logits, {NPU_FLOAT, 32, 1}, 3, shape);
  NpuTensorInfo info;
  if (const NpuStatus status = api.output_info(model, "forward", inputs, 2, &info, 1))
    return status;
  REQUIRE(info.bytes == 4 * count * kWords);
  return api.run(model, "forward", inputs, 2, &output, 1);
}

void check_call(NpuModel* model, int64_t start, int64_t count) {
  std::vector<float> logits(1 + count * kWords);  // so that they are not aligned as vectors are
  REQUIRE(call(model, start, count, &logits[1]) == NPU_OK);
  for (int64_t at = 0; at < count * kWords; at++)
    REQUIRE(std::fabs(logits[1 + at] - expected[start * kWords + at]) < 1e-4);
}

NpuModel* open(const char* weights, int threads, bool own_memory, bool own_pool) {
  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.weights_path = weights;
  options.threads = threads;
  if (own_memory) {  // the sanitizer knows the bounds of these, and not of mapped pages
    options.allocate = [](void*, size_t bytes, size_t alignment) {
      held_bytes.fetch_add(bytes, std::memory_order_relaxed);
      return std::aligned_alloc(alignment, bytes);
    };
    options.release = [](void*, void* memory, size_t bytes) {
      held_bytes.fetch_sub(bytes, std::memory_order_relaxed);
      std::free(memory);
    };
  }
  if (own_pool) {
    options.parallel = [](void*, int32_t count, void (*task)(void*), void* closure) {
      pool_jobs.fetch_add(1, std::memory_order_relaxed);
      std::vector<std::thread> threads;
      while (count--) threads.emplace_back(task, closure);
      for (std::thread& thread : threads) thread.join();
    };
  }
  NpuModel* model;
  REQUIRE(api.open(&options, &model) == NPU_OK);
  return model;
}

void use(NpuModel* own, NpuModel* common, int calls, std::mt19937& random) {
  std::vector<float> spare(2 * kLongest * kWords);
  for (int64_t done = 0, seen = 0; done < calls; done++) {
    const int64_t count = done % 16 ? 1 + random() % 4 : kLongest - random() % 32;
    if (done % 5 == 4) {
      check_call(common, 0, count);
      if (random() % 8 == 0) REQUIRE(api.reset_state(common) == NPU_OK);
      continue;
    }
    if (seen + count > kLongest) {
      REQUIRE(api.reset_state(own) == NPU_OK);
      seen = 0;
    }
    if (done % 10 == 3) {  // the next answer shows that these changed no state
      REQUIRE(call(own, 2, kLongest, spare.data()) == NPU_BAD_INDEX);
      REQUIRE(std::strstr(api.last_error(), "out of range"));
      REQUIRE(call(own, 0, kLongest + 1, spare.data()) == NPU_BAD_ARGUMENT);
    }
    check_call(own, seen, count);
    seen += count;
  }
}

}  // namespace

int main(int count, char** words) {
  REQUIRE(count == 4);
  const int opens = std::stoi(words[2]), calls = std::stoi(words[3]);
  NpuModel* alone = open(words[1], 1, false, false);
  expected.resize(kLongest * kWords);
  REQUIRE(call(alone, 0, kLongest, expected.data()) == NPU_OK);
  api.close(alone);

  NpuModel* common = open(words[1], kThreads, false, false);
  std::vector<std::thread> threads;
  for (int first = 0; first < kThreads; first++) {
    threads.emplace_back([=] {
      std::mt19937 random(first);
      for (int at = first; at < opens; at += kThreads) {
        NpuModel* own = open(words[1], kThreads, at % 3, at % 7 == 1);
        use(own, common, calls / opens, random);
        api.close(own);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  api.close(common);
  REQUIRE(held_bytes == 0);
  REQUIRE(pool_jobs > 0);  // so the model is large enough to use its threads
}

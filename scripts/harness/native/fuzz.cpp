// fuzz WEIGHTS ROUNDS FILE.npy...: reads damaged copies of these files. It is for a sanitizer.
#include <memory>
#include <random>

#include "npu_model.h"
#include "npy.h"
#include "require.h"

namespace {

const NpuApi& api = *npu_model_api(NPU_VERSION);
std::mt19937_64 bits(0);

// Most changes are within the first `header` bytes.
std::string mutated(std::string file, size_t header) {
  static const char* const words[] = {"(",
                                      ")",
                                      ",",
                                      " ",
                                      "'",
                                      "0",
                                      "1",
                                      "-1",
                                      "True",
                                      "<f2",
                                      "|b1",
                                      "<c16",
                                      "<i0",
                                      "shape",
                                      "descr",
                                      "4294967296, ",
                                      "999999999999999999, ",
                                      "1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, ",
                                      "\xff\xff"};
  for (int changes = 1 + bits() % 4; changes-- && !file.empty();) {
    const size_t at = bits() % (bits() % 4 ? std::min(header, file.size()) : file.size());
    const std::string word = words[bits() % std::size(words)];
    const int kind = bits() % 16;
    if (kind < 3)
      file[at] ^= 1 << bits() % 8;
    else if (kind < 6)
      file[at] = char(bits());
    else if (kind < 10)
      file.replace(at, word.size(), word);
    else if (kind < 13)
      file.insert(at, word);
    else if (kind < 15)
      file.erase(at, 1 + bits() % 8);
    else
      file.resize(at);
  }
  return file;
}

// With nothing after it, so that reading past its end is seen.
std::shared_ptr<char> exact_copy(const std::string& file) {
  void* memory = nullptr;
  REQUIRE(!posix_memalign(&memory, 64, file.size()) && memory);
  std::memcpy(memory, file.data(), file.size());
  return {static_cast<char*>(memory), std::free};
}

NpuModel* opened(const char* file, size_t bytes, NpuStatus wanted) {
  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.weights = file;
  options.weights_bytes = bytes;
  options.threads = 1;
  NpuModel* model;
  REQUIRE(api.open(&options, &model) == wanted);
  return model;
}

}  // namespace

int main(int count, char** words) {
  REQUIRE(count > 3);
  const std::string weights = contents_of(words[1]);
  const long rounds = std::stol(words[2]);
  for (long round = 0; round < rounds / 10; round++) {
    const std::string file = mutated(weights, 64);
    const NpuStatus wanted = file == weights ? NPU_OK : NPU_BAD_WEIGHTS;
    api.close(opened(exact_copy(file).get(), file.size(), wanted));
  }

  const std::shared_ptr<char> whole = exact_copy(weights);
  NpuModel* model = opened(whole.get(), weights.size(), NPU_OK);
  std::vector<std::string> files;
  for (int at = 3; at < count; at++) files.push_back(contents_of(words[at]));
  long parsed = 0, ran = 0;
  for (long round = 0; round < rounds; round++) {
    const size_t chosen = round % files.size();
    const std::string file = mutated(files[chosen], 80);
    npy::Array damaged;
    try {
      damaged = npy::parse({exact_copy(file).get(), file.size()});
    } catch (const std::runtime_error&) {
      continue;
    }
    parsed++;
    // What npu_run does next.
    std::vector<npy::Array> arrays;
    std::vector<NpuTensor> inputs;
    for (size_t at = 0; at < files.size(); at++)
      arrays.push_back(at == chosen ? damaged : npy::parse(files[at]));
    for (npy::Array& array : arrays) inputs.push_back(array.tensor());
    NpuTensorInfo info;
    if (api.output_info(model, "forward", inputs.data(), count - 3, &info, 1)) continue;
    std::vector<char> result(info.bytes);
    const NpuTensor output = npu_tensor(result.data(), info.dtype, info.ndim, info.shape);
    ran += api.run(model, "forward", inputs.data(), count - 3, &output, 1) == NPU_OK;
  }
  api.close(model);
  REQUIRE(0 < ran && ran < parsed && parsed < rounds);
  std::printf("%ld of %ld .npy files parsed, and %ld ran\n", parsed, rounds, ran);
}

// For Python: Huawei's runtime for x86 Linux, which has only a C++ interface, and only the CPU.
#include <cstring>

#include "include/api/model.h"

using namespace mindspore;

// This build, unlike a phone's, shares weights by their addresses, even after they are freed. These
// take the place of its own functions, and share nothing.
namespace mindspore::lite {
struct PackWeightManager {
  void* MallocData(size_t);
  [[gnu::used]] void Free(void* data) { free(data); }
  [[gnu::used]] void* GetPackData(const void*, size_t n, bool* b) { return *b = 0, MallocData(n); }
  [[gnu::used]] void* ReplaceFp16Data(void*, size_t, bool* shared) { return *shared = 0, nullptr; }
};
}  // namespace mindspore::lite

extern "C" Model* npu_build(const char* path) {
  const auto context = std::make_shared<Context>();
  context->SetThreadNum(1);  // a pool wouldn't survive a fork
  context->MutableDeviceInfo().push_back(std::make_shared<CPUDeviceInfo>());
  auto model = std::make_unique<Model>();
  return model->Build(path, kMindIR_Lite, context).IsOk() ? model.release() : nullptr;
}

// `ports` has the address and the bytes of each input, and then of each output.
extern "C" bool npu_predict(Model* model, const std::pair<void*, size_t>* ports) {
  auto inputs = model->GetInputs(), outputs = model->GetOutputs();
  for (auto& x : inputs) std::memcpy(x.MutableData(), ports++->first, x.DataSize());
  if (model->Predict(inputs, &outputs).IsError()) return false;
  for (auto& y : outputs) {
    if (y.DataSize() != ports->second) return false;
    std::memcpy(ports++->first, y.MutableData(), y.DataSize());
  }
  return true;
}

extern "C" void npu_free(Model* model) { delete model; }

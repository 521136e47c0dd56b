// The C interface as a C++ class, for the examples. A failure is thrown.
#pragma once

#include <cstring>
#include <stdexcept>
#include <vector>

#include "npu_model.h"

constexpr NpuType kFloat32 = {NPU_FLOAT, 32, 1}, kInt64 = {NPU_INT, 64, 1};

class Model {
 public:
  explicit Model(const char* weights) {
    NpuOptions options = NPU_DEFAULT_OPTIONS;
    options.weights_path = weights;
    check(api_.open(&options, &model_));
  }
  Model(const Model&) = delete;
  ~Model() { api_.close(model_); }

  // The types and shapes of the outputs for these inputs.
  std::vector<NpuTensorInfo> describe(const char* method, const std::vector<NpuTensor>& inputs) {
    std::vector<NpuTensorInfo> infos;
    for (int at = 0; at < api_.method_count; at++)
      if (!std::strcmp(api_.methods[at].name, method)) infos.resize(api_.methods[at].output_count);
    check(api_.output_info(model_, method, inputs.data(), int(inputs.size()), infos.data(),
                           int(infos.size())));
    return infos;
  }

  void run(const char* method, const std::vector<NpuTensor>& inputs,
           const std::vector<NpuTensor>& outputs) {
    check(api_.run(model_, method, inputs.data(), int(inputs.size()), outputs.data(),
                   int(outputs.size())));
  }

  // For a method whose one output is float32 scores: those of its last row.
  std::vector<float> scores(const char* method, const std::vector<NpuTensor>& inputs) {
    std::vector<NpuTensorInfo> infos = describe(method, inputs);
    if (infos.size() != 1 || infos[0].ndim == 0 || infos[0].bytes == 0)
      throw std::runtime_error("the method must return one tensor of scores");
    NpuTensorInfo& info = infos[0];
    std::vector<float> all(info.bytes / (info.dtype.bits / 8));
    run(method, inputs, {npu_tensor(all.data(), kFloat32, info.ndim, info.shape)});
    return {all.end() - info.shape[info.ndim - 1], all.end()};
  }

  void reset_state() { check(api_.reset_state(model_)); }

 private:
  void check(NpuStatus status) const {
    if (status != NPU_OK) throw std::runtime_error(api_.last_error());
  }

  const NpuApi& api_ = *npu_model_api(NPU_VERSION);
  NpuModel* model_ = nullptr;
};

// measure (npu | onnxruntime) LIBRARY FILE THREADS ANSWER INPUT.npy...
// Opens a model, calls it, and prints its CPU seconds and peak kB so far. The first output must be
// like ANSWER. Then for each count that it reads, it prints the wall and CPU time of so many calls.
#include <dlfcn.h>

#include <chrono>
#include <ctime>
#include <functional>
#include <iostream>

#include "npy.h"
#include "require.h"

namespace {

struct Setting {
  void* library;
  const char* file;
  int threads;
  std::vector<npy::Array> inputs;
};
using Call = std::function<const void*()>;  // gives the first output's data

Call open_deployed(Setting& setting) {
  const auto find = dlsym(setting.library, "npu_model_api");
  const NpuApi* api = reinterpret_cast<const NpuApi* (*)(int32_t)>(find)(NPU_VERSION);
  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.weights_path = setting.file;
  options.threads = setting.threads;
  NpuModel* model;
  REQUIRE(!api->open(&options, &model));
  std::vector<NpuTensor> inputs, outputs;
  for (npy::Array& array : setting.inputs) inputs.push_back(array.tensor());
  auto& infos = *new std::vector<NpuTensorInfo>(api->methods[0].output_count);
  REQUIRE(
      !api->output_info(model, "forward", inputs.data(), inputs.size(), &infos[0], infos.size()));
  for (NpuTensorInfo& info : infos) {
    void* data = std::aligned_alloc(64, (info.bytes + 63) / 64 * 64);
    outputs.push_back(npu_tensor(data, info.dtype, info.ndim, info.shape));
  }
  return [=] {
    REQUIRE(!api->run(model, "forward", inputs.data(), inputs.size(), &outputs[0], outputs.size()));
    return outputs[0].data;
  };
}

// Places in ONNX Runtime's table of C functions, which only ever grows at its end.
enum Function {
  kCreateEnv = 3,
  kDisableTelemetryEvents = 6,
  kCreateSession = 7,
  kRun = 9,
  kCreateSessionOptions = 10,
  kSetIntraOpNumThreads = 24,
  kSessionGetOutputCount = 31,
  kSessionGetInputName = 36,
  kSessionGetOutputName = 37,
  kCreateTensorWithDataAsOrtValue = 49,
  kGetTensorMutableData = 51,
  kCreateCpuMemoryInfo = 69,
  kGetAllocatorWithDefaultOptions = 78,
};

Call open_onnxruntime(Setting& setting) {
  using Finder = void* const* (*)(uint32_t version);
  const auto base = reinterpret_cast<const Finder* (*)()>(dlsym(setting.library, "OrtGetApiBase"));
  const auto ort = [table = (*base())(11)](Function function, auto... arguments) {
    REQUIRE(!reinterpret_cast<void* (*)(decltype(arguments)...)>(table[function])(arguments...));
  };
  constexpr int kLogErrors = 3, kFloat = 1, kInt64 = 7;
  void *environment, *options, *session, *memory, *allocator;
  ort(kCreateEnv, kLogErrors, "measure", &environment);
  ort(kDisableTelemetryEvents, environment);
  ort(kCreateSessionOptions, &options);
  ort(kSetIntraOpNumThreads, options, setting.threads);
  ort(kCreateSession, environment, setting.file, options, &session);
  ort(kCreateCpuMemoryInfo, 0, 0, &memory);
  ort(kGetAllocatorWithDefaultOptions, &allocator);
  size_t count;
  ort(kSessionGetOutputCount, session, &count);
  std::vector<void*> inputs(setting.inputs.size()), outputs(count);
  std::vector<char*> input_names(inputs.size()), output_names(count);
  for (size_t at = 0; at < count; at++)
    ort(kSessionGetOutputName, session, at, allocator, &output_names[at]);
  for (size_t at = 0; at < inputs.size(); at++) {
    npy::Array& x = setting.inputs[at];
    ort(kSessionGetInputName, session, at, allocator, &input_names[at]);
    ort(kCreateTensorWithDataAsOrtValue, memory, x.data.data(), x.data.size(), x.shape.data(),
        x.shape.size(), x.dtype.code == NPU_FLOAT ? kFloat : kInt64, &inputs[at]);
  }
  return [=]() mutable {
    ort(kRun, session, nullptr, input_names.data(), inputs.data(), inputs.size(),
        output_names.data(), count, outputs.data());
    void* data;
    ort(kGetTensorMutableData, outputs[0], &data);
    return data;
  };
}

double cpu_seconds() { return double(std::clock()) / CLOCKS_PER_SEC; }

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

int main(int count, char** words) {
  REQUIRE(count > 6);
  Setting setting{dlopen(words[2], RTLD_LAZY), words[3], std::stoi(words[4]), {}};
  REQUIRE(setting.library);
  for (int at = 6; at < count; at++) setting.inputs.push_back(npy::parse(contents_of(words[at])));
  const Call call = (std::strcmp(words[1], "npu") ? open_onnxruntime : open_deployed)(setting);
  const void* answer = call();
  const std::string status = contents_of("/proc/self/status");
  std::cout << cpu_seconds() << " " << std::stol(status.substr(status.find("VmHWM:") + 6))
            << std::endl;

  const std::string maps = contents_of("/proc/self/maps");
  REQUIRE(maps.find("/libtorch") == maps.npos && maps.find("/libpython") == maps.npos);
  const std::vector<char> wanted = npy::parse(contents_of(words[5])).data;
  float error = 0, largest = 0;
  for (size_t at = 0; at < wanted.size() / 4; at++) {
    const float value = reinterpret_cast<const float*>(wanted.data())[at];
    error = std::max(std::abs(static_cast<const float*>(answer)[at] - value), error);
    REQUIRE(error == error);
    largest = std::max(largest, std::abs(value));
  }
  REQUIRE(error <= 1e-4 * largest);

  for (std::string line; std::getline(std::cin, line);) {
    const double wall = wall_seconds(), cpu = cpu_seconds();
    for (int left = std::stoi(line); left--;) call();
    std::cout << wall_seconds() - wall << " " << cpu_seconds() - cpu << std::endl;
  }
  std::_Exit(0);
}

// MindSpore Lite as HarmonyOS has it, in libmindspore_lite_ndk.so.
#pragma once

#include <mindspore/model.h>

#include <cstring>
#include <functional>
#include <memory>

#include "tensor.h"

namespace npu::harmony {

struct Settings {
  const char* npu;  // the start of its name among NNRt's devices; or null for the CPU
  int threads, power, priority;
  const char *bandwidth, *cache_folder, *cache_version;
};

using Buffer = std::pair<void*, size_t>;
// It takes the file's inputs and then its outputs. A failure is thrown.
using Model = std::function<void(List<Buffer> ports)>;

// Only the name tells. MindSpore Lite would leave another device's model to the CPU, unseen.
inline size_t find_npu(const char* prefix) {
  size_t count = 0, id = 0, found = 0;
  NNRTDeviceDesc* all = OH_AI_GetAllNNRTDeviceDescs(&count);
  for (size_t at = 0; all && at < count && !found; at++) {
    const NNRTDeviceDesc* one = OH_AI_GetElementOfNNRTDeviceDescs(all, at);
    found = !std::strncmp(OH_AI_GetNameFromNNRTDeviceDesc(one), prefix, std::strlen(prefix));
    id = OH_AI_GetDeviceIdFromNNRTDeviceDesc(one);
  }
  if (all) OH_AI_DestroyAllNNRTDeviceDescs(&all);
  if (!found) fail(NPU_DEVICE_ERROR, "there is no NPU: no device of NNRt is named ", prefix, "*");
  return id;
}

inline void require(bool holds, const char* problem) {
  if (!holds) fail(NPU_DEVICE_ERROR, problem);
}

inline Model build(const std::string& path, const Settings& settings) {
  const bool is_npu = settings.npu;
  const size_t id = is_npu ? find_npu(settings.npu) : 0;
  const auto destroy = [](void* handle) { OH_AI_ModelDestroy(&handle); };
  const std::shared_ptr<void> model(OH_AI_ModelCreate(), destroy);
  // The context owns the device, and a build gives the context to the model, even if it fails.
  const auto context = OH_AI_ContextCreate();
  const auto device = OH_AI_DeviceInfoCreate(is_npu ? OH_AI_DEVICETYPE_NNRT : OH_AI_DEVICETYPE_CPU);
  if (!model || !context || !device) throw std::bad_alloc();
  const auto extend = [&](const char* name, const char* text) {
    if (text) OH_AI_DeviceInfoAddExtension(device, name, text, std::strlen(text));
  };
  OH_AI_ContextSetThreadNum(context, settings.threads);
  OH_AI_DeviceInfoSetEnableFP16(device, is_npu);
  if (is_npu) {
    OH_AI_DeviceInfoSetDeviceId(device, id);
    OH_AI_DeviceInfoSetPerformanceMode(device, OH_AI_PerformanceMode(settings.power));
    OH_AI_DeviceInfoSetPriority(device, OH_AI_Priority(settings.priority));
    extend("BandMode", settings.bandwidth);
    extend("CachePath", settings.cache_folder);
    extend("CacheVersion", settings.cache_version);
  }
  OH_AI_ContextAddDeviceInfo(context, device);
  require(!OH_AI_ModelBuildFromFile(model.get(), path.c_str(), OH_AI_MODELTYPE_MINDIR, context),
          is_npu ? "the NPU's driver rejects the model" : "MindSpore Lite can't build the model");
  return [model, is_npu](List<Buffer> ports) {
    auto inputs = OH_AI_ModelGetInputs(model.get()), outputs = OH_AI_ModelGetOutputs(model.get());
    const char* const misfit = "the model has other inputs or outputs than the program";
    require(i64(inputs.handle_num + outputs.handle_num) == ports.size, misfit);
    const Buffer* port = ports.data;
    const auto data_of = [&](OH_AI_TensorHandle x) {
      void* const data = OH_AI_TensorGetMutableData(x);
      require(data && OH_AI_TensorGetDataSize(x) == port->second, misfit);
      return data;
    };
    for (size_t at = 0; at < inputs.handle_num; at++, port++)
      std::memcpy(data_of(inputs.handle_list[at]), port->first, port->second);
    if (OH_AI_ModelPredict(model.get(), inputs, &outputs, nullptr, nullptr))
      fail(NPU_DECLINED, is_npu ? "the NPU's driver failed" : "MindSpore Lite's CPU failed");
    for (size_t at = 0; at < outputs.handle_num; at++, port++)
      std::memcpy(port->first, data_of(outputs.handle_list[at]), port->second);
  };
}

}  // namespace npu::harmony

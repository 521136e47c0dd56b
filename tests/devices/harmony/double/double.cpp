// A strict stand-in for libmindspore_lite_ndk.so. Models run on Huawei's real CPU runtime. Its
// "NPU" rounds each op's operands and results to float16. It says nothing of what a Kirin chip
// does.
//
// DOUBLE_DEVICES has NNRt's devices, with spaces between. DOUBLE_NPU is how the NPU behaves:
// "saturates", "overflows" (to infinity), "refuses", "errs" or "fails". DOUBLE_LOG names a file
// that gets a line for each build, each prediction and each misuse.
#include <mindspore/context.h>
#include <mindspore/model.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

#include "half.h"
#include "include/api/model.h"

using mindspore::MSTensor;
using std::string;

struct NNRTDeviceDesc {
  char name[128];
};

namespace {

const string kPrecompiled = "PRECOMPILED";  // before a model, it stands for the offline tool's work
// Some of those that NNRt's driver interface converts, in lite_graph_to_hdi_model_v2_1.cpp.
const string kOps =
    " Activation AddFusion BroadcastTo Cast Concat Conv2DFusion DivFusion Equal Erf ExpFusion"
    " Floor Gather LayerNormFusion Less LessEqual Log MatMulFusion MaxPoolFusion Maximum Minimum"
    " MulFusion NotEqual PowFusion QuantDTypeCast ReduceFusion Reshape Round Sin SliceFusion"
    " Softmax Sqrt SubFusion Transpose Where ";
constexpr size_t kFirstId = 70001;

enum Kind { kList, kDevice, kContext, kModel, kTensor };
std::map<const void*, Kind> live;  // those that the caller may use

string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
void note(const string& line) {
  std::ofstream(setting("DOUBLE_LOG"), std::ios::app) << line << "\n";
}

void require(bool holds, const string& misuse) {
  if (holds) return;
  note("misuse=" + misuse);
  throw std::logic_error(misuse);
}

template <class T>
T* lend(T* handle, Kind kind) {
  return live[handle] = kind, handle;
}

template <class T>
T& use(const void* handle, Kind kind) {
  require(live.count(handle) && live[handle] == kind, "a handle is freed, given away or unknown");
  return *static_cast<T*>(const_cast<void*>(handle));
}

std::vector<string> devices() {
  std::vector<string> names;
  std::istringstream words(setting("DOUBLE_DEVICES"));
  for (string name; words >> name;) names.push_back(name);
  return names;
}

string read_file(const string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  return bytes.str();
}

struct Device {
  bool is_nnrt;
  std::map<string, string> settings;
};

struct Context {
  std::unique_ptr<Device> device;
  int threads = 0;
};

struct Model {
  std::unique_ptr<Context> context;
  string device, bytes;
  mindspore::Model real;
  std::vector<MSTensor> tensors[2];
  std::vector<void*> handles[2];
};

void set_for_nnrt(void* handle, const string& name, const string& value) {
  Device& device = use<Device>(handle, kDevice);
  require(device.is_nnrt, name + " is only for NNRt");
  require(device.settings.emplace(name, value).second, name + " is set twice");
}

// As NNRt does, it goes by the folder and the version alone, and refuses a version that is lower.
bool through_cache(std::map<string, string>& settings, string& bytes) {
  if (!settings.count("CachePath")) return true;
  const string model = settings["CachePath"] + "/model",
               version = settings["CachePath"] + "/version";
  const string &given = settings["CacheVersion"], stored = read_file(version);
  require(given == std::to_string(uint32_t(atol(given.c_str()))), "the version is no uint32");
  if (atol(stored.c_str()) > atol(given.c_str())) return false;
  settings["cached"] = stored == given ? "yes" : "no";
  if (stored == given) return bytes = read_file(model), true;
  require(bool(std::ofstream(model) << bytes), "the cache's folder doesn't exist");
  return bool(std::ofstream(version) << given);
}

void round_all(const std::vector<MSTensor>& tensors) {
  const float largest = setting("DOUBLE_NPU") == "overflows" ? INFINITY : 65504;
  for (const MSTensor& x : tensors) {
    float* const data = static_cast<float*>(const_cast<void*>(x.Data().get()));
    if (!data || x.DataType() != mindspore::DataType::kNumberTypeFloat32) continue;
    for (int64_t at = 0, count = x.ElementNum(); at < count; at++)
      data[at] = npu::from_half(npu::to_half(std::fmax(std::fmin(data[at], largest), -largest)));
  }
}

OH_AI_TensorHandleArray tensors_of(void* handle, int side) {
  Model& model = use<Model>(handle, kModel);
  require(!model.device.empty(), "the model is not built");
  return {model.handles[side].size(), model.handles[side].data()};
}

}  // namespace

extern "C" size_t double_live_handles() { return live.size(); }

NNRTDeviceDesc* OH_AI_GetAllNNRTDeviceDescs(size_t* count) {
  if (!(*count = devices().size())) return nullptr;
  auto* const all = new NNRTDeviceDesc[*count];
  for (size_t at = 0; at < *count; at++) std::strcpy(all[at].name, devices()[at].c_str());
  return lend(all, kList);
}

NNRTDeviceDesc* OH_AI_GetElementOfNNRTDeviceDescs(NNRTDeviceDesc* all, size_t at) {
  require(at < devices().size(), "there is no such device");
  return &use<NNRTDeviceDesc>(all, kList) + at;
}

size_t OH_AI_GetDeviceIdFromNNRTDeviceDesc(const NNRTDeviceDesc* one) {
  const auto list = --live.upper_bound(one);
  return kFirstId + (one - &use<NNRTDeviceDesc>(list->first, kList));
}

const char* OH_AI_GetNameFromNNRTDeviceDesc(const NNRTDeviceDesc* one) {
  return OH_AI_GetDeviceIdFromNNRTDeviceDesc(one), one->name;
}

void OH_AI_DestroyAllNNRTDeviceDescs(NNRTDeviceDesc** all) {
  delete[] &use<NNRTDeviceDesc>(*all, kList);
  live.erase(*all);
  *all = nullptr;
}

void* OH_AI_DeviceInfoCreate(OH_AI_DeviceType type) {
  require(type == 0 || type == 60, "the device is neither the CPU nor NNRt");
  return lend(new Device{type == 60, {}}, kDevice);
}

void OH_AI_DeviceInfoSetDeviceId(void* device, size_t id) {
  require(id - kFirstId < devices().size(), "no device has this id");
  set_for_nnrt(device, "device", devices()[id - kFirstId]);
}

void OH_AI_DeviceInfoSetEnableFP16(void* device, bool on) {
  use<Device>(device, kDevice).settings["fp16"] = on ? "yes" : "no";
}

void OH_AI_DeviceInfoSetPerformanceMode(void* device, OH_AI_PerformanceMode mode) {
  set_for_nnrt(device, "power", std::to_string(mode));
}

void OH_AI_DeviceInfoSetPriority(void* device, OH_AI_Priority priority) {
  set_for_nnrt(device, "priority", std::to_string(priority));
}

OH_AI_Status OH_AI_DeviceInfoAddExtension(void* device, const char* name, const char* value,
                                          size_t bytes) {
  require(bytes && !std::memchr(value, 0, bytes), "an extension is empty, or counts its NUL");
  set_for_nnrt(device, name, {value, bytes});
  return OH_AI_STATUS_SUCCESS;
}

void* OH_AI_ContextCreate() { return lend(new Context, kContext); }

void OH_AI_ContextSetThreadNum(void* context, int32_t count) {
  use<Context>(context, kContext).threads = count;
}

void OH_AI_ContextAddDeviceInfo(void* handle, void* device) {
  Context& context = use<Context>(handle, kContext);
  require(!context.device, "a second device would take ops from the first, unseen");
  context.device.reset(&use<Device>(device, kDevice));
  live.erase(device);
}

void* OH_AI_ModelCreate() { return lend(new Model, kModel); }

void OH_AI_ModelDestroy(void** handle) {
  Model* const model = &use<Model>(*handle, kModel);
  for (const auto& side : model->handles)
    for (void* tensor : side) live.erase(tensor);
  live.erase(model);
  delete model;
  *handle = nullptr;
}

OH_AI_Status OH_AI_ModelBuildFromFile(void* handle, const char* path, OH_AI_ModelType type,
                                      void* context) {
  Model& model = use<Model>(handle, kModel);
  require(!model.context && type == 0, "a model is built twice, or is not of MindIR");
  model.context.reset(&use<Context>(context, kContext));
  live.erase(context);
  require(model.context->device && model.context->threads > 0, "a context is incomplete");
  auto& settings = model.context->device->settings;
  const string device = settings.emplace("device", "CPU").first->second;
  const bool is_offline = device.find("HIAI_F") == 0,
             is_npu = is_offline || device.find("NPU_") == 0;
  require(is_npu == model.context->device->is_nnrt, "the CPU would run it in this device's name");
  string& bytes = model.bytes = read_file(path);
  bool is_built = (bytes.compare(0, kPrecompiled.size(), kPrecompiled) == 0) == is_offline;
  bytes.erase(0, is_offline ? kPrecompiled.size() : 0);
  is_built =
      is_built && !(is_npu && setting("DOUBLE_NPU") == "refuses") && through_cache(settings, bytes);
  const auto real = std::make_shared<mindspore::Context>();
  real->SetThreadNum(1);
  real->MutableDeviceInfo().push_back(std::make_shared<mindspore::CPUDeviceInfo>());
  is_built = is_built &&
             model.real.Build(bytes.data(), bytes.size(), mindspore::kMindIR_Lite, real).IsOk();
  string line = is_built ? "built=yes" : "built=no";
  for (const auto& [name, value] : settings) line += "\t" + name + "=" + value;
  note(line + "\tthreads=" + std::to_string(model.context->threads));
  if (!is_built) return OH_AI_STATUS_LITE_ERROR;
  model.device = device;
  for (int side : {0, 1}) {
    model.tensors[side] = side ? model.real.GetOutputs() : model.real.GetInputs();
    for (MSTensor& x : model.tensors[side]) model.handles[side].push_back(lend(&x, kTensor));
  }
  return OH_AI_STATUS_SUCCESS;
}

OH_AI_TensorHandleArray OH_AI_ModelGetInputs(void* model) { return tensors_of(model, 0); }
OH_AI_TensorHandleArray OH_AI_ModelGetOutputs(void* model) { return tensors_of(model, 1); }
void* OH_AI_TensorGetMutableData(void* x) { return use<MSTensor>(x, kTensor).MutableData(); }
size_t OH_AI_TensorGetDataSize(void* x) { return use<MSTensor>(x, kTensor).DataSize(); }

OH_AI_Status OH_AI_ModelPredict(void* handle, OH_AI_TensorHandleArray inputs,
                                OH_AI_TensorHandleArray* outputs, OH_AI_KernelCallBack,
                                OH_AI_KernelCallBack) {
  Model& model = use<Model>(handle, kModel);
  require(inputs.handle_list == tensors_of(handle, 0).handle_list &&
              outputs->handle_list == tensors_of(handle, 1).handle_list,
          "the tensors are not the model's");
  note("ran=" + model.device);
  const bool is_npu = model.device != "CPU";
  if (is_npu && setting("DOUBLE_NPU") == "fails") return OH_AI_STATUS_LITE_ERROR;
  const auto rounding = [&](bool is_after) -> mindspore::MSKernelCallBack {
    if (!is_npu) return nullptr;
    return [is_after](const auto& operands, const auto& results, const auto& op) {
      if (kOps.find(" " + op.node_type + " ") == kOps.npos)
        note("misuse=NNRt has no " + op.node_type);
      return round_all(is_after ? results : operands), true;
    };
  };
  auto results = model.tensors[1];
  if (model.real.Predict(model.tensors[0], &results, rounding(false), rounding(true)).IsError())
    return OH_AI_STATUS_LITE_ERROR;
  for (MSTensor& x : model.tensors[0]) std::memset(x.MutableData(), 0xff, x.DataSize());
  if (is_npu && setting("DOUBLE_NPU") == "errs")
    std::memset(results[0].MutableData(), 0, results[0].DataSize());
  return OH_AI_STATUS_SUCCESS;
}

// The functions of npu.h. Programs trust their inputs, so all that an app passes is checked.
#include <algorithm>
#include <cstring>

#include "run.h"

namespace npu {
namespace {

struct Model {
  explicit Model(const NpuOptions& options) : instance(options), run(instance) {}

  const Package* package = &kPackage;  // first, to tell it from another library's
  std::mutex turn;
  Instance instance;
  Run run;
};

thread_local NpuProblem last_problem;

Model& model_of(NpuModel* handle) {
  if (!handle) fail(NPU_BAD_ARGUMENT, "the model is null");
  if (*reinterpret_cast<const Package* const*>(handle) != &kPackage)
    fail(NPU_BAD_ARGUMENT, "the model was opened by another model's library");
  return *reinterpret_cast<Model*>(handle);
}

i64 method_named(const char* name) {
  if (!name) fail(NPU_BAD_ARGUMENT, "the method's name is null");
  for (i64 at = 0; at < kPackage.infos.size; at++)
    if (!std::strcmp(name, kPackage.infos[at].name)) return at;
  std::string known;
  for (const NpuMethodInfo& info : kPackage.infos)
    (known += known.empty() ? "" : ", ") += info.name;
  fail(NPU_BAD_ARGUMENT, "the model has no method '", name, "', only ", known);
}

void check_count(const char* kind, const void* given, int count, List<NpuTensorInfo> wanted) {
  if (count != wanted.size) {
    std::string names;
    for (const NpuTensorInfo& info : wanted) (names += names.empty() ? "" : ", ") += info.name;
    fail(NPU_BAD_ARGUMENT, "the method has ", wanted.size, " ", kind, wanted.size == 1 ? "" : "s",
         " (", names, "), but got ", count);
  }
  if (count && !given) fail(NPU_BAD_ARGUMENT, "the ", kind, "s are null");
}

// Elements are apart if, from the smallest stride up, each axis steps past all the earlier ones.
bool overlaps_itself(const Tensor& x) {
  for (int axis = 0; axis < x.shape.size; axis++) {
    i64 reach = 0;
    for (int inner = 0; inner < x.shape.size; inner++)
      if (inner != axis && x.strides[inner] <= x.strides[axis])
        reach += (x.shape[inner] - 1) * x.strides[inner];
    if (x.shape[axis] > 1 && x.strides[axis] <= reach) return true;
  }
  return false;
}

void check_tensor(const char* kind, const NpuTensorInfo& info, const NpuTensor& given,
                  bool needs_data, bool is_written) {
  const auto refuse = [&](const auto&... why) {
    fail(NPU_BAD_ARGUMENT, kind, " '", info.name, "' ", why...);
  };
  if (!(given.dtype == info.dtype))
    refuse("must have the dtype ", describe(info.dtype), ", not ", describe(given.dtype));
  if (given.device.device_type != NPU_CPU_MEMORY) refuse("must be in the CPU's memory");
  if (given.ndim < 0 || given.ndim > NPU_MAX_RANK) refuse("can't have ", given.ndim, " axes");
  if (info.ndim >= 0 && given.ndim != info.ndim)
    refuse("must have ", info.ndim, " axes, not ", given.ndim);
  if (given.ndim && !given.shape) refuse("has a null shape");
  const Tensor x = Tensor::of(given);
  for (int axis = 0; axis < given.ndim; axis++) {
    if (x.shape[axis] < 0) refuse("has a negative size");
    if (x.shape[axis] > 1 && x.strides[axis] < 0) refuse("has a negative stride");
  }
  if (!x.span_bytes() || !needs_data) return;
  if (!given.data) refuse("has null data");
  const i64 alignment = x.item_bytes() / (x.dtype.code == NPU_COMPLEX ? 2 : 1);
  if (uintptr_t(x.base) % alignment) refuse("is not at a multiple of ", alignment, " bytes");
  if (is_written && overlaps_itself(x)) refuse("is written to, so its elements can't share memory");
}

void check_inputs(const NpuMethodInfo& method, const NpuTensor* inputs, int count, bool runs) {
  check_count("input", inputs, count, {method.inputs, method.input_count});
  for (int at = 0; at < count; at++) {
    const NpuTensorInfo& info = method.inputs[at];
    const bool may_be_size = info.ndim == 0 && info.dtype == NpuType{NPU_INT, 64, 1};
    check_tensor("input", info, inputs[at], runs || may_be_size, info.is_written);
  }
}

// The model was traced with tensors that don't see each other's writes.
void require_apart(const NpuMethodInfo& method, const NpuTensor* inputs, const NpuTensor* outputs) {
  const int first = method.input_count, count = first + method.output_count;
  const auto tensor = [&](int at) {
    return Tensor::of(at < first ? inputs[at] : outputs[at - first]);
  };
  const auto name = [&](int at) {
    return at < first ? std::string("input '") + method.inputs[at].name
                      : std::string("output '") + method.outputs[at - first].name;
  };
  for (int written = 0; written < count; written++) {
    if (written < first && !method.inputs[written].is_written) continue;
    const Tensor x = tensor(written);
    for (int other = 0; other < count; other++)
      if (other != written && may_overlap(x, tensor(other)))
        fail(NPU_BAD_ARGUMENT, name(written), "' is written to, and shares memory with ",
             name(other), "'");
  }
}

NpuStatus open(const NpuOptions* given, NpuModel** model) {
  return guarded(last_problem, [&] {
    if (!model) fail(NPU_BAD_ARGUMENT, "the place for the model is null");
    *model = nullptr;
    NpuOptions options = NPU_DEFAULT_OPTIONS;
    if (given && given->size != sizeof options)
      fail(NPU_BAD_ARGUMENT, "the options' size is wrong: start from NPU_DEFAULT_OPTIONS");
    if (given) options = *given;
    if (options.threads < 0) fail(NPU_BAD_ARGUMENT, "the number of threads is negative");
    if (!options.allocate != !options.release)
      fail(NPU_BAD_ARGUMENT, "give both `allocate` and `release`, or neither");
    *model = reinterpret_cast<NpuModel*>(new Model(options));
  });
}

NpuStatus output_info(NpuModel* handle, const char* name, const NpuTensor* inputs,
                      int32_t input_count, NpuTensorInfo* outputs, int32_t output_count) {
  return guarded(last_problem, [&] {
    Model& model = model_of(handle);
    const i64 number = method_named(name);
    const NpuMethodInfo& method = kPackage.infos[number];
    check_inputs(method, inputs, input_count, false);
    check_count("output", outputs, output_count, {method.outputs, method.output_count});
    NpuTensorInfo none;
    const std::lock_guard<std::mutex> lock(model.turn);
    model.run.measure(number, inputs, outputs ? outputs : &none);
  });
}

NpuStatus run(NpuModel* handle, const char* name, const NpuTensor* inputs, int32_t input_count,
              const NpuTensor* outputs, int32_t output_count) {
  return guarded(last_problem, [&] {
    Model& model = model_of(handle);
    const i64 number = method_named(name);
    const NpuMethodInfo& method = kPackage.infos[number];
    check_inputs(method, inputs, input_count, true);
    check_count("output", outputs, output_count, {method.outputs, method.output_count});
    for (int at = 0; at < output_count; at++)
      check_tensor("output", method.outputs[at], outputs[at], true, true);
    require_apart(method, inputs, outputs);
    const std::lock_guard<std::mutex> lock(model.turn);
    model.instance.file.require_unchanged();
    model.run.call(number, inputs, outputs);
    model.instance.file.require_unchanged();
  });
}

NpuStatus reset_state(NpuModel* handle) {
  return guarded(last_problem, [&] {
    Model& model = model_of(handle);
    const std::lock_guard<std::mutex> lock(model.turn);
    model.instance.reset_state();
  });
}

const char* last_error() { return last_problem.message; }

void close(NpuModel* handle) {
  if (handle) guarded(last_problem, [&] { delete &model_of(handle); });
}

int32_t fallbacks(NpuModel* handle, const char** why) {
  int32_t count = 0;
  if (why) *why = "";
  guarded(last_problem, [&] {
    Model& model = model_of(handle);
    const std::lock_guard<std::mutex> lock(model.turn);
    count = model.run.fallbacks;
    if (why) *why = model.run.why_fallen.c_str();
  });
  return count;
}

}  // namespace

const NpuApi* api(int32_t version) {
  static const NpuApi functions = {NPU_VERSION,
                                   kPackage.device,
                                   int32_t(kPackage.infos.size),
                                   kPackage.infos.data,
                                   open,
                                   output_info,
                                   run,
                                   reset_state,
                                   last_error,
                                   close,
                                   fallbacks};
  return 1 <= version && version <= NPU_VERSION ? &functions : nullptr;
}

}  // namespace npu

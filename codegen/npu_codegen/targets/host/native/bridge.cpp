#include "bridge.h"

#include "program.h"

extern "C" void* dlsym(void* library, const char* name);

// Functions are looked up, not linked: linking against libtorch_cpu is slow, and would tie a
// built program to one installation's path.
static void* torch_library;

NPU_EXPORT void npu_bind_aten(void* library) { torch_library = library; }

#define NPU_TORCH(Result, name, ...) npu::aten::invoke<Result, __COUNTER__>(#name, ##__VA_ARGS__)

namespace npu::aten {

template <class Result, int kSite, class... Arguments>
static Result invoke(const char* name, Arguments... arguments) {
  static void* cached;
  void* function = __atomic_load_n(&cached, __ATOMIC_RELAXED);
  if (!function) __atomic_store_n(&cached, function = dlsym(torch_library, name), __ATOMIC_RELAXED);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

i32 dtype(const char* name) { return reinterpret_cast<i32 (*)()>(dlsym(torch_library, name))(); }

u64 tensor(void* data, i32 dtype, const i64* layout) {
  const i64 rank = layout[0];
  const i32 cpu = NPU_TORCH(i32, aoti_torch_device_type_cpu);
  u64 handle = 0;
  NPU_TORCH(i32, aoti_torch_create_tensor_from_blob, data, rank, layout + 1, layout + 1 + rank,
            i64(0), dtype, cpu, i32(0), &handle);
  return handle;
}

u64 real(double value) { return bit_cast<u64>(value); }

u64 string(const char* text, u64 length) {
  u64 handle = 0;
  NPU_TORCH(i32, torch_new_string_handle, text, length, &handle);
  return handle;
}

u64 some(u64 value) {
  u64* box = nullptr;
  NPU_TORCH(i32, torch_new_stable_ivalue, &box);
  *box = value;
  return reinterpret_cast<u64>(box);
}

u64 list(const u64* items, u64 count) {
  u64 handle = 0;
  NPU_TORCH(i32, torch_new_list_reserve_size, count, &handle);
  for (u64 i = 0; i < count; ++i) NPU_TORCH(i32, torch_list_push_back, handle, items[i]);
  return handle;
}

bool call(Context& context, const char* name, const char* overload, u64* stack) {
  const u64 version = NPU_TORCH(u64, aoti_torch_abi_version);
  if (NPU_TORCH(i32, torch_call_dispatcher, name, overload, stack, version)) {
    context.fault = kLibraryError;
  }
  return !context.fault;
}

void take(Context& context, u64 result, u64 target) {
  if (target) {
    if (NPU_TORCH(i32, aoti_torch_copy_, target, result, i32(0))) context.fault = kLibraryError;
    NPU_TORCH(i32, aoti_torch_delete_tensor_object, target);
  }
  NPU_TORCH(i32, aoti_torch_delete_tensor_object, result);
}

}  // namespace npu::aten

// Calls users' kernels. The struct has the layout of DLPack's DLTensor.
#pragma once

#include "scalar.h"

namespace npu {

struct DlTensor {
  void* data;
  i32 device_type, device_index;
  i32 rank;
  u8 type_code, bits;
  u16 lanes;
  i64 *shape, *strides;
  u64 byte_offset;
};

// `layout` is the sizes, then the strides.
inline DlTensor dlpack(void* data, u8 type_code, u8 bits, i32 rank, i64* layout) {
  constexpr i32 kCpu = 1;
  return {data, kCpu, 0, rank, type_code, bits, 1, layout, layout + rank, 0};
}

inline void call_custom(Context& context, void* function, const DlTensor* in, DlTensor* out) {
  context.detail = reinterpret_cast<int (*)(const DlTensor*, DlTensor*)>(function)(in, out);
  if (context.detail) context.fault = kCustomError;
}

}  // namespace npu

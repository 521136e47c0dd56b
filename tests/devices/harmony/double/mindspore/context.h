// Our own declarations of the few calls that we use, with the NDK's names, types and numbers.
#pragma once

#include <cstddef>
#include <cstdint>

enum OH_AI_Status : unsigned { OH_AI_STATUS_SUCCESS = 0, OH_AI_STATUS_LITE_ERROR = 0xFFFFFFFF };
enum OH_AI_DeviceType { OH_AI_DEVICETYPE_CPU = 0, OH_AI_DEVICETYPE_NNRT = 60 };
enum OH_AI_PerformanceMode { OH_AI_PERFORMANCE_NONE = 0, OH_AI_PERFORMANCE_EXTREME = 4 };
enum OH_AI_Priority { OH_AI_PRIORITY_NONE = 0, OH_AI_PRIORITY_HIGH = 3 };
struct NNRTDeviceDesc;

extern "C" {
NNRTDeviceDesc* OH_AI_GetAllNNRTDeviceDescs(size_t*);
NNRTDeviceDesc* OH_AI_GetElementOfNNRTDeviceDescs(NNRTDeviceDesc*, size_t);
const char* OH_AI_GetNameFromNNRTDeviceDesc(const NNRTDeviceDesc*);
size_t OH_AI_GetDeviceIdFromNNRTDeviceDesc(const NNRTDeviceDesc*);
void OH_AI_DestroyAllNNRTDeviceDescs(NNRTDeviceDesc**);

void* OH_AI_DeviceInfoCreate(OH_AI_DeviceType);
void OH_AI_DeviceInfoSetDeviceId(void*, size_t);
void OH_AI_DeviceInfoSetEnableFP16(void*, bool);
void OH_AI_DeviceInfoSetPerformanceMode(void*, OH_AI_PerformanceMode);
void OH_AI_DeviceInfoSetPriority(void*, OH_AI_Priority);
OH_AI_Status OH_AI_DeviceInfoAddExtension(void*, const char*, const char*, size_t);

// Nothing here destroys a context or a device. Up to OpenHarmony 5.0 that frees it twice.
void* OH_AI_ContextCreate();
void OH_AI_ContextSetThreadNum(void*, int32_t);
void OH_AI_ContextAddDeviceInfo(void*, void*);
}

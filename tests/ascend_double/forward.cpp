// The double's library. Each function hands its arguments, as words, to a handler in Python.
// Including Huawei's header makes the compiler check these definitions against it.
#include <acl/acl.h>

#include <cstdint>
#include <cstring>

extern "C" {
int64_t (*double_handler)(const char* name, const int64_t* words, int count);
// Python's.
int PyGILState_Ensure(), PyGC_Disable(), PyGC_Enable();
void PyGILState_Release(int);
}

template <typename T>
int64_t word(T value) {
  return (int64_t)value;
}

int64_t word(double value) {
  int64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <typename... Arguments>
int64_t forward(const char* name, Arguments... arguments) {
  const int64_t words[] = {word(arguments)..., 0};
  // A finalizer that ran in the handler would call the product's driver from inside itself.
  const int held = PyGILState_Ensure(), was_collecting = PyGC_Disable();
  const int64_t result = double_handler(name, words, sizeof...(arguments));
  if (was_collecting) PyGC_Enable();
  PyGILState_Release(held);
  return result;
}

#define FORWARD(Result, name, parameters, ...) \
  extern "C" Result name parameters { return (Result)forward(#name, ##__VA_ARGS__); }

// clang-format off
FORWARD(aclError, aclInit, (const char* a), a)
FORWARD(aclError, aclFinalize, ())
FORWARD(const char*, aclGetRecentErrMsg, ())
FORWARD(const char*, aclrtGetSocName, ())
FORWARD(aclError, aclrtGetDeviceCount, (uint32_t* a), a)
FORWARD(aclError, aclrtSetDevice, (int32_t a), a)
FORWARD(aclError, aclrtResetDevice, (int32_t a), a)
FORWARD(aclError, aclrtGetCurrentContext, (aclrtContext* a), a)
FORWARD(aclError, aclrtSetCurrentContext, (aclrtContext a), a)
FORWARD(aclError, aclrtMalloc, (void** a, size_t b, aclrtMemMallocPolicy c), a, b, c)
FORWARD(aclError, aclrtFree, (void* a), a)
FORWARD(aclError, aclrtMemcpy, (void* a, size_t b, const void* c, size_t d, aclrtMemcpyKind e),
        a, b, c, d, e)
FORWARD(aclError, aclrtCreateStream, (aclrtStream* a), a)
FORWARD(aclError, aclrtSynchronizeStream, (aclrtStream a), a)
FORWARD(aclError, aclrtDestroyStream, (aclrtStream a), a)
FORWARD(aclError, aclrtCreateEventExWithFlag, (aclrtEvent* a, uint32_t b), a, b)
FORWARD(aclError, aclrtRecordEvent, (aclrtEvent a, aclrtStream b), a, b)
FORWARD(aclError, aclrtStreamWaitEvent, (aclrtStream a, aclrtEvent b), a, b)
FORWARD(aclError, aclrtDestroyEvent, (aclrtEvent a), a)
FORWARD(aclError, aclrtGetDeviceSatMode, (aclrtFloatOverflowMode* a), a)
FORWARD(aclError, aclrtSetDeviceSatMode, (aclrtFloatOverflowMode a), a)
FORWARD(aclError, aclrtSetStreamOverflowSwitch, (aclrtStream a, uint32_t b), a, b)
FORWARD(aclError, aclrtResetOverflowStatus, (aclrtStream a), a)
FORWARD(aclError, aclrtGetOverflowStatus, (void* a, size_t b, aclrtStream c), a, b, c)
FORWARD(aclError, aclrtBinaryLoadFromData,
        (const void* a, size_t b, const aclrtBinaryLoadOptions* c, aclrtBinHandle* d), a, b, c, d)
FORWARD(aclError, aclrtBinaryGetFunction, (aclrtBinHandle a, const char* b, aclrtFuncHandle* c),
        a, b, c)
FORWARD(aclError, aclrtBinaryUnLoad, (aclrtBinHandle a), a)
FORWARD(aclError, aclrtLaunchKernelWithHostArgs,
        (aclrtFuncHandle a, uint32_t b, aclrtStream c, aclrtLaunchKernelCfg* d, void* e, size_t f,
         aclrtPlaceHolderInfo* g, size_t h), a, b, c, d, e, f, g, h)
FORWARD(void*, aclCreateTensor,
        (const int64_t* a, uint64_t b, aclDataType c, const int64_t* d, int64_t e, aclFormat f,
         const int64_t* g, uint64_t h, void* i), a, b, c, d, e, f, g, h, i)
FORWARD(void*, aclCreateTensorList, (const void* const* a, uint64_t b), a, b)
FORWARD(void*, aclCreateIntArray, (const int64_t* a, uint64_t b), a, b)
FORWARD(void*, aclCreateScalar, (void* a, aclDataType b), a, b)
FORWARD(int, aclDestroyTensor, (void* a), a)
FORWARD(int, aclDestroyTensorList, (void* a), a)
FORWARD(int, aclDestroyIntArray, (void* a), a)
FORWARD(int, aclDestroyScalar, (void* a), a)
FORWARD(int, aclDestroyAclOpExecutor, (void* a), a)
// clang-format on

#include "operators.h"  // written by toolkit.py

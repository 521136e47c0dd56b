// As context.h.
#pragma once

#include "context.h"

enum OH_AI_ModelType : unsigned { OH_AI_MODELTYPE_MINDIR = 0 };
using OH_AI_TensorHandle = void*;
struct OH_AI_TensorHandleArray {
  size_t handle_num;
  OH_AI_TensorHandle* handle_list;
};
struct OH_AI_CallBackParam;
using OH_AI_KernelCallBack = bool (*)(OH_AI_TensorHandleArray, OH_AI_TensorHandleArray,
                                      OH_AI_CallBackParam);

extern "C" {
void* OH_AI_ModelCreate();
void OH_AI_ModelDestroy(void**);
OH_AI_Status OH_AI_ModelBuildFromFile(void*, const char*, OH_AI_ModelType, void*);
OH_AI_TensorHandleArray OH_AI_ModelGetInputs(void*);
OH_AI_TensorHandleArray OH_AI_ModelGetOutputs(void*);
OH_AI_Status OH_AI_ModelPredict(void*, OH_AI_TensorHandleArray, OH_AI_TensorHandleArray*,
                                OH_AI_KernelCallBack, OH_AI_KernelCallBack);
void* OH_AI_TensorGetMutableData(void*);
size_t OH_AI_TensorGetDataSize(void*);
}

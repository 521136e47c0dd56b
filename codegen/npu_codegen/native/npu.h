/* The C interface of a deployed model. It is the same for every model and every device. */
#ifndef NPU_INTERFACE_H
#define NPU_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

/* A later version only adds fields to the ends of NpuApi and NpuOptions, and values to enums. */
#define NPU_VERSION 1
#define NPU_MAX_RANK 12

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  NPU_OK = 0,
  NPU_BAD_ARGUMENT = 1, /* a null pointer, an unknown method, or a wrong count, type or shape */
  NPU_BAD_WEIGHTS = 2,  /* the weight file is missing, damaged, or another model's */
  NPU_NO_MEMORY = 3,
  NPU_BAD_INDEX = 4,   /* an index is out of range, or a cache is full */
  NPU_BAD_VALUE = 5,   /* other data that PyTorch refuses too, such as an integer divisor of 0 */
  NPU_DECLINED = 6,    /* the device can't hold this call's values */
  NPU_DEVICE_ERROR = 7 /* the device is missing or has failed, or a custom kernel has */
} NpuStatus;

/* These have the layouts and values of DLPack's DLDataType, DLDevice and DLTensor. Their names
   differ so that dlpack.h can be included too. Cast a pointer from one to the other. */
enum { NPU_INT = 0, NPU_UINT = 1, NPU_FLOAT = 2, NPU_BFLOAT = 4, NPU_COMPLEX = 5, NPU_BOOL = 6 };
enum { NPU_CPU_MEMORY = 1 };

typedef struct {
  uint8_t code, bits;
  uint16_t lanes; /* 1 */
} NpuType;

typedef struct {
  void* data;
  struct {
    int32_t device_type, device_id; /* NPU_CPU_MEMORY and 0 */
  } device;
  int32_t ndim;
  NpuType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; or null for row-major */
  uint64_t byte_offset;
} NpuTensor;

typedef struct {
  const char* name;
  NpuType dtype;
  int32_t ndim;                /* -1 if it depends on the call, as after `squeeze` */
  int64_t shape[NPU_MAX_RANK]; /* -1 for a size that depends on the call */
  int64_t bytes;               /* of a row-major tensor; or -1 */
  int32_t is_written;          /* an input that the method writes to */
} NpuTensorInfo;

typedef struct {
  const char* name;
  int32_t input_count, output_count;
  const NpuTensorInfo *inputs, *outputs;
} NpuMethodInfo;

/* Start from NPU_DEFAULT_OPTIONS. */
typedef struct {
  size_t size; /* sizeof(NpuOptions) */

  /* The weight file, in UTF-8. If it is null, the file is looked for beside the library. */
  const char* weights_path;
  /* Or that file's bytes, at a multiple of 64. They must stay until `close`. */
  const void* weights;
  size_t weights_bytes;

  int32_t threads; /* 0 for one on each of the process's CPUs */
  /* The app's pool, in place of threads of the model's own. It calls `task(closure)` `count` times,
     on any threads and in any order, and returns when all of those calls have. */
  void (*parallel)(void* pool, int32_t count, void (*task)(void* closure), void* closure);
  void* pool;

  /* The app's memory, for the state, the workspace and packed weights. `allocate` returns null if
     there is none. Give both functions or neither. */
  void* (*allocate)(void* allocator, size_t bytes, size_t alignment);
  void (*release)(void* allocator, void* memory, size_t bytes);
  void* allocator;

  /* A folder, in UTF-8, for the programs that an NPU compiles and the verdicts of their trials. It
     is made if its parent exists. If it is null, each instance compiles and tries them again. */
  const char* cache_folder;
  /* The chip that this runs on, such as "SM8650", if the app knows. If it is null, the system is
     asked. `open` refuses programs that were built for another. */
  const char* soc;
} NpuOptions;

#define NPU_DEFAULT_OPTIONS {sizeof(NpuOptions), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

/* One instance, with its own state. Calls from several threads take turns. */
typedef struct NpuModel NpuModel;

typedef struct {
  int32_t version;
  const char* device;
  int32_t method_count;
  const NpuMethodInfo* methods; /* the first is "forward" */

  /* `options` may be null. */
  NpuStatus (*open)(const NpuOptions* options, NpuModel** model);
  /* Describes what `run` would give for these inputs. It reads no data but that of integer
     arguments, and changes nothing. */
  NpuStatus (*output_info)(NpuModel* model, const char* method, const NpuTensor* inputs,
                           int32_t input_count, NpuTensorInfo* outputs, int32_t output_count);
  /* Fills `outputs`, which are the app's memory. After an error they hold nothing of use. */
  NpuStatus (*run)(NpuModel* model, const char* method, const NpuTensor* inputs,
                   int32_t input_count, const NpuTensor* outputs, int32_t output_count);
  /* Gives the buffers the values that they had at export. */
  NpuStatus (*reset_state)(NpuModel* model);
  /* Why this thread's last failed call failed. It is never null. */
  const char* (*last_error)(void);
  /* No call of `model` may be running. A null `model` is ignored. */
  void (*close)(NpuModel* model);
  /* How many of an NPU's programs the CPU ran in its place, in the last `run`. `why` may be null.
     It gets what went wrong with the NPU, or "". That lasts until the next call of `model`. */
  int32_t (*fallbacks)(NpuModel* model, const char** why);
} NpuApi;

/* A row-major tensor. It points to `shape`, which must outlive it. */
static inline NpuTensor npu_tensor(void* data, NpuType dtype, int32_t ndim, int64_t* shape) {
  NpuTensor tensor = {data, {NPU_CPU_MEMORY, 0}, ndim, dtype, shape, 0, 0};
  return tensor;
}

#ifdef __cplusplus
}
#endif

#endif /* NPU_INTERFACE_H */

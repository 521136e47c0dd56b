// The native methods of NpuModel.java. Their names hold that class's package, which here is none.
#include <jni.h>

#include <string>

#include "model.h"

namespace {

struct Thrown {};  // Java has an exception already

void check(JNIEnv* java) {
  if (java->ExceptionCheck()) throw Thrown();
}

template <class Work>
void guarded(JNIEnv* java, jclass owner, Work work) {
  try {
    work();
  } catch (const Thrown&) {
  } catch (const std::exception& error) {
    const jsize length = jsize(std::strlen(error.what()));
    const jbyteArray message = java->NewByteArray(length);
    if (!message) return;
    java->SetByteArrayRegion(message, 0, length, reinterpret_cast<const jbyte*>(error.what()));
    java->CallStaticVoidMethod(owner, java->GetStaticMethodID(owner, "fail", "([B)V"), message);
  }
}

std::string text_of(JNIEnv* java, jbyteArray bytes) {
  std::string text(java->GetArrayLength(bytes), 0);
  java->GetByteArrayRegion(bytes, 0, jsize(text.size()), reinterpret_cast<jbyte*>(text.data()));
  return text;
}

// Java's tensors as the library's, which point into them and into this.
struct Tensors {
  std::vector<std::vector<int64_t>> shapes;
  std::vector<NpuTensor> tensors;

  Tensors(JNIEnv* java, jclass type, jobjectArray given) : shapes(java->GetArrayLength(given)) {
    const auto field = [&](const char* name, const char* kind) {
      return java->GetFieldID(type, name, kind);
    };
    for (std::vector<int64_t>& shape : shapes) {
      if (java->PushLocalFrame(3)) throw Thrown();
      const jobject x = java->GetObjectArrayElement(given, jsize(tensors.size()));
      const auto sizes = static_cast<jlongArray>(java->GetObjectField(x, field("shape", "[J")));
      const jobject data = java->GetObjectField(x, field("data", "Ljava/nio/ByteBuffer;"));
      const NpuType dtype = {uint8_t(java->GetIntField(x, field("code", "I"))),
                             uint8_t(java->GetIntField(x, field("bits", "I"))), 1};
      const jsize rank = java->GetArrayLength(sizes);
      shape.resize(rank);
      java->GetLongArrayRegion(sizes, 0, rank, reinterpret_cast<jlong*>(shape.data()));
      tensors.push_back(npu_tensor(java->GetDirectBufferAddress(data), dtype, rank, shape.data()));
      java->PopLocalFrame(nullptr);
    }
  }
};

jobjectArray allocate(JNIEnv* java, jclass type, const std::vector<NpuTensorInfo>& infos) {
  const jobjectArray made = java->NewObjectArray(jsize(infos.size()), type, nullptr);
  check(java);
  for (jsize at = 0; at < jsize(infos.size()); at++) {
    const NpuTensorInfo& info = infos[at];
    const jlongArray shape = java->NewLongArray(info.ndim);
    check(java);
    java->SetLongArrayRegion(shape, 0, info.ndim, reinterpret_cast<const jlong*>(info.shape));
    const jobject x = java->NewObject(type, java->GetMethodID(type, "<init>", "(II[J)V"),
                                      jint(info.dtype.code), jint(info.dtype.bits), shape);
    check(java);
    java->SetObjectArrayElement(made, at, x);
    java->DeleteLocalRef(x);
    java->DeleteLocalRef(shape);
  }
  return made;
}

Model* model_of(jlong handle) { return reinterpret_cast<Model*>(handle); }

}  // namespace

extern "C" {

JNIEXPORT jlong JNICALL Java_NpuModel_open(JNIEnv* java, jclass owner, jbyteArray weights) {
  Model* model = nullptr;
  guarded(java, owner, [&] { model = new Model(text_of(java, weights).c_str()); });
  return reinterpret_cast<jlong>(model);
}

JNIEXPORT jobjectArray JNICALL Java_NpuModel_run(JNIEnv* java, jclass owner, jlong handle,
                                                 jbyteArray name, jobjectArray given) {
  jobjectArray results = nullptr;
  guarded(java, owner, [&] {
    const jclass type = java->FindClass("NpuModel$Tensor");
    check(java);
    const std::string method = text_of(java, name);
    const Tensors inputs(java, type, given);
    Model& model = *model_of(handle);
    results = allocate(java, type, model.describe(method.c_str(), inputs.tensors));
    model.run(method.c_str(), inputs.tensors, Tensors(java, type, results).tensors);
  });
  return results;
}

JNIEXPORT void JNICALL Java_NpuModel_resetState(JNIEnv* java, jclass owner, jlong handle) {
  guarded(java, owner, [&] { model_of(handle)->reset_state(); });
}

JNIEXPORT void JNICALL Java_NpuModel_close(JNIEnv*, jclass, jlong handle) {
  delete model_of(handle);
}
}

// A program on the device: its binaries, weights, streams and events.
#pragma once

#include <map>
#include <memory>

#include "cann.h"

namespace npu {

struct Blob {
  const char* name;  // equal names have equal bytes
  const char* data;
  int64_t bytes;
};

// What the caller knows of the machine and of the program.
struct Setup {
  void* const* libraries;  // ends with null
  aclrtContext context;
  const Program* program;
  const Blob* blobs;  // its binaries, then its constants
  int64_t blocks;     // that the binaries were built for
  int64_t watches_overflow;
};

struct Memory {
  explicit Memory(size_t bytes) : bytes(bytes), address(owner.allocate(bytes)) {}
  Owner owner;
  size_t bytes;
  char* address;
};

// The scratch memory and the weights of all programs. It goes when the last of them does.
struct Shared {
  std::unique_ptr<Memory> arena;
  std::map<int, std::unique_ptr<Memory>> workspaces;  // of library ops, by stream
  std::map<std::string, std::weak_ptr<Memory>> constants;
};

inline std::weak_ptr<Shared> shared_by_all;

class Loaded {
 public:
  explicit Loaded(const Setup& setup)
      : program(*setup.program),
        context(setup.context),
        blocks(setup.blocks),
        watches_overflow(setup.watches_overflow),
        shared(shared_by_all.lock()) {
    if (!shared) shared_by_all = shared = std::make_shared<Shared>();
    for (const std::string name : program.operators) {
      operators.emplace_back(cann.find(name + "GetWorkspaceSize"), cann.find(name));
    }
    const Blob* blob = setup.blobs;
    for (const char* name : program.binaries) load_binary(name, *blob++);
    for (int index = 0; index < program.constants; ++index) upload(*blob++);
    create_streams();
    for (int index = 0; index < program.events; ++index) {
      // An event of this kind can be recorded again without being reset.
      aclrtEvent event = nullptr;
      NPU_CHECK(aclrtCreateEventExWithFlag, &event, ACL_EVENT_SYNC);
      owner_.add([event] { NPU_NOTE(aclrtDestroyEvent, event); });
      events.push_back(event);
    }
  }

  const Program& program;
  const aclrtContext context;
  const uint32_t blocks;
  const bool watches_overflow;
  std::shared_ptr<Shared> shared;
  std::vector<std::pair<void*, void*>> operators;
  std::vector<aclrtFuncHandle> functions;
  std::vector<std::shared_ptr<Memory>> constants;
  std::vector<aclrtStream> streams;
  std::vector<aclrtEvent> events;

 private:
  void load_binary(const char* name, const Blob& blob) {
    // The runtime may read the bytes for as long as the binary is loaded.
    const auto bytes = std::make_shared<std::string>(blob.data, blob.bytes);
    aclrtBinaryLoadOption option{};
    option.type = ACL_RT_BINARY_LOAD_OPT_LAZY_MAGIC;
    option.value.magic = ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE;
    const aclrtBinaryLoadOptions options{&option, 1};
    aclrtBinHandle binary = nullptr;
    cann.check((std::string("aclrtBinaryLoadFromData of ") + name).c_str(),
               cann.aclrtBinaryLoadFromData(bytes->data(), bytes->size(), &options, &binary));
    owner_.add([binary, bytes] { NPU_NOTE(aclrtBinaryUnLoad, binary); });
    cann.check((std::string("aclrtBinaryGetFunction of ") + name).c_str(),
               cann.aclrtBinaryGetFunction(binary, name, &functions.emplace_back()));
  }

  // A model's programs for other sizes find its weights on the device.
  void upload(const Blob& blob) {
    std::shared_ptr<Memory> memory = shared->constants[blob.name].lock();
    if (!memory) {
      memory = std::make_shared<Memory>(blob.bytes);
      NPU_CHECK(aclrtMemcpy, memory->address, blob.bytes, blob.data, blob.bytes,
                ACL_MEMCPY_HOST_TO_DEVICE);
      shared->constants[blob.name] = memory;
    }
    constants.push_back(memory);
  }

  // A stream keeps the mode that the device had when it was created. Only one that saturates
  // reports overflow, and only one that doesn't has PyTorch's inf and NaN.
  void create_streams() {
    const auto mode =
        watches_overflow ? ACL_RT_OVERFLOW_MODE_SATURATION : ACL_RT_OVERFLOW_MODE_INFNAN;
    aclrtFloatOverflowMode before = mode;
    NPU_CHECK(aclrtGetDeviceSatMode, &before);
    Owner restorer;
    if (before != mode) {
      NPU_CHECK(aclrtSetDeviceSatMode, mode);
      if (before != ACL_RT_OVERFLOW_MODE_UNDEF) {
        restorer.add([before] { NPU_NOTE(aclrtSetDeviceSatMode, before); });
      }
    }
    for (int index = 0; index < program.streams; ++index) {
      aclrtStream stream = nullptr;
      NPU_CHECK(aclrtCreateStream, &stream);
      owner_.add([stream] { NPU_NOTE(aclrtDestroyStream, stream); });
      streams.push_back(stream);
      if (watches_overflow) NPU_CHECK(aclrtSetStreamOverflowSwitch, stream, 1);
    }
  }

  Owner owner_;
};

}  // namespace npu

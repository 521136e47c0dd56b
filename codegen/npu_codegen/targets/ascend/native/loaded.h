// A program on the device: its binaries, weights, streams and events.
#pragma once

#include <map>
#include <memory>

#include "ascend_driver.h"
#include "resident.h"
#include "rows.h"

namespace npu::ascend {

// What all models share on the card. It goes when the last of them does.
struct Card {
  std::unique_ptr<CardMemory> arena;
  std::map<int, std::unique_ptr<CardMemory>> workspaces;  // of library ops, by stream
  std::map<std::string, std::weak_ptr<CardMemory>> constants;
  Mirrors mirrors;
};

class Loaded {
 public:
  Loaded(const Described& described, const NpuSetup& setup, Card& card)
      : described(described),
        program(*described.program),
        blocks(static_cast<const Programs*>(setup.programs)->blocks),
        watches_overflow(described.watches_overflow),
        card(card),
        writer(described.rows) {
    for (const std::string name : program.operators) {
      operators.emplace_back(cann.find(name + "GetWorkspaceSize"), cann.find(name));
    }
    const NpuBlob* binary = described.binaries.data;
    for (const char* name : program.binaries) load_binary(name, *binary++);
    for (i64 blob : described.constants) upload(setup, blob);
    create_streams();
    for (int index = 0; index < program.events; ++index) {
      // An event of this kind can be recorded again without being reset.
      aclrtEvent event = nullptr;
      NPU_CHECK(aclrtCreateEventExWithFlag, &event, ACL_EVENT_SYNC);
      owner_.add([event] { NPU_NOTE(aclrtDestroyEvent, event); });
      events.push_back(event);
    }
  }

  const Described& described;
  const Program& program;
  const uint32_t blocks;
  const bool watches_overflow;
  Card& card;
  RowWriter writer;
  std::map<i64, Patched> patched;  // by input
  std::vector<std::pair<void*, void*>> operators;
  std::vector<aclrtFuncHandle> functions;
  std::vector<std::shared_ptr<CardMemory>> constants;
  std::vector<aclrtStream> streams;
  std::vector<aclrtEvent> events;

 private:
  void load_binary(const char* name, NpuBlob blob) {
    // The runtime may read the bytes for as long as the binary is loaded.
    const auto bytes =
        std::make_shared<std::string>(static_cast<const char*>(blob.data), blob.bytes);
    aclrtBinaryLoadOption option{};
    option.type = ACL_RT_BINARY_LOAD_OPT_LAZY_MAGIC;
    option.value.magic = ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE;
    const aclrtBinaryLoadOptions options{&option, 1};
    aclrtBinHandle binary = nullptr;
    cann.check(std::string("aclrtBinaryLoadFromData of ") + name,
               cann.aclrtBinaryLoadFromData(bytes->data(), bytes->size(), &options, &binary));
    owner_.add([binary, bytes] { NPU_NOTE(aclrtBinaryUnLoad, binary); });
    cann.check(std::string("aclrtBinaryGetFunction of ") + name,
               cann.aclrtBinaryGetFunction(binary, name, &functions.emplace_back()));
  }

  // A model's programs for other sizes find its weights on the device.
  void upload(const NpuSetup& setup, i64 number) {
    const NpuBlob blob = setup.blobs[number];
    const char* digest = static_cast<const Programs*>(setup.programs)->digests[number];
    std::shared_ptr<CardMemory> memory = card.constants[digest].lock();
    if (!memory) {
      memory = std::make_shared<CardMemory>(blob.bytes);
      memory->upload(blob.data, blob.bytes);
      card.constants[digest] = memory;
      if (setup.page_out) setup.page_out(blob.data, blob.bytes);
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

}  // namespace npu::ascend

#include "instance.h"

#include <cstring>

#include "os.h"

namespace npu {

Instance::Instance(const NpuOptions& options)
    : devices(kPackage.devices.size), readiness(kPackage.programs.size) {
  file.open(options);
  setup.weights = file.at(0);
  setup.folder = file.folder();
  setup.page_out = file.is_mapped() ? os::page_out : nullptr;
  setup.allocate = [](void*, size_t bytes, size_t) { return os::allocate(bytes); };
  setup.release = [](void*, void* memory, size_t bytes) { os::release(memory, bytes); };
  if (options.allocate) {
    setup.allocate = options.allocate;
    setup.release = options.release;
    setup.allocator = options.allocator;
  }
  if (options.soc && *options.soc) setup.soc = (soc = options.soc).c_str();
  if (options.cache_folder && *options.cache_folder) {
    cache_folder = os::make_folder(options.cache_folder);
    setup.cache_folder = cache_folder.c_str();
  }
  threads.start(options);
  file.verify(threads);
  for (const Extent& exported : kPackage.state) {
    char* const data = state.emplace_back(setup, exported.bytes).data();
    if (exported.start >= 0) {
      std::memcpy(data, file.at(exported.start), exported.bytes);
    } else if (options.allocate) {  // the system's is zeros already, and costs nothing until used
      std::memset(data, 0, exported.bytes);
    }
  }
  for (i64 at = 0; at < kPackage.devices.size; at++) {
    OpenDevice& device = devices[at];
    for (const Extent& blob : kPackage.devices[at].blobs)
      device.blobs.push_back({file.at(blob.start), blob.bytes});
    const Linked linked = kPackage.devices[at].link();
    device.setup = setup;
    device.setup.programs = linked.programs;
    device.setup.blobs = device.blobs.data();
    NpuProblem problem = {};
    check(linked.driver->open(&device.setup, &device.context, &problem), problem);
    device.driver = linked.driver;
  }
}

void Instance::reset_state() {
  file.require_unchanged();
  for (i64 at = 0; at < kPackage.state.size; at++) {
    const auto [start, bytes] = kPackage.state[at];
    char* const data = state[at].data();
    start < 0 ? std::memset(data, 0, bytes) : std::memcpy(data, file.at(start), bytes);
    note_write(data, bytes);
  }
}

void Instance::note_write(const void* start, i64 bytes, const OpenDevice* writer) {
  for (OpenDevice& device : devices)
    if (&device != writer && device.driver->written)
      device.driver->written(device.context, start, bytes);
}

}  // namespace npu

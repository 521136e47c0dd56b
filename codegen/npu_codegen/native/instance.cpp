#include "instance.h"

#include <algorithm>
#include <cstring>

#include "os.h"

namespace npu {
namespace {

constexpr i64 kMagicBytes = 8;

std::string folder_of(const std::string& path) {
#ifdef _WIN32
  const size_t slash = path.find_last_of("/\\");
#else
  const size_t slash = path.rfind('/');
#endif
  return slash == path.npos ? "." : path.substr(0, slash);
}

void check_weights(const std::string& name, NpuBlob given) {
  const auto starts_right = [&](i64 bytes) {
    bytes = std::min(bytes, given.bytes);
    return !bytes || !std::memcmp(given.data, kPackage.weight_header, bytes);
  };
  if (!starts_right(kMagicBytes)) fail(NPU_BAD_WEIGHTS, name, " is not one that deploy wrote");
  if (!starts_right(kHeaderBytes))
    fail(NPU_BAD_WEIGHTS, name, " belongs to another model, or to another export of this one");
  if (given.bytes != kPackage.weight_bytes) {
    fail(NPU_BAD_WEIGHTS, name, " is too ", given.bytes < kPackage.weight_bytes ? "short" : "long",
         ": it has ", given.bytes, " bytes, not ", kPackage.weight_bytes);
  }
}

}  // namespace

void WeightFile::open(const NpuOptions& options) {
  const std::string path = options.weights_path
                               ? options.weights_path
                               : folder_of(os::own_path()) + "/" + kPackage.weight_file;
  folder_ = folder_of(path);
  if (uintptr_t(options.weights) % 64)
    fail(NPU_BAD_ARGUMENT, "the address of `weights` is not a multiple of 64");
  const NpuBlob given = options.weights ? NpuBlob{options.weights, i64(options.weights_bytes)}
                                        : (mapped_ = os::map_file(path));
  check_weights(options.weights ? "the weight file in memory" : "the weight file " + path, given);
  data_ = static_cast<const char*>(given.data);
}

WeightFile::~WeightFile() { os::unmap_file(mapped_); }

Instance::Instance(const NpuOptions& options)
    : devices(kPackage.devices.size), is_ready(kPackage.programs.size) {
  file.open(options);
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

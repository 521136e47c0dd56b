#include "weights.h"

#include <algorithm>
#include <cstring>

#include "package.h"
#include "weight_sum.h"

namespace npu {
namespace {

constexpr i64 kMagicBytes = 8, kScanBytes = 2 << 20;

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
  folder_ = os::absolute(folder_of(path));  // a driver may read there after a change of directory
  if (uintptr_t(options.weights) % 64)
    fail(NPU_BAD_ARGUMENT, "the address of `weights` is not a multiple of 64");
  const NpuBlob given = options.weights ? NpuBlob{options.weights, i64(options.weights_bytes)}
                                        : NpuBlob(mapped_ = os::map_file(path));
  name_ = options.weights ? "the weight file in memory" : "the weight file " + path;
  check_weights(name_, given);
  data_ = static_cast<const char*>(given.data);
}

WeightFile::~WeightFile() { os::unmap_file(mapped_); }

void WeightFile::verify(Threads& threads) const {
  struct Scan {
    const WeightFile& file;
    std::atomic<i64> next{0};
    std::atomic<uint64_t> sum{0};
  } scan{*this};
  const auto read = [](i64, i64, void* closure) {
    Scan& scan = *static_cast<Scan*>(closure);
    for (i64 start; (start = scan.next.fetch_add(kScanBytes)) < kPackage.weight_bytes;) {
      const i64 end = std::min(start + kScanBytes, kPackage.weight_bytes);
      scan.sum += weight_sum(scan.file.data_, std::max(start, kHeaderBytes) / 8, end / 8);
      // Much may never be read again, such as most rows of an embedding.
      if (scan.file.is_mapped()) os::page_out(scan.file.at(start), end - start);
    }
  };
  threads.choose();
  const i64 count = std::min(threads.count(), 1 + kPackage.weight_bytes / kScanBytes);
  Threads::parallel_for(0, count, 1, read, &scan);
  if (scan.sum != kPackage.weight_checksum)
    fail(NPU_BAD_WEIGHTS, name_, " is damaged: its checksum is wrong");
}

void WeightFile::require_unchanged() const {
  if (!os::has_changed(mapped_)) return;
  fail(NPU_BAD_WEIGHTS, name_, " was written to while it was open. Open the model again");
}

}  // namespace npu

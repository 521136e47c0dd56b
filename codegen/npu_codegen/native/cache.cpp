#include "cache.h"

#include <cstring>
#include <random>
#include <utility>

namespace npu {
namespace {

// What a byte adds to the sum when 0 to 7 others follow it.
struct Remainders {
  uint32_t of[8][256];

  Remainders() {
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t rest = byte;
      for (int bit = 0; bit < 64; bit++)
        of[bit / 8][byte] = rest = rest >> 1 ^ (rest & 1 ? 0xedb88320 : 0);
    }
  }
};

os::MappedFile map_if_there(const std::string& path) {
  try {
    return os::map_file(path);
  } catch (const Failure&) {
    return {};
  }
}

}  // namespace

uint32_t checksum(const void* data, i64 bytes) {
  static const Remainders table;
  const auto* next = static_cast<const uint8_t*>(data);
  uint32_t sum = ~0u;
  for (; bytes >= 8; bytes -= 8, next += 8) {
    uint64_t word;
    std::memcpy(&word, next, 8);
    word ^= std::exchange(sum, 0);
#pragma GCC unroll 8
    for (int at = 0; at < 8; at++) sum ^= table.of[7 - at][uint8_t(word >> 8 * at)];
  }
  while (bytes--) sum = sum >> 8 ^ table.of[0][uint8_t(sum ^ *next++)];
  return ~sum;
}

// The file holds the data, the key and the identity, and then the checksum of the data.
CacheEntry::CacheEntry(const char* folder, const char* key, const std::string& identity)
    : identity_(key + identity), path_(folder) {
  path_ += "/" + (key + ("-" + std::to_string(checksum(identity.data(), identity.size()))));
  draft_ = path_ + "." + std::to_string(std::random_device()()) + ".partial";
}

CacheEntry::~CacheEntry() {
  unmap();
  os::remove_file(draft_);
}

void CacheEntry::unmap() { os::unmap_file(std::exchange(mapped_, {})); }

NpuBlob CacheEntry::read() {
  unmap();
  mapped_ = map_if_there(path_);
  uint32_t sum;
  const char* const data = static_cast<const char*>(mapped_.data);
  const i64 bytes = mapped_.bytes - i64(identity_.size() + sizeof sum);
  if (bytes < 0 || std::memcmp(data + bytes, identity_.data(), identity_.size())) return {};
  std::memcpy(&sum, data + bytes + identity_.size(), sizeof sum);
  return sum == checksum(data, bytes) ? NpuBlob{data, bytes} : NpuBlob{};
}

void CacheEntry::keep() {
  unmap();
  mapped_ = map_if_there(draft_);
  const uint32_t sum = checksum(mapped_.data, mapped_.bytes);
  unmap();
  if (os::append_to_file(draft_, identity_ + std::string(reinterpret_cast<const char*>(&sum), 4)))
    os::rename_file(draft_, path_);
}

void CacheEntry::discard() {
  unmap();
  os::remove_file(path_);
}

}  // namespace npu

// Inputs that stay on the card between calls, so that only what has changed is sent.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>
#include <set>

#include "cann.h"

namespace npu::ascend {

// The card's copy of some state. What is in the CPU's memory is the truth.
struct Mirror {
  Mirror(const void* start, i64 bytes) : start(uintptr_t(start)), memory(bytes) {}

  bool is(const void* other, i64 bytes) const {
    return start == uintptr_t(other) && memory.bytes == bytes;
  }

  uintptr_t start;
  CardMemory memory;
  bool is_current = false;
  std::set<const void*> users;  // the models that have read it
};

class Mirrors {
 public:
  // Up to date. It stays at least until it is no longer current.
  Mirror& of(const void* start, i64 bytes, const void* user, i64& sent) {
    const auto is_it = [&](const Mirror& mirror) { return mirror.is(start, bytes); };
    auto found = std::find_if(all_.begin(), all_.end(), is_it);
    if (found == all_.end()) {
      // Otherwise a slice that moves along the state would leave a copy at each place.
      all_.remove_if([](const Mirror& mirror) { return !mirror.is_current; });
      found = all_.emplace(all_.end(), start, bytes);
    }
    found->users.insert(user);
    if (!found->is_current) sent += found->memory.upload(start, bytes);
    found->is_current = true;
    return *found;
  }

  void note_write(const void* start, i64 bytes) {
    const auto first = uintptr_t(start), end = first + bytes;
    for (Mirror& mirror : all_)
      if (first < mirror.start + mirror.memory.bytes && mirror.start < end)
        mirror.is_current = false;
  }

  void forget(const void* start, i64 bytes) {
    all_.remove_if([&](const Mirror& mirror) { return mirror.is(start, bytes); });
  }

  // Another model's state may come to lie where this one's was.
  void leave(const void* user) {
    for (Mirror& mirror : all_) mirror.users.erase(user);
    all_.remove_if([](const Mirror& mirror) { return mirror.users.empty(); });
  }

 private:
  std::list<Mirror> all_;
};

// An argument that is a new tensor in each call, but is mostly like the last, as a mask is.
class Patched {
 public:
  explicit Patched(i64 bytes) : memory(bytes), on_card_(bytes) {}

  // Returns the bytes sent.
  i64 bring_up_to_date(const char* now) {
    const bool compares = std::exchange(is_known_, false);  // it is unknown if a copy fails
    Range ranges[kMostCopies] = {{0, memory.bytes}};
    const int count = compares ? find_changes(now, ranges) : 1;
    i64 sent = 0;
    for (int at = 0; at < count; at++) {
      const auto [start, end] = ranges[at];
      std::memcpy(&on_card_[start], now + start, end - start);
      sent += memory.upload(&on_card_[start], end - start, start);
    }
    is_known_ = true;
    return sent;
  }

  const CardMemory memory;

 private:
  // Each copy has a fixed cost, so changes that are nearer than this, or more than that, go
  // together.
  static constexpr int kNearBytes = 8, kMostCopies = 64;
  struct Range {
    i64 start, end;
  };

  int find_changes(const char* now, Range* ranges) const {
    int count = 0;
    for (i64 at = 0; at < memory.bytes; at++) {
      if (now[at] == on_card_[at]) continue;
      if (count && at - ranges[count - 1].end < kNearBytes) {
        ranges[count - 1].end = at + 1;
      } else if (count < kMostCopies) {
        ranges[count++] = {at, at + 1};
      } else {
        i64& end = ranges[0].end = memory.bytes;
        while (end > at + 1 && now[end - 1] == on_card_[end - 1]) end--;
        return 1;
      }
    }
    return count;
  }

  std::vector<char> on_card_;
  bool is_known_ = false;
};

}  // namespace npu::ascend

// State as the NPU takes it. It is narrowed and measured once, and from then on row by row.
#pragma once

#include <forward_list>

#include "elements.h"
#include "memory.h"
#include "rows.h"

namespace npu::hexagon {

struct Mirror {
  const char* of;  // where the state is
  NpuType dtype;
  i64 count;
  Memory halves;
  Ends ends;  // before they were narrowed
  bool is_current = false, is_measured = false;
};

// The programs of an instance share them. Each `state` is row-major.
class Mirrors {
 public:
  explicit Mirrors(const NpuSetup& setup) : setup_(setup) {}

  // Up to date; or null if there is no memory for one.
  const Mirror* of(const Tensor& state);
  // Writes to any input, and keeps up its mirror if it is `mirrored` and has one.
  void write(const Rows& rows, const Tensor& input, bool mirrored);
  void written(const void* start, i64 bytes, const Mirror* except = nullptr);

 private:
  Mirror* find(const Tensor& state);

  const NpuSetup& setup_;
  std::forward_list<Mirror> mirrors_;
};

}  // namespace npu::hexagon

// What a deployed model adds to the driver: finding CANN, starting ACL, and checking the chip.
#pragma once

#include "ascend_driver.h"
#include "package.h"

namespace npu::ascend {

struct Deployed {
  List<Described> described;
  const char* const* digests;
  // As in `_devices/ascend/cann.py`.
  List<const char*> variables, usual_roots, libraries, chips;
  const char* remedy;
  // What the project was configured with.
  const char* built_root;
  const char* chip;
  i64 blocks;
};

Linked link(const Deployed& deployed);

}  // namespace npu::ascend

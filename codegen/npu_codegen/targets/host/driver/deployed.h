// What `deploy` writes out about a model's `host` programs.
#pragma once

#include "host_driver.h"
#include "package.h"

namespace npu::host {

struct Constant {
  int blob;                   // or -1 for a custom kernel:
  void* (*find)();            // one that is built from its source
  const char *file, *symbol;  // or one that came as a library
};

// A value that a preparation makes from weights.
struct Prepared {
  int recipe;  // equal for values that are made in the same way
  i64 bytes;
  bool is_skippable;  // the preparation doesn't write it if its address is null
  List<int> sources;  // among the preparation's inputs
};

struct Described {
  i64 arguments, streams;
  List<Constant> constants;
  List<int> origins;  // of each task, in `Programs::origins`
  int preparation;    // the program that makes `values`; or -1
  List<int> frozen;   // the inputs that it reads
  List<Prepared> values;
};

struct Programs {
  List<Described> described;  // those of the plans, and then their preparations
  List<const char*> origins;
};

Linked link(const Programs& programs);

}  // namespace npu::host

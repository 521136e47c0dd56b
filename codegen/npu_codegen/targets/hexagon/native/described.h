// What `_devices/hexagon/deploy.py` writes out about the programs, from their manifests.
#pragma once

#include "tensor.h"

namespace npu::hexagon {

struct Port {
  const char* name;  // null for an input that the program doesn't read
  int element;       // ONNX's number for the type
  NpuType dtype;
  List<i64> shape;
};

// These two are as in `targets/hexagon/checks.py`.
struct Limits {
  struct SoleRange {
    double low, high, level;
  };
  double largest;
  List<double> mask_levels;
  bool is_whole;
  i64 run;
  bool is_compared_with_zero;
  List<SoleRange> sole_ranges;
  i64 indexes;  // or -1
};

struct RangeCheck {
  const char* reason;
  int least, most;
  double low, high, floor;
  bool may_be_zeros;  // whatever `zero_with` says
  List<int> zero_with;
};

struct Input {
  Port port;
  Limits limits;
  bool is_mirrored;
};

struct Setting {
  const char *key, *value;
};

struct Constant {
  const char* name;
  int blob;
};

struct Program {
  int model;        // a blob of ONNX: a context model that has its binary inside, or one to compile
  const char* key;  // of its binary in the cache; or null if it is compiled already
  List<Constant> constants;  // of one to compile
  List<Setting> settings;
  List<Input> inputs;
  // The results, then the program's own measurements, and then the flags for a bad index.
  List<Port> outputs;
  int results, measurements;
  bool is_watched;
  List<RangeCheck> watch;
  List<int> updates;
  List<i64> rows;
};

struct Chip {
  const char* spelling;  // in lower-case letters and digits
  const char* name;
  const char* number;  // the vendor's; or null if it has no float16
};

struct Description {
  List<Program> programs;
  List<Chip> chips;
  const char* built_for;  // a chip's name, or null if any may do
  const char* emulated;   // the chip's number, if neither that nor the app names one
  const char* setup_advice;
};

// The constants of `half.py` and `checks.py` in `targets/hexagon`, which have the same names.
struct Rules {
  double largest_half, largest_whole, smallest_normal, absorbs;
  const char *large_integer, *large_input, *not_whole, *rounds_to_zero, *small_input, *large_result;
};

extern const Description kDescription;
extern const Rules kRules;

}  // namespace npu::hexagon

// What `deploy` writes out about a model. These follow the classes of `_run/manifest.py`.
#pragma once

#include "tensor.h"

namespace npu {

class Run;
using Steps = void (*)(Run& run);

// An input, or one of its axes, is `scale * symbol + offset`.
struct Symbol {
  const char* where;
  i64 input, axis;  // the axis is -1 for an integer argument
  i64 scale, offset, smallest, min, max;
};

struct Bucket {
  List<i64> ranges;  // the least and the greatest value of each symbol; or none for all sizes
  Steps plan;
};

struct MethodTrace {
  List<Symbol> symbols;
  Steps bind;  // checks the inputs, and gives them their traced strides
  List<Bucket> buckets;
};

struct Variant {
  List<i64> fixed;  // each symbol of the general trace that is too small for it, or else -1
  const MethodTrace* trace;
  const char* refusal;  // why there is no trace
};

struct Method {
  const MethodTrace* general;
  List<Variant> variants;
};

// A piece of the weight file.
struct Extent {
  i64 start, bytes;
};

struct Weight {
  i64 start;   // of its stored tensor in the file, unless it is state
  int state;   // or -1
  int layout;  // where `Package::layouts` has its offset, its rank, its shape and its strides
  NpuType dtype;
};

// As in `_run/padding.py`.
struct Padding {
  struct Room {
    i64 least, most;
  };
  struct Length {
    i64 size;
    NpuType dtype;
    bool divides;
    i64 dividend;
  };
  struct Part {
    i64 axis, size;
  };
  List<Room> rooms;
  List<Length> lengths;
  List<List<Part>> tensors;  // the inputs and the outputs. One that has no parts is not padded
};

// As in `_run/replay.py`.
struct Replay {
  struct Input {
    double low, high;
    i64 least, most;  // the same, if it is whole
    bool is_whole, is_masked;
    List<double> pattern;  // if it has any values, they repeat, and nothing is drawn
  };
  struct Answer {
    List<double> sample;
    double scale;
  };
  List<Input> inputs;
  List<i64> layouts;  // for each input and output, its rank, its shape and its strides
  List<i64> sizes;
  List<Answer> answers;
  double share;
  bool tips;
  const char* key;  // of its verdict, in the cache
};

struct StoredProgram {
  int device, number;  // among those of its device
  List<int> updates;   // the inputs that it writes to
  const Padding* padding;
  const Replay* replay;
};

struct Launch {
  int program;
  List<int> tensors;  // the values that are its inputs and then its outputs
  int input_count;
  const char* source;
  const char* bad_index_hint;
};

// The sources of each device define `Linked link_NAME()`.
struct Linked {
  const NpuDriver* driver;
  const void* programs;
};

struct Device {
  Linked (*link)();
  List<Extent> blobs;
};

struct Package {
  const char* device;
  const char* weight_file;
  const char* weight_header;  // its first kHeaderBytes, which hold a digest of the rest
  i64 weight_bytes;
  uint64_t weight_checksum;
  List<NpuMethodInfo> infos;
  List<Method> methods;
  List<Device> devices;
  List<StoredProgram> programs;
  List<Extent> state;    // its start is -1 if it is all zeros, and so not in the file
  List<Weight> weights;  // the first values of every plan
  List<i64> layouts;
  i64 value_count;
};

constexpr i64 kHeaderBytes = 64;
extern const Package kPackage;

const NpuApi* api(int32_t version);

}  // namespace npu

// `host` in a deployed model. Around `kHostDriver` it does what Python does for a loaded package:
// it finds the code for this CPU, and packs each frozen weight once, for all the programs and
// instances that read it.
#include "deployed.h"

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "memory.h"
#include "os.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Each build of the kernels has a function that fills in the programs' entry points.
#define NPU_PASTE(a, b) a##_##b
#define NPU_JOIN(a, b) NPU_PASTE(a, b)
#define NPU_BUILD(name)                 \
  namespace NPU_JOIN(npu, name) {       \
  void enter(NpuHostProgram* programs); \
  }
#include "builds.inc"
#undef NPU_BUILD

namespace npu::host {
namespace {

// What each build needs of the CPU. device.cmake has the matching options.
struct Features {
  bool baseline = true, avx2 = false, avx512 = false, avx512vnni = false;
  bool avxvnni = false, avx512bf16 = false, amx = false, dot = false, i8mm = false;
};

Features features_of_this_cpu() {
  Features has;
  [[maybe_unused]] const auto all = [](unsigned long bits, unsigned long wanted) {
    return (bits & wanted) == wanted;
  };
#if defined(__x86_64__)
  // Older compilers have no names for these.
  constexpr unsigned kAmxBf16 = 1 << 22, kAmxTile = 1 << 24, kAmxInt8 = 1 << 25;
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !__get_cpuid_count(7, 0, &a, &b, &c, &d))
    return has;
  const bool has_tiles = all(d, kAmxBf16 | kAmxTile | kAmxInt8), has_more = a >= 1;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system keeps
  has.avx2 = all(saved, 0x06) && all(b, bit_AVX2 | bit_BMI | bit_BMI2);
  has.avx512 = has.avx2 && all(saved, 0xe0) &&
               all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL | bit_AVX512CD);
  has.avx512vnni = has.avx512 && all(c, bit_AVX512VNNI);
  if (!has_more || !__get_cpuid_count(7, 1, &a, &b, &c, &d)) return has;
  has.avxvnni = has.avx2 && all(a, kAvxVnni);
  has.avx512bf16 = has.avx512vnni && all(a, kAvx512Bf16);
  has.amx = has.avx512bf16 && has_tiles && all(saved, 0x60000);
#elif defined(__aarch64__) && defined(__linux__)
  // Compilers take Armv8.2's atomics, CRC and rounding multiplies for granted too.
  constexpr unsigned long kArmv82 = 1 << 7 | 1 << 8 | 1 << 12, kDot = 1 << 20;
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;
  has.dot = all(getauxval(AT_HWCAP), kArmv82 | kDot);
  has.i8mm = has.dot && all(getauxval(AT_HWCAP2), kI8mm | kBf16);
#endif
  return has;
}

void enter_best_build(NpuHostProgram* programs) {
  const Features has = features_of_this_cpu();
  std::string built;
#define NPU_BUILD(name)                                        \
  if (has.name) return ::NPU_JOIN(npu, name)::enter(programs); \
  built += " " #name;
#include "builds.inc"
  fail(NPU_DEVICE_ERROR, "this CPU can run none of the library's kernels, which were built for",
       built, ". Add baseline to NPU_CPU_BUILDS");
}

using Addresses = std::vector<void*>;
// A recipe, and where the weights that it is followed on are in the file.
using Name = std::pair<int, std::vector<i64>>;

// It lasts as long as any instance that uses it.
struct Packed {
  NpuSetup setup;  // for its allocator
  // While it waits, the app's pool may run another instance on the same thread.
  std::recursive_mutex turn;
  std::vector<Memory> memory;
  std::map<Name, void*> values;
};

// Only instances that have one allocator share, since another's may be gone before they close.
std::shared_ptr<Packed> packed_for(const NpuSetup& setup) {
  static std::mutex turn;
  static std::vector<std::pair<NpuSetup, std::weak_ptr<Packed>>> all;
  const std::lock_guard<std::mutex> lock(turn);
  for (size_t at = all.size(); at--;) {
    const auto& [owner, weak] = all[at];
    if (owner.allocate == setup.allocate && owner.release == setup.release &&
        owner.allocator == setup.allocator) {
      if (const std::shared_ptr<Packed> packed = weak.lock()) return packed;
    }
    if (weak.expired()) all.erase(all.begin() + at);
  }
  const std::shared_ptr<Packed> packed(new Packed{setup, {}, {}, {}});
  all.emplace_back(setup, packed);
  return packed;
}

class Host {
 public:
  explicit Host(const NpuSetup& setup)
      : setup_(setup),
        programs_(*static_cast<const Programs*>(setup.programs)),
        entries_(programs_.described.size),
        constants_(entries_.size()),
        packed_(packed_for(setup)),
        prepared_(entries_.size()) {
    enter_best_build(entries_.data());
    for (size_t at = 0; at < entries_.size(); at++) {
      const Described& described = programs_.described[at];
      for (const Constant& each : described.constants) constants_[at].push_back(address_of(each));
      entries_[at].arguments = described.arguments;
      entries_[at].streams = described.streams;
      entries_[at].constant_count = described.constants.size;
      entries_[at].constants = constants_[at].data();
    }
    NpuSetup inner = setup;
    inner.programs = entries_.data();
    NpuProblem problem;
    check(kHostDriver.open(&inner, &device_, &problem), problem);
  }
  ~Host() { kHostDriver.close(device_); }

  i64 workspace_bytes(i64 program, const i64* sizes, i64 threads) const {
    return kHostDriver.workspace_bytes(device_, program, sizes, threads);
  }

  void run(i64 program, NpuLaunch launch) {
    if (programs_.described[program].preparation < 0) return run_as_given(program, launch);
    const Addresses& values = prepared_for(program, launch);
    const NpuTensor* outputs = launch.tensors + launch.input_count;
    tensors_.assign(launch.tensors, outputs);
    for (void* value : values) tensors_.push_back(npu_tensor(value, {NPU_UINT, 8, 1}, 0, nullptr));
    tensors_.insert(tensors_.end(), outputs, outputs + launch.output_count);
    launch.tensors = tensors_.data();
    launch.input_count += values.size();
    run_as_given(program, launch);
  }

 private:
  void* address_of(const Constant& constant) const {
    if (constant.blob >= 0) return const_cast<void*>(setup_.blobs[constant.blob].data);
    if (constant.find) return constant.find();
    void* library = os::load_library(std::string(setup_.folder) + "/" + constant.file);
    return os::find_symbol(library, constant.symbol);
  }

  void run_as_given(i64 program, const NpuLaunch& launch) {
    NpuProblem problem;
    const NpuStatus status = kHostDriver.run(device_, program, &launch, &problem);
    if (status == NPU_OK) return;
    const char* where = programs_.origins[programs_.described[program].origins[problem.task]];
    if (status == NPU_DEVICE_ERROR)
      fail(status, "the custom kernel of ", where, " returned ", problem.detail);
    fail(status, problem.message, " in ", where);
  }

  // Equal layers share a program, and are told apart by where their weights are.
  const Addresses& prepared_for(i64 program, const NpuLaunch& launch) {
    const Described& described = programs_.described[program];
    weights_.clear();
    for (int at : described.frozen) weights_.push_back(launch.tensors[at].data);
    const auto found = prepared_[program].find(weights_);
    if (found != prepared_[program].end()) return found->second;
    Addresses values = prepare(described, launch);
    return prepared_[program][weights_] = std::move(values);
  }

  Addresses prepare(const Described& described, const NpuLaunch& caller) {
    for (int at : described.frozen)
      if (caller.roles[at] != NPU_WEIGHT) fail(NPU_DEVICE_ERROR, "a frozen input is no weight");
    const std::lock_guard<std::recursive_mutex> lock(packed_->turn);
    // The preparation may read a value again, so one that exists already gets spare memory.
    struct Place {
      Name name;
      bool is_new;
      i64 start;
    };
    std::vector<Place> places;
    std::map<Name, void*> made;
    i64 new_bytes = 0, spare_bytes = 0;
    for (const Prepared& value : described.values) {
      Name name{value.recipe, {}};
      for (int at : value.sources)
        name.second.push_back(static_cast<char*>(weights_[at]) - setup_.weights);
      const bool is_new = !packed_->values.count(name) && made.emplace(name, nullptr).second;
      i64& end = is_new ? new_bytes : spare_bytes;
      places.push_back({name, is_new, is_new || !value.is_skippable ? end : -1});
      if (places.back().start >= 0) end += aligned(value.bytes);
    }
    if (!made.empty()) {
      Memory kept(packed_->setup, new_bytes);
      const i64 workspace = workspace_bytes(described.preparation, nullptr, caller.threads);
      const Memory spare(setup_, spare_bytes + workspace);
      std::vector<NpuTensor> tensors;
      for (int at : described.frozen) tensors.push_back(caller.tensors[at]);
      for (const Place& place : places) {
        char* const base = place.is_new ? kept.data() : spare.data();
        char* const address = place.start < 0 ? nullptr : base + place.start;
        tensors.push_back(npu_tensor(address, {NPU_UINT, 8, 1}, 0, nullptr));
        if (place.is_new) made[place.name] = address;
      }
      NpuLaunch launch = caller;
      launch.tensors = tensors.data();
      launch.input_count = described.frozen.size;
      launch.output_count = described.values.size;
      launch.workspace = spare.data() + spare_bytes;
      run_as_given(described.preparation, launch);
      packed_->memory.push_back(std::move(kept));
      packed_->values.merge(made);
      for (int at : described.frozen) {
        const Tensor weight = Tensor::of(caller.tensors[at]);
        if (setup_.page_out) setup_.page_out(weight.data(), weight.span_bytes());
      }
    }
    Addresses values;
    for (const Place& place : places) values.push_back(packed_->values.at(place.name));
    return values;
  }

  const NpuSetup& setup_;
  const Programs& programs_;
  std::vector<NpuHostProgram> entries_;
  std::vector<Addresses> constants_;
  void* device_ = nullptr;

  std::shared_ptr<Packed> packed_;
  std::vector<std::map<Addresses, Addresses>> prepared_;  // for each program, by its weights
  Addresses weights_;
  std::vector<NpuTensor> tensors_;
};

const NpuDriver kDriver = {
    [](const NpuSetup* setup, void** host, NpuProblem* problem) {
      return guarded(*problem, [&] { *host = new Host(*setup); });
    },
    [](void* host, i64 program, const i64* sizes, i64 threads) {
      return static_cast<Host*>(host)->workspace_bytes(program, sizes, threads);
    },
    [](void* host, i64 program, const NpuLaunch* launch, NpuProblem* problem) {
      return guarded(*problem, [&] { static_cast<Host*>(host)->run(program, *launch); });
    },
    nullptr,
    [](void* host) { delete static_cast<Host*>(host); },
};

}  // namespace

Linked link(const Programs& programs) { return {&kDriver, &programs}; }

}  // namespace npu::host

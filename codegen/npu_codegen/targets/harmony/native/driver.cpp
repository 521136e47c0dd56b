// The `harmony` device's NpuDriver. A launch takes the steps of `_devices/harmony/runtime.py`.
#include <deque>
#include <filesystem>

#include "cache.h"
#include "lite.h"
#include "memory.h"
#include "package.h"
#include "rows.h"

namespace npu::harmony {

namespace fs = std::filesystem;

struct Check {  // as in watch.py
  i64 node, status;
  double low, high, floor;
  bool zero_passes;
  const char* reason;
};

struct Program {
  const char *name, *cache, *checksum;    // the first two are the ends of paths
  List<i64> read, counts, updates, rows;  // `counts` has the elements of each input and output
  List<Check> watch;
};

#include "programs.inc"  // kPrograms and kSettings

using Ends = std::pair<double, double>;  // the first is NaN if any value is

template <class T>
Ends ends_of(const Buffer& port) {
  T least = *static_cast<T*>(port.first), most = least;
  for (const T x : List<T>(static_cast<T*>(port.first), port.second / 4))
    least = x < least || x != x ? x : least, most = std::max(most, x);
  return {least, most};
}

// A trial is judged by its answers, so its noise need not keep to float16's range.
void admit(const Check& check, Ends ends, const NpuLaunch& launch) {
  const double peak = std::max(ends.second, -ends.first);
  const bool is_faint = peak < check.floor && (peak || !check.zero_passes);
  if (check.low <= ends.first && ends.second <= check.high && !is_faint) return;
  if (check.status) fail(NpuStatus(check.status), check.reason);
  if (!launch.on_cpu && !launch.is_trial) fail(NPU_DECLINED, check.reason);
}

struct Loaded {
  Loaded(const Program& program, const NpuSetup& setup)
      : program(program), rows(program.rows), path(std::string(setup.folder) + program.name) {
    checked_file();
    // NNRt finds a compiled model by its folder and version, and never by its content.
    if (setup.cache_folder) cache = std::string(setup.cache_folder) + program.cache;
    is_offline = fs::exists(path + ".offline.ms", ignored);
    was_cached = fs::exists(cache, ignored);
    for (i64 count : program.counts) bytes += aligned(8 * count);
  }

  // MindSpore Lite reads it only when it builds, by when another may have taken its place.
  std::string checked_file() const {
    const os::MappedFile file = os::map_file(path + ".ms");
    const bool is_sound = std::to_string(checksum(file.data, file.bytes)) == program.checksum;
    os::unmap_file(file);
    if (!is_sound) fail(NPU_BAD_WEIGHTS, path, ".ms is damaged, or from another export");
    return path + ".ms";
  }

  void prepare() {
    Settings settings = kSettings;
    if (fs::create_directory(cache, ignored); !is_offline && fs::is_directory(cache, ignored))
      settings.cache_folder = cache.c_str(), settings.cache_version = program.checksum;
    settings.npu = is_offline ? "HIAI_F" : "NPU_";
    on_npu = build(is_offline ? path + ".offline.ms" : checked_file(), settings);
  }

  // First comes the precompiled model, then the cached one, and then a new build.
  bool reject() {
    on_npu = nullptr;
    if (std::exchange(is_offline, false)) return true;
    fs::remove_all(cache, ignored);
    return std::exchange(was_cached, false);
  }

  void run(const NpuLaunch& launch) {
    const auto tensor = [&](i64 at) { return Tensor::of(launch.tensors[at]); };
    char* next = launch.workspace + aligned(rows.workspace_bytes());
    ports.clear();
    for (i64 count : program.counts)
      ports.push_back({std::exchange(next, next + aligned(8 * count)), size_t(4 * count)});
    const Buffer* port = ports.data();
    const auto staged = [&](const Tensor& like, uint8_t bits = 32) {
      const NpuType type = {uint8_t(like.dtype.code <= NPU_UINT ? NPU_INT : NPU_FLOAT), bits, 1};
      return Tensor{type, like.shape, dense_strides(like.shape), static_cast<char*>(port->first)};
    };
    for (const i64 at : program.read) {
      const Tensor x = tensor(at), wide = staged(x, 64);  // an integer is checked at its full width
      const bool is_whole = wide.dtype.code == NPU_INT;
      copy(is_whole ? wide : staged(x), x);
      const Ends ends = is_whole ? ends_of<i64>(*port) : ends_of<float>(*port);
      for (const Check& check : program.watch)
        if (check.node == at) admit(check, ends, launch);
      if (is_whole) copy(staged(x), x);
      port++;
    }
    if (launch.on_cpu && !on_cpu) on_cpu = build(checked_file(), {nullptr, int(launch.threads)});
    (launch.on_cpu ? on_cpu : on_npu)({ports.data(), i64(ports.size())});
    for (const Check& check : program.watch)
      if (const i64 at = check.node - launch.input_count; at >= 0)
        admit(check, static_cast<const std::pair<float, float>*>(ports.back().first)[at], launch);
    const auto deliver = [&](const Tensor& x) { copy(x, staged(x)), port++; };
    for (i64 at = 0; at < launch.output_count; at++) deliver(tensor(launch.input_count + at));
    for (i64 at = 0; at < rows.returned_count(); at++) deliver(rows.returned(at, launch.workspace));
    for (const Rows& each : rows.rows(launch.tensors, launch.workspace))
      each.write_to(tensor(each.input));
    for (const i64 at : program.updates)
      if (!rows.writes_to(at)) deliver(tensor(at));
  }

  const Program& program;
  RowWriter rows;
  std::string path, cache;
  std::error_code ignored;  // a cache that can't be used only costs time
  bool is_offline, was_cached;
  i64 bytes = aligned(rows.workspace_bytes());
  std::vector<Buffer> ports;
  Model on_npu, on_cpu;
};

using Device = std::deque<Loaded>;
Loaded& of(void* device, i64 program) { return (*static_cast<Device*>(device))[program]; }

const NpuDriver kDriver = {
    [](const NpuSetup* setup, void** device, NpuProblem* problem) {
      return guarded(*problem, [&] {
        Device programs;
        for (const Program& program : kPrograms) programs.emplace_back(program, *setup);
        *device = new Device(std::move(programs));
      });
    },
    [](void* device, i64 program, const i64*, i64) { return of(device, program).bytes; },
    [](void* device, i64 program, const NpuLaunch* launch, NpuProblem* problem) {
      return guarded(*problem, [&] { of(device, program).run(*launch); });
    },
    nullptr,
    [](void* device) { delete static_cast<Device*>(device); },
    // It gives no identity, so each start has its trial: the driver and its cache may have changed.
    [](void* device, i64 program, const char**, NpuProblem* problem) {
      return guarded(*problem, [&] { of(device, program).prepare(); });
    },
    [](void* device, i64 program) { return of(device, program).reject(); },
};

}  // namespace npu::harmony

namespace npu {
Linked link_harmony() { return {&harmony::kDriver, nullptr}; }
}  // namespace npu

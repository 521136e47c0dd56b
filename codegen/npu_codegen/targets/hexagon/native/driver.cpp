// The `hexagon` device's NpuDriver. A launch takes the steps of `_devices/hexagon/executable.py`.
#include <deque>

#include "boundary.h"
#include "mirrors.h"
#include "package.h"
#include "session.h"

namespace npu::hexagon {
namespace {

Tensor tensor_at(const Port& port, char* data) {
  const i64 count = count_of({port.shape.data, port.shape.size});
  return {port.dtype, {count}, {1}, data};
}

// A program of one instance. Its workspace has that of `rows`, and then each port's data.
struct Loaded {
  Loaded(const Program& program, const Provider& provider, const NpuSetup& setup)
      : program(program), session(program, provider, setup), rows(program.rows) {
    workspace_bytes = aligned(rows.workspace_bytes());
    const auto place = [&](const Port& port) {
      starts.push_back(workspace_bytes);
      if (port.name) workspace_bytes += aligned(tensor_at(port, nullptr).span_bytes());
    };
    for (const Input& input : program.inputs) place(input.port);
    for (const Port& port : program.outputs) place(port);
    addresses.resize(starts.size());
    i64 count = 2 * (program.inputs.size + program.results);
    for (int at = 0; at < program.measurements; at++)
      count += output(program.results + at).shape[0];
    measured.resize(count);
  }

  char* const* outputs() const { return addresses.data() + program.inputs.size; }
  Tensor output(i64 at) const { return tensor_at(program.outputs[at], outputs()[at]); }
  void note(i64 at, Ends ends) {
    measured[2 * at] = ends.least;
    measured[2 * at + 1] = ends.most;
  }

  const Program& program;
  Session session;
  RowWriter rows;
  i64 workspace_bytes, last_used = 0;
  std::vector<i64> starts;
  std::vector<char*> addresses;
  std::vector<double> measured;
};

class Hexagon {
 public:
  explicit Hexagon(const NpuSetup& setup) : provider_(setup), mirrors(setup) {
    for (const Program& program : kDescription.programs)
      programs.emplace_back(program, provider_, setup);
  }

  const char* identity() const { return provider_.identity.c_str(); }

  // Any failure may mean that the NPU's memory is full, so others make room, the stalest first.
  void obtain(Loaded& wanted) {
    provider_.libraries->require_not_forked();
    wanted.last_used = ++clock_;
    while (!wanted.session.is_loaded()) {
      try {
        wanted.session.load();
      } catch (const Failure& failure) {
        Loaded* stalest = nullptr;
        for (Loaded& other : programs)
          if (other.session.is_loaded() && (!stalest || other.last_used < stalest->last_used))
            stalest = &other;
        if (!stalest || failure.status != NPU_DEVICE_ERROR) throw;
        stalest->session.unload();
      }
    }
  }

  void run(Loaded& loaded, const NpuLaunch& launch) {
    for (size_t at = 0; at < loaded.starts.size(); at++)
      loaded.addresses[at] = launch.workspace + loaded.starts[at];
    feed(loaded, launch);
    execute(loaded);
    if (loaded.program.is_watched) watch(loaded);  // first, since an overflow can make a bad index
    const Program& program = loaded.program;
    for (i64 at = program.results + program.measurements; at < program.outputs.size; at++)
      if (ends_of(loaded.output(at)).largest() != 0)
        fail(NPU_BAD_INDEX, "an index is out of range");
    deliver(loaded, launch);
  }

 private:
  static bool is_mirrored(const Loaded& loaded, const NpuLaunch& launch, i64 at) {
    return loaded.program.inputs[at].is_mirrored && launch.roles[at] == NPU_STATE;
  }

  void feed(Loaded& loaded, const NpuLaunch& launch) {
    const Program& program = loaded.program;
    for (i64 at = 0; at < program.inputs.size; at++) {
      const Input& input = program.inputs[at];
      if (!input.port.name) continue;
      const Tensor x = Tensor::of(launch.tensors[at]);
      if (const Mirror* mirror = is_mirrored(loaded, launch, at) ? mirrors.of(x) : nullptr) {
        admit(x, mirror->ends, input.limits, program.is_watched);
        loaded.note(at, mirror->ends);
        loaded.addresses[at] = mirror->halves.data();
      } else {
        const Tensor narrowed = tensor_at(input.port, loaded.addresses[at]);
        loaded.note(at, narrow(narrowed, x, input.limits, program.is_watched));
      }
    }
  }

  void execute(Loaded& loaded) {
    for (int attempt = 0;; attempt++) {
      obtain(loaded);
      try {
        return loaded.session.run(loaded.addresses.data(), loaded.outputs());
      } catch (const Failure& failure) {
        loaded.session.unload();  // after the NPU has restarted, only a new session works
        if (attempt) fail(failure.status, "the NPU can't run its program (", failure.message, ")");
      }
    }
  }

  static void watch(Loaded& loaded) {
    const Program& program = loaded.program;
    for (int at = 0; at < program.results; at++) {
      const Tensor result = loaded.output(at);
      if (is_float(result.dtype)) loaded.note(program.inputs.size + at, ends_of(result));
    }
    double* next = loaded.measured.data() + 2 * (program.inputs.size + program.results);
    for (int at = 0; at < program.measurements; at++) {
      const Tensor own = loaded.output(program.results + at);
      Cursor(own).read(next, own.shape[0]);
      next += own.shape[0];
    }
    check_ranges(program, loaded.measured.data());
  }

  // The results are the Graph's outputs, then what `rows` needs, and then the whole updates.
  void deliver(Loaded& loaded, const NpuLaunch& launch) {
    const auto tensor = [&](i64 at) { return Tensor::of(launch.tensors[at]); };
    i64 next = 0;
    for (i64 at = 0; at < launch.output_count; at++)
      convert(tensor(launch.input_count + at), loaded.output(next++));
    for (i64 at = 0; at < loaded.rows.returned_count(); at++)
      convert(loaded.rows.returned(at, launch.workspace), loaded.output(next++));
    for (const Rows& rows : loaded.rows.rows(launch.tensors, launch.workspace))
      mirrors.write(rows, tensor(rows.input), is_mirrored(loaded, launch, rows.input));
    for (const int at : loaded.program.updates) {
      if (loaded.rows.writes_to(at)) continue;
      const Tensor whole = tensor(at);
      convert(whole, loaded.output(next++));
      mirrors.written(whole.data(), whole.span_bytes());
    }
  }

  const Provider provider_;
  i64 clock_ = 0;

 public:
  Mirrors mirrors;
  std::deque<Loaded> programs;
};

Hexagon& of(void* device) { return *static_cast<Hexagon*>(device); }

const NpuDriver kDriver = {
    [](const NpuSetup* setup, void** device, NpuProblem* problem) {
      return guarded(*problem, [&] { *device = new Hexagon(*setup); });
    },
    [](void* device, i64 program, const i64*, i64) {
      return of(device).programs[program].workspace_bytes;
    },
    [](void* device, i64 program, const NpuLaunch* launch, NpuProblem* problem) {
      return guarded(*problem, [&] { of(device).run(of(device).programs[program], *launch); });
    },
    [](void* device, const void* start, i64 bytes) { of(device).mirrors.written(start, bytes); },
    [](void* device) { delete &of(device); },
    [](void* device, i64 program, const char** identity, NpuProblem* problem) {
      *identity = of(device).identity();
      return guarded(*problem, [&] { of(device).obtain(of(device).programs[program]); });
    },
};

}  // namespace
}  // namespace npu::hexagon

namespace npu {
Linked link_hexagon() { return {&hexagon::kDriver, &hexagon::kDescription}; }
}  // namespace npu

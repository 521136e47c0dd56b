// One program in ONNX Runtime, which compiles it first if the package holds its source.
#pragma once

#include <mutex>
#include <vector>

#include "provider.h"

namespace npu::hexagon {

class Session {
 public:
  // All three must outlive it.
  Session(const Program& program, const Provider& provider, const NpuSetup& setup);
  ~Session();

  bool is_loaded() const { return bool(loaded_); }
  void load();
  void unload() { loaded_.reset(); }

  // Each has the address of dense data for each of the program's ports.
  void run(char* const* inputs, char* const* outputs);

 private:
  // ONNX Runtime's view of some ports. One is made again only if its data has moved.
  struct Bound {
    std::vector<const char*> names;
    std::vector<char*> addresses;
    std::vector<ort::Value*> values;

    void add(const Port& port);
    void bind(size_t at, const Port& port, char* address, ort::MemoryInfo* memory);
    ~Bound();
  };

  bool load_through_cache();
  // With `saved_as`, the result can't be run, and that file has its context model.
  ort::Owned<ort::Session> open_stored(const char* saved_as);
  ort::Owned<ort::Options> options(bool only_compiles);
  ort::Owned<ort::Session> open(NpuBlob model, ort::Options* options);
  std::string take_log();

  const Program& program_;
  const Provider& provider_;
  const NpuSetup& setup_;
  std::mutex logging_;
  std::string log_;  // the first error, which often has a cause that the status lacks
  Bound inputs_, outputs_;
  ort::Owned<ort::Session> loaded_;
};

}  // namespace npu::hexagon

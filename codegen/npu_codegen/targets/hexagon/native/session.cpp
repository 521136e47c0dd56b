#include "session.h"

#include <cstring>
#include <utility>

#include "cache.h"

namespace npu::hexagon {

Session::Session(const Program& program, const Provider& provider, const NpuSetup& setup)
    : program_(program), provider_(provider), setup_(setup) {
  for (const Input& input : program.inputs)
    if (input.port.name) inputs_.add(input.port);
  for (const Port& port : program.outputs) outputs_.add(port);
}

Session::~Session() {
  if (provider_.libraries->is_forked()) (void)loaded_.release();  // closing it would crash
}

void Session::load() {
  if (program_.key && setup_.cache_folder && load_through_cache()) return;
  loaded_ = open_stored(nullptr);
}

bool Session::load_through_cache() {
  CacheEntry entry(setup_.cache_folder, program_.key, provider_.identity);
  try {
    NpuBlob binary = entry.read();
    if (!binary.data) {
      if (!os::append_to_file(entry.draft(), "")) return false;  // the folder is read-only
      os::remove_file(entry.draft());
      open_stored(entry.draft().c_str());
      entry.keep();
      binary = entry.read();
    }
    if (binary.data) loaded_ = open(binary, options(false).get());
  } catch (const Failure& failure) {
    if (failure.status != NPU_DEVICE_ERROR) throw;
    entry.discard();  // the provider doesn't notice every failed write
  }
  return is_loaded();
}

ort::Owned<ort::Session> Session::open_stored(const char* saved_as) {
  const ort::Owned<ort::Options> chosen = options(saved_as);
  if (saved_as) {
    ort::AddSessionConfigEntry(chosen.get(), "ep.context_enable", "1");
    ort::AddSessionConfigEntry(chosen.get(), "ep.context_embed_mode", "1");
    ort::AddSessionConfigEntry(chosen.get(), "ep.context_file_path", saved_as);
  }
  for (const Constant& constant : program_.constants) {
    const NpuBlob blob = setup_.blobs[constant.blob];
    const ort::Path name = ort::path_of(constant.name);
    const ort::PathText text = name.c_str();
    const size_t bytes = blob.bytes;
    ort::AddExternalInitializersFromFilesInMemory(chosen.get(), &text, &blob.data, &bytes, 1);
  }
  ort::Owned<ort::Session> session = open(setup_.blobs[program_.model], chosen.get());
  const auto page_out = [&](NpuBlob copied) {
    if (setup_.page_out) setup_.page_out(copied.data, copied.bytes);
  };
  page_out(setup_.blobs[program_.model]);
  for (const Constant& constant : program_.constants) page_out(setup_.blobs[constant.blob]);
  return session;
}

// As `open_session` has them, in `_devices/hexagon/vendor.py`.
ort::Owned<ort::Options> Session::options(bool only_compiles) {
  ort::Options* made;
  ort::CreateSessionOptions(&made);
  ort::Owned<ort::Options> owned(made);
  const auto note = [](void* self, int, ort::Text, ort::Text, ort::Text, ort::Text line) noexcept {
    Session& session = *static_cast<Session*>(self);
    const std::lock_guard<std::mutex> lock(session.logging_);
    if (session.log_.empty()) session.log_.assign(line, strnlen(line, 300));
  };
  ort::SetUserLoggingFunction(made, note, this);
  ort::SetSessionLogSeverityLevel(made, ort::kLogErrors);
  ort::SetIntraOpNumThreads(made, 1);
  ort::SetSessionGraphOptimizationLevel(made, ort::kNoRewrites);
  ort::AddSessionConfigEntry(made, "session.disable_cpu_ep_fallback", "1");

  const Libraries& libraries = *provider_.libraries;
  std::vector<const char*> keys, values;
  const auto set = [&](const char* key, const char* value) {
    keys.push_back(key);
    values.push_back(value);
  };
  set("backend_path", libraries.backend.c_str());
  if (only_compiles) set("enable_htp_prepare_only", "1");
  // With no chip the emulator would compute in float32.
  if (provider_.emulated_chip) set("soc_model", provider_.emulated_chip);
  for (const auto [key, value] : program_.settings)
    if (!provider_.emulated_chip || std::strcmp(key, "soc_model")) set(key, value);
  ort::SessionOptionsAppendExecutionProvider_V2(made, libraries.env, &libraries.device, 1,
                                                keys.data(), values.data(), keys.size());
  return owned;
}

ort::Owned<ort::Session> Session::open(NpuBlob model, ort::Options* options) {
  const os::ProcessLock lock;  // as in Python, one at a time
  ort::Session* made;
  take_log();
  try {
    ort::CreateSessionFromArray(provider_.libraries->env, model.data, model.bytes, options, &made);
  } catch (const Failure& failure) {
    const std::string log = take_log();
    if (log.find("SetupBackend failed") != log.npos) {
      fail(failure.status, "Qualcomm's backend doesn't start: ", log, ". ",
           kDescription.setup_advice);
    }
    fail(failure.status, "the NPU can't load its program (", log, log.empty() ? "" : "; ",
         failure.message, ")");
  }
  return ort::Owned<ort::Session>(made);
}

std::string Session::take_log() {
  const std::lock_guard<std::mutex> lock(logging_);
  return std::exchange(log_, {});
}

void Session::run(char* const* inputs, char* const* outputs) {
  ort::MemoryInfo* const memory = provider_.libraries->memory;
  for (i64 at = 0, read = 0; at < program_.inputs.size; at++) {
    const Port& port = program_.inputs[at].port;
    if (port.name) inputs_.bind(read++, port, inputs[at], memory);
  }
  for (i64 at = 0; at < program_.outputs.size; at++)
    outputs_.bind(at, program_.outputs[at], outputs[at], memory);
  ort::Run(loaded_.get(), nullptr, inputs_.names.data(), inputs_.values.data(),
           inputs_.names.size(), outputs_.names.data(), outputs_.names.size(),
           outputs_.values.data());
}

void Session::Bound::add(const Port& port) {
  names.push_back(port.name);
  addresses.push_back(nullptr);
  values.push_back(nullptr);
}

void Session::Bound::bind(size_t at, const Port& port, char* address, ort::MemoryInfo* memory) {
  if (addresses[at] == address) return;
  const i64 bytes = count_of({port.shape.data, port.shape.size}) * port.dtype.bits / 8;
  ort::Value* made;
  ort::CreateTensorWithDataAsOrtValue(memory, address, bytes, port.shape.data, port.shape.size,
                                      port.element, &made);
  const ort::Owned<ort::Value> old(std::exchange(values[at], made));
  addresses[at] = address;
}

Session::Bound::~Bound() {
  for (ort::Value* value : values) ort::Owned<ort::Value>{value};
}

}  // namespace npu::hexagon

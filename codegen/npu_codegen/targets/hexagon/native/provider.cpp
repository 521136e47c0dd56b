#include "provider.h"

#include <cstring>
#include <mutex>

#ifdef __ANDROID__
#include <sys/system_properties.h>
#endif

namespace npu::hexagon {
namespace {

#if defined(__x86_64__) && !defined(_WIN32)
constexpr bool kIsEmulated = true;
#else
constexpr bool kIsEmulated = false;
#endif

constexpr char kProviderName[] = "QNNExecutionProvider";
constexpr char kProviderLibrary[] = "onnxruntime_providers_qnn";

std::string file_of(const std::string& library) {
#ifdef _WIN32
  return library + ".dll";
#else
  return "lib" + library + ".so";
#endif
}

std::string library_in(const std::string& folder, const char* name) {
  return folder + "/" + file_of(name);
}

i64 size_of(const std::string& path) {
  try {
    const auto file = os::map_file(path);
    os::unmap_file(file);
    return file.bytes;
  } catch (const Failure&) {
    return 0;
  }
}

std::string folder_of_libraries(const NpuSetup& setup) {
  const std::string below = os::absolute(setup.folder) + "/hexagon/lib", own = os::own_path();
  const std::string beside = own.substr(0, own.find_last_of("/\\"));
  for (const std::string& folder : {below, beside})
    if (size_of(library_in(folder, kProviderLibrary))) return folder;
  fail(NPU_DEVICE_ERROR, "Qualcomm's libraries are missing: there is no ",
       library_in(below, kProviderLibrary), " and no ", library_in(beside, kProviderLibrary));
}

// Whether the provider is registered. `device` is left as it was if it has none of our kind.
bool find_device(Libraries& libraries) {
  const ort::ProviderDevice* const* devices;
  size_t count;
  ort::GetEpDevices(libraries.env, &devices, &count);
  bool is_registered = false;
  while (count--) {
    if (std::strcmp(ort::EpDevice_EpName(devices[count]), kProviderName)) continue;
    is_registered = true;
    const int kind = ort::HardwareDevice_Type(ort::EpDevice_Device(devices[count]));
    if (kind == (kIsEmulated ? ort::kCpu : ort::kNpu)) libraries.device = devices[count];
  }
  return is_registered;
}

void start_runtime(Libraries& libraries, const std::string& path) {
  // The library reads this as it starts. On Windows, only the call below turns telemetry off.
  const bool is_silent = os::default_variable("ORT_DISABLE_TELEMETRY", "1") == "1";
  void* const entry = os::find_symbol(os::load_library(path), "OrtGetApiBase");
  const ort::Base& base = *reinterpret_cast<const ort::Base* (*)()>(entry)();
  if (!(ort::table = base.table_for(ort::kVersion))) {
    fail(NPU_DEVICE_ERROR, path, " is ONNX Runtime ", base.release_name(), ", and 1.",
         ort::kVersion, " or later is needed");
  }
  ort::CreateEnv(ort::kLogErrors, "npu", &libraries.env);
  if (is_silent) ort::DisableTelemetryEvents(libraries.env);
  ort::CreateCpuMemoryInfo(0, 0, &libraries.memory);
  libraries.versions = base.release_name();
  libraries.process = os::process_id();
}

// A second copy would end the process, so one that another model or the app has loaded is used.
std::string load_backend(const std::string& folder) {
  const std::string loaded =
      os::loaded_library(file_of("QnnHtp").c_str(), "QnnInterface_getProviders");
  const std::string path = loaded.empty() ? library_in(folder, "QnnHtp") : loaded;
  os::load_library(path);
  return path;
}

void load(Libraries& libraries, const std::string& folder) {
  for (const char* name : {"onnxruntime", "QnnHtp", "QnnSystem"})
    if (!size_of(library_in(folder, name)))
      fail(NPU_DEVICE_ERROR, "the library ", library_in(folder, name), " is missing");
  const os::ProcessLock lock;
  if (!libraries.process) start_runtime(libraries, library_in(folder, "onnxruntime"));
  if (!find_device(libraries)) {  // the app or another model may have, and twice is an error
    const ort::Path path = ort::path_of(library_in(folder, kProviderLibrary));
    ort::RegisterExecutionProviderLibrary(libraries.env, kProviderName, path.c_str());
  }
  find_device(libraries);
  if (!libraries.device)
    fail(NPU_DEVICE_ERROR, "no Hexagon NPU was found; check that Qualcomm's driver is installed");
  const char* version = ort::GetKeyValue(ort::EpDevice_EpMetadata(libraries.device), "version");
  libraries.backend = load_backend(folder);
  libraries.versions += std::string(" ") + (version ? version : "") + " ";
  append(libraries.versions, size_of(libraries.backend));
#ifdef _WIN32  // there the provider mangles a path that isn't ASCII, but finds a bare name beside
               // it
  for (const unsigned char c : std::string(libraries.backend))
    if (c > 127) libraries.backend = file_of("QnnHtp");
#endif
}

const Libraries& loaded_libraries(const NpuSetup& setup) {
  static std::mutex turn;
  static Libraries& libraries = *new Libraries;  // a model may be closed as the process ends
  const std::lock_guard<std::mutex> lock(turn);
  if (libraries.process) libraries.require_not_forked();
  if (libraries.backend.empty()) load(libraries, folder_of_libraries(setup));
  return libraries;
}

// "" if the system doesn't say.
std::string system_chip() {
  char name[128] = "";
#ifdef __ANDROID__
  __system_property_get("ro.soc.model", name);
#elif defined(__linux__)
  if (FILE* file = kIsEmulated ? nullptr : std::fopen("/sys/devices/soc0/machine", "re")) {
    if (!std::fgets(name, sizeof name, file)) *name = 0;
    std::fclose(file);
  }
#endif
  return name;
}

const Chip* chip_named(const std::string& name) {
  std::string plain;
  for (const char c : name) {
    if (('a' <= c && c <= 'z') || ('0' <= c && c <= '9')) plain += c;
    if ('A' <= c && c <= 'Z') plain += char(c - 'A' + 'a');
  }
  for (const Chip& chip : kDescription.chips)
    if (plain == chip.spelling || plain == std::string("snapdragon") + chip.spelling) return &chip;
  return nullptr;
}

// A binary loads without complaint on a chip that it was not built for. A system may give a chip a
// name that we don't know, and the trial then decides.
const Chip* checked_chip(const std::string& name, bool is_certain) {
  const Chip* const chip = chip_named(name);
  const char* const wanted = kDescription.built_for;
  if (chip && !chip->number)
    fail(NPU_DEVICE_ERROR, "this chip is the ", chip->name, ", whose NPU has no float16");
  if (wanted && (chip ? std::strcmp(chip->name, wanted) != 0 : is_certain)) {
    fail(NPU_DEVICE_ERROR, "the model was built for the soc ", wanted, ", and this is the ",
         chip ? chip->name : name.c_str(), ". Export it again with that as the option soc");
  }
  return chip;
}

}  // namespace

void Libraries::require_not_forked() const {
  if (!is_forked()) return;
  fail(NPU_DEVICE_ERROR, "the process was forked after a model was opened, which Qualcomm's ",
       "runtime doesn't survive");
}

Provider::Provider(const NpuSetup& setup) {
  const std::string system = system_chip();
  const Chip* const chip = checked_chip(setup.soc ? setup.soc : system, setup.soc);
  libraries = &loaded_libraries(setup);
  identity = libraries->versions + " " + system + " ";
  if (kIsEmulated) {
    identity += emulated_chip = chip ? chip->number : kDescription.emulated;
  } else {
    append(identity, ort::HardwareDevice_DeviceId(ort::EpDevice_Device(libraries->device)));
  }
}

}  // namespace npu::hexagon

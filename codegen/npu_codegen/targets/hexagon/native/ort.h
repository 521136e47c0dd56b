// The little of ONNX Runtime's C API that the driver uses. Its wheel has no header, so a function
// is known by its place in the table `OrtApi`, to which later versions only add.
#pragma once

#include <memory>

#include "os.h"

namespace npu::hexagon::ort {

constexpr uint32_t kVersion = 24;  // ONNX Runtime 1.24, the first that the provider works with

struct Status;
struct Env;
struct Options;
struct Session;
struct Value;
struct MemoryInfo;
struct ProviderDevice;
struct Hardware;
struct Pairs;

#ifdef _WIN32
using Path = std::wstring;
inline Path path_of(const std::string& text) { return os::widened(text); }
#else
using Path = std::string;
inline Path path_of(const std::string& text) { return text; }
#endif

using Text = const char*;
using PathText = const Path::value_type*;
using Logger = void (*)(void* closure, int severity, Text category, Text id, Text place, Text line);

constexpr int kLogErrors = 3, kNoRewrites = 0, kCpu = 0, kNpu = 2;

// What `OrtGetApiBase` points to.
struct Base {
  void* const* (*table_for)(uint32_t version);
  Text (*release_name)();
};

inline void* const* table;

template <int kPlace, class Result, class... Arguments>
struct Function {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[kPlace])(arguments...);
  }
};

constexpr Function<2, Text, Status*> GetErrorMessage;
constexpr Function<93, void, Status*> ReleaseStatus;

// One that returns a status, which is thrown.
template <int kPlace, class... Arguments>
struct Checked {
  void operator()(Arguments... arguments) const {
    const auto release = [](Status* status) { ReleaseStatus(status); };
    const std::unique_ptr<Status, decltype(release)> status(
        Function<kPlace, Status*, Arguments...>()(arguments...), release);
    if (status) fail(NPU_DEVICE_ERROR, GetErrorMessage(status.get()));
  }
};

constexpr Checked<3, int, Text, Env**> CreateEnv;
constexpr Checked<6, Env*> DisableTelemetryEvents;
constexpr Checked<8, Env*, const void*, size_t, Options*, Session**> CreateSessionFromArray;
constexpr Checked<9, Session*, void*, const Text*, Value* const*, size_t, const Text*, size_t,
                  Value**>
    Run;
constexpr Checked<10, Options**> CreateSessionOptions;
constexpr Checked<22, Options*, int> SetSessionLogSeverityLevel;
constexpr Checked<23, Options*, int> SetSessionGraphOptimizationLevel;
constexpr Checked<24, Options*, int> SetIntraOpNumThreads;
constexpr Checked<49, MemoryInfo*, void*, size_t, const i64*, size_t, int, Value**>
    CreateTensorWithDataAsOrtValue;
constexpr Checked<69, int, int, MemoryInfo**> CreateCpuMemoryInfo;
constexpr Function<95, void, Session*> ReleaseSession;
constexpr Function<96, void, Value*> ReleaseValue;
constexpr Function<100, void, Options*> ReleaseSessionOptions;
constexpr Checked<130, Options*, Text, Text> AddSessionConfigEntry;
constexpr Checked<266, Options*, Logger, void*> SetUserLoggingFunction;
constexpr Checked<279, Options*, const PathText*, const void* const*, const size_t*, size_t>
    AddExternalInitializersFromFilesInMemory;
constexpr Function<297, Text, const Pairs*, Text> GetKeyValue;
constexpr Checked<301, Env*, Text, PathText> RegisterExecutionProviderLibrary;
constexpr Checked<303, Env*, const ProviderDevice* const**, size_t*> GetEpDevices;
constexpr Checked<304, Options*, Env*, const ProviderDevice* const*, size_t, const Text*,
                  const Text*, size_t>
    SessionOptionsAppendExecutionProvider_V2;
constexpr Function<307, int, const Hardware*> HardwareDevice_Type;
constexpr Function<310, uint32_t, const Hardware*> HardwareDevice_DeviceId;
constexpr Function<312, Text, const ProviderDevice*> EpDevice_EpName;
constexpr Function<314, const Pairs*, const ProviderDevice*> EpDevice_EpMetadata;
constexpr Function<316, const Hardware*, const ProviderDevice*> EpDevice_Device;

struct Release {
  void operator()(Options* options) const { ReleaseSessionOptions(options); }
  void operator()(Session* session) const { ReleaseSession(session); }
  void operator()(Value* value) const { ReleaseValue(value); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

}  // namespace npu::hexagon::ort

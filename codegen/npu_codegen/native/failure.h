// Errors are thrown inside the library, and become a status and a message at its edges.
#pragma once

#include <cstdio>
#include <new>
#include <string>
#include <type_traits>

#include "driver.h"

namespace npu {

using i64 = int64_t;

struct Failure {
  NpuStatus status;
  std::string message;
};

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

template <class... Parts>
[[noreturn]] void fail(NpuStatus status, const Parts&... parts) {
  Failure failure{status, {}};
  (append(failure.message, parts), ...);
  throw failure;
}

inline void check(NpuStatus status, const NpuProblem& problem) {
  if (status != NPU_OK) fail(status, problem.message);
}

template <class Work>
NpuStatus guarded(NpuProblem& problem, Work work) noexcept {
  const auto report = [&](NpuStatus status, const char* message) {
    std::snprintf(problem.message, sizeof problem.message, "%s", message);
    return status;
  };
  try {
    work();
    return NPU_OK;
  } catch (const Failure& failure) {
    return report(failure.status, failure.message.c_str());
  } catch (const std::bad_alloc&) {
    return report(NPU_NO_MEMORY, "there is no memory left");
  } catch (const std::exception& error) {
    return report(NPU_DEVICE_ERROR, error.what());
  } catch (...) {
    return report(NPU_DEVICE_ERROR, "an exception of an unknown type was thrown");
  }
}

}  // namespace npu

#include "deployed.h"

#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "cann.h"
#include "os.h"

namespace npu::ascend {
namespace {

constexpr int kAlreadyInitialized = 100002;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string find_root(const Deployed& deployed) {
  std::vector<std::string> roots;
  for (const char* name : deployed.variables)
    if (!variable(name).empty()) roots.push_back(variable(name));
  if (roots.empty()) {
    for (const char* root : deployed.usual_roots)
      roots.push_back(*root == '~' ? variable("HOME") + (root + 1) : root);
    if (!std::count(roots.begin(), roots.end(), deployed.built_root))
      roots.insert(roots.begin(), deployed.built_root);
  }
  std::string tried;
  for (const std::string& root : roots) {
    if (access((root + "/" + deployed.libraries[0]).c_str(), F_OK) == 0) return root;
    tried += (tried.empty() ? "" : " or ") + root;
  }
  fail(NPU_DEVICE_ERROR, "CANN's ", deployed.libraries[0], " is not in ", tried, "; ",
       deployed.remedy);
}

std::vector<std::string> matching(const std::string& root, const char* pattern) {
  std::string escaped;
  for (char each : root) escaped += each == '/' ? std::string("/") : std::string("\\") + each;
  glob_t found = {};
  glob((escaped + "/" + pattern).c_str(), 0, nullptr, &found);
  const std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

std::vector<void*> load_libraries(const Deployed& deployed) {
  const std::string root = find_root(deployed);
  std::vector<void*> libraries;
  for (const char* pattern : deployed.libraries) {
    const std::vector<std::string> paths = matching(root, pattern);
    if (paths.empty())
      fail(NPU_DEVICE_ERROR, "CANN in ", root, " has no ", pattern, "; ", deployed.remedy);
    try {
      for (const std::string& path : paths) libraries.push_back(os::load_library(path));
    } catch (const Failure& failure) {
      fail(failure.status, failure.message, "; ", deployed.remedy);
    }
  }
  return libraries;
}

void require_chip(const Deployed& deployed, const std::string& chip) {
  if (chip == deployed.chip) return;
  const bool is_known = std::count(deployed.chips.begin(), deployed.chips.end(), chip);
  fail(NPU_DEVICE_ERROR, "the model was built for the chip ", deployed.chip, ", but this is ", chip,
       is_known ? ". Build it again with -DNPU_SOC=" + chip : ", on which it can't run");
}

// On the first visible card. ACL is never stopped, since the app or another model may use it.
aclrtContext start_acl(const Deployed& deployed, const std::vector<void*>& libraries) {
  Cann acl;  // the driver's own is for whoever has the turn
  acl.libraries = libraries;
  acl.bind();
#define NPU_FOUND(name) reinterpret_cast<decltype(&::name)>(acl.find(#name))
  const int status = NPU_FOUND(aclInit)(nullptr);
  if (status != kAlreadyInitialized) acl.check("aclInit", status);
  uint32_t count = 0;
  acl.check("aclrtGetDeviceCount", NPU_FOUND(aclrtGetDeviceCount)(&count));
  if (!count) acl.fail("CANN finds no Ascend device; check the driver with `npu-smi info`");
  aclrtContext context = nullptr;
  {
    const KeptContext kept(acl);
    acl.check("aclrtSetDevice", NPU_FOUND(aclrtSetDevice)(0));
    acl.check("aclrtGetCurrentContext", acl.aclrtGetCurrentContext(&context));
    const char* chip = NPU_FOUND(aclrtGetSocName)();
    require_chip(deployed, chip ? chip : "unknown");
  }
  acl.require_no_failure();
  return context;
}

NpuStatus start(const NpuSetup* given, void** device, NpuProblem* problem) {
  return guarded(*problem, [&] {
    static std::mutex starting;
    const std::lock_guard<std::mutex> lock(starting);
    const Deployed& deployed = *static_cast<const Deployed*>(given->programs);
    const std::vector<void*> libraries = load_libraries(deployed);
    const Programs programs{deployed.described,
                            deployed.digests,
                            {libraries.data(), i64(libraries.size())},
                            start_acl(deployed, libraries),
                            deployed.blocks,
                            nullptr};
    NpuSetup setup = *given;
    setup.programs = &programs;
    check(kDriver.open(&setup, device, problem), *problem);
  });
}

}  // namespace

Linked link(const Deployed& deployed) {
  static const NpuDriver driver = [] {
    NpuDriver starting = kDriver;
    starting.open = start;
    return starting;
  }();
  return {&driver, &deployed};
}

}  // namespace npu::ascend

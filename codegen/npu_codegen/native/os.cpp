#include "os.h"

#include <cstdlib>
#include <memory>
#include <thread>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#endif

namespace npu::os {
namespace {

constexpr size_t kStackBytes = 8 << 20;  // musl's default is too small for the kernels

struct Start {
  void (*body)(void*);
  void* closure;
};

[[noreturn]] void unreadable(const std::string& path, const std::string& why) {
  fail(NPU_BAD_WEIGHTS, "can't read the weight file ", path, ": ", why);
}

}  // namespace

#ifdef _WIN32

std::wstring widened(const std::string& text) {
  std::wstring wide(text.size() + 1, 0);
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), int(text.size()), wide.data(),
                                  int(wide.size())));
  return wide;
}

static std::string narrowed(const std::wstring& wide) {
  std::string text(3 * wide.size() + 1, 0);
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), int(wide.size()), text.data(),
                                  int(text.size()), nullptr, nullptr));
  return text;
}

static std::string last_error() { return "Windows error " + std::to_string(GetLastError()); }

MappedFile map_file(const std::string& path) {
  const HANDLE file = CreateFileW(widened(path).c_str(), GENERIC_READ, FILE_SHARE_READ, nullptr,
                                  OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (file == INVALID_HANDLE_VALUE) unreadable(path, last_error());
  LARGE_INTEGER size = {};
  GetFileSizeEx(file, &size);
  const HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
  const void* data = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : nullptr;
  const std::string why = last_error();
  if (mapping) CloseHandle(mapping);
  if (!data) CloseHandle(file);
  if (!data && size.QuadPart) unreadable(path, why);
  return {{data, size.QuadPart}, reinterpret_cast<intptr_t>(file), 0};
}

void unmap_file(const MappedFile& file) {
  if (!file.data) return;
  UnmapViewOfFile(file.data);
  CloseHandle(reinterpret_cast<HANDLE>(file.handle));
}

bool has_changed(const MappedFile&) { return false; }  // the open handle keeps writers out

void page_out(const void* start, i64 bytes) { VirtualUnlock(const_cast<void*>(start), bytes); }

std::string absolute(const std::string& path) {
  std::wstring whole(32768, 0);
  whole.resize(GetFullPathNameW(widened(path).c_str(), DWORD(whole.size()), whole.data(), nullptr));
  return whole.empty() ? path : narrowed(whole);
}

std::string make_folder(const std::string& path) {
  const std::wstring whole = widened(absolute(path));
  CreateDirectoryW(whole.c_str(), nullptr);
  const std::string why = last_error();
  const DWORD kind = GetFileAttributesW(whole.c_str());
  if (kind == INVALID_FILE_ATTRIBUTES || !(kind & FILE_ATTRIBUTE_DIRECTORY))
    fail(NPU_BAD_ARGUMENT, "can't make the folder ", path, ": ", why);
  return narrowed(whole);
}

static FILE* open_at_end(const std::string& path) { return _wfopen(widened(path).c_str(), L"ab"); }

void rename_file(const std::string& from, const std::string& to) {
  MoveFileExW(widened(from).c_str(), widened(to).c_str(), MOVEFILE_REPLACE_EXISTING);
}

void remove_file(const std::string& path) { DeleteFileW(widened(path).c_str()); }

static void set_variable(const char* name, const char* value) { _putenv_s(name, value); }

i64 process_id() { return GetCurrentProcessId(); }

void* allocate(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void release(void* memory, size_t) { VirtualFree(memory, 0, MEM_RELEASE); }

int cpu_count() { return int(std::thread::hardware_concurrency()); }

static DWORD WINAPI enter(void* given) {
  const std::unique_ptr<Start> start(static_cast<Start*>(given));
  start->body(start->closure);
  return 0;
}

void* start_thread(void (*body)(void*), void* closure) {
  std::unique_ptr<Start> start(new Start{body, closure});
  const HANDLE thread = CreateThread(nullptr, kStackBytes, enter, start.get(),
                                     STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
  if (!thread) fail(NPU_NO_MEMORY, "can't start a thread: ", last_error());
  start.release();
  return thread;
}

void join_thread(void* thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static std::string path_of(HMODULE module) {
  std::wstring wide(32768, 0);
  wide.resize(GetModuleFileNameW(module, wide.data(), DWORD(wide.size())));
  return narrowed(wide);
}

std::string own_path() {
  HMODULE module = nullptr;
  GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      reinterpret_cast<LPCWSTR>(&own_path), &module);
  return path_of(module);
}

std::string loaded_library(const char* name, const char* symbol) {
  const HMODULE module = GetModuleHandleW(widened(name).c_str());
  return module && GetProcAddress(module, symbol) ? path_of(module) : "";
}

ProcessLock::ProcessLock() {
  const std::wstring name = L"Local\\npu-" + std::to_wstring(process_id());
  const HANDLE mutex = CreateMutexW(nullptr, FALSE, name.c_str());
  if (mutex) WaitForSingleObject(mutex, INFINITE);
  handle_ = reinterpret_cast<intptr_t>(mutex);
}

ProcessLock::~ProcessLock() {
  if (!handle_) return;
  ReleaseMutex(reinterpret_cast<HANDLE>(handle_));
  CloseHandle(reinterpret_cast<HANDLE>(handle_));
}

void* load_library(const std::string& path) {
  const HMODULE library = LoadLibraryW(widened(path).c_str());
  if (!library) fail(NPU_DEVICE_ERROR, "can't load ", path, ": ", last_error());
  return library;
}

static void* symbol_in(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

#else

static i64 written_at(const struct stat& status) {
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return i64(uint64_t(time.tv_sec) * 1000000000 + time.tv_nsec);
}

MappedFile map_file(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for ever.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) unreadable(path, std::strerror(errno));
  struct stat status;
  const bool is_file = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const size_t bytes = is_file ? status.st_size : 0;
  const void* data = bytes ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int error = errno;
  if (!data || data == MAP_FAILED) close(file);
  if (!is_file) unreadable(path, "it is not a file");
  if (data == MAP_FAILED) unreadable(path, std::strerror(error));
  return {{data, i64(bytes)}, file, written_at(status)};
}

void unmap_file(const MappedFile& file) {
  if (!file.data) return;
  munmap(const_cast<void*>(file.data), file.bytes);
  close(int(file.handle));
}

bool has_changed(const MappedFile& file) {
  struct stat status;
  if (!file.data || fstat(int(file.handle), &status)) return false;
  return status.st_size != file.bytes || written_at(status) != file.written_at;
}

void page_out(const void* start, i64 bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = (uintptr_t(start) + page - 1) / page * page;
  const uintptr_t end = (uintptr_t(start) + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

std::string absolute(const std::string& path) {
  const std::unique_ptr<char, void (*)(void*)> whole(realpath(path.c_str(), nullptr), std::free);
  return whole ? whole.get() : path;
}

std::string make_folder(const std::string& path) {
  struct stat status;
  const bool is_there = mkdir(path.c_str(), 0700) == 0 || errno == EEXIST;  // it will hold weights
  if (is_there && stat((path + "/").c_str(), &status) == 0) return absolute(path);
  const char* const why = std::strerror(errno);
  fail(NPU_BAD_ARGUMENT, "can't make the folder ", path, ": ", why);
}

static FILE* open_at_end(const std::string& path) { return std::fopen(path.c_str(), "abe"); }

void rename_file(const std::string& from, const std::string& to) {
  std::rename(from.c_str(), to.c_str());
}

void remove_file(const std::string& path) { unlink(path.c_str()); }

static void set_variable(const char* name, const char* value) { setenv(name, value, 0); }

i64 process_id() { return getpid(); }

void* allocate(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void release(void* memory, size_t bytes) { munmap(memory, bytes); }

int cpu_count() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return int(std::thread::hardware_concurrency());
}

static void* enter(void* given) {
  const std::unique_ptr<Start> start(static_cast<Start*>(given));
  start->body(start->closure);
  return nullptr;
}

void* start_thread(void (*body)(void*), void* closure) {
  std::unique_ptr<Start> start(new Start{body, closure});
  auto thread = std::make_unique<pthread_t>();
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const int error = pthread_create(thread.get(), &attributes, enter, start.get());
  pthread_attr_destroy(&attributes);
  if (error) fail(NPU_NO_MEMORY, "can't start a thread: ", std::strerror(error));
  start.release();
  return thread.release();
}

void join_thread(void* thread) {
  const std::unique_ptr<pthread_t> owned(static_cast<pthread_t*>(thread));
  pthread_join(*owned, nullptr);
}

std::string own_path() {
  Dl_info info;
  const bool found = dladdr(reinterpret_cast<void*>(&own_path), &info) && info.dli_fname;
  // A program that was found through PATH has only a name, and one linked statically has none.
  const char* name = found && std::strchr(info.dli_fname, '/') ? info.dli_fname : "/proc/self/exe";
  const std::unique_ptr<char, void (*)(void*)> path(realpath(name, nullptr), std::free);
  return path ? path.get() : "";
}

void* load_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(NPU_DEVICE_ERROR, "can't load ", path, ": ", dlerror());
  return library;
}

std::string loaded_library(const char* name, const char* symbol) {
  void* const library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);  // and now it stays loaded
  void* const address = library ? dlsym(library, symbol) : nullptr;
  Dl_info info;
  return address && dladdr(address, &info) ? info.dli_fname : "";
}

// Libraries share no variable, but they do share this folder. Without it, nothing is locked.
ProcessLock::ProcessLock() : handle_(open("/proc/self", O_RDONLY | O_CLOEXEC)) {
  while (handle_ >= 0 && flock(int(handle_), LOCK_EX) && errno == EINTR) continue;
}

ProcessLock::~ProcessLock() {
  if (handle_ < 0) return;
  flock(int(handle_), LOCK_UN);  // a fork may have a copy of the descriptor
  close(int(handle_));
}

static void* symbol_in(void* library, const char* name) { return dlsym(library, name); }

#endif

bool append_to_file(const std::string& path, const std::string& bytes) {
  FILE* const file = open_at_end(path);
  if (!file) return false;
  const bool is_written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  return std::fclose(file) == 0 && is_written;
}

std::string default_variable(const char* name, const char* value) {
  if (const char* set = std::getenv(name)) return set;
  set_variable(name, value);
  return value;
}

void* find_symbol(void* library, const char* name) {
  void* address = symbol_in(library, name);
  if (!address) fail(NPU_DEVICE_ERROR, "a library lacks the function ", name);
  return address;
}

}  // namespace npu::os

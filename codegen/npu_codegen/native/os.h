// All that is asked of the operating system. Paths are UTF-8. A failure is thrown.
#pragma once

#include "failure.h"

namespace npu::os {

struct MappedFile : NpuBlob {
  intptr_t handle;
  i64 written_at;
};
MappedFile map_file(const std::string& path);
void unmap_file(const MappedFile& file);
// Whether the file has been written to since it was mapped, which the mapping would show.
bool has_changed(const MappedFile& file);
// Says that these bytes of a mapped file won't be read again soon.
void page_out(const void* start, i64 bytes);

std::string absolute(const std::string& path);  // or `path`, if that fails
// It may be there already. The result is its absolute path.
std::string make_folder(const std::string& path);
// These three throw nothing if they fail.
bool append_to_file(const std::string& path, const std::string& bytes);
void rename_file(const std::string& from, const std::string& to);
void remove_file(const std::string& path);

// Sets a variable of the environment unless it is set, and gives its value.
std::string default_variable(const char* name, const char* value);
i64 process_id();
#ifdef _WIN32
std::wstring widened(const std::string& text);
#endif

// Zeros, which take no memory until they are written to; or null.
void* allocate(size_t bytes);
void release(void* memory, size_t bytes);

int cpu_count();
void* start_thread(void (*body)(void* closure), void* closure);
void join_thread(void* thread);

std::string own_path();  // of the library or the program that this code is in
// The library is never unloaded, since it may have left threads behind.
void* load_library(const std::string& path);
// The path of the library that the process has loaded under this name and that has this symbol; or
// "".
std::string loaded_library(const char* name, const char* symbol);
void* find_symbol(void* library, const char* name);

// Held by one thread of the process at a time, whichever model's library that is in.
class ProcessLock {
 public:
  ProcessLock();
  ProcessLock(const ProcessLock&) = delete;
  ~ProcessLock();

 private:
  intptr_t handle_;
};

}  // namespace npu::os

# The kernels are built once for each kind of CPU, and the library chooses when a model is opened.
# The lines above have set the sources and the options.
set(NPU_CPU_BUILDS "" CACHE STRING
  "On x86-64, a list from avx512vnni, avx512, avx2 and baseline. Empty for all that are of use")

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" NPU_IS_X86_64)

# deployed.cpp checks the CPU for the same instructions.
set(options_baseline "")
set(options_avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
set(options_avx512 ${options_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512cd
  -mprefer-vector-width=512)
set(options_avx512vnni ${options_avx512} -mavx512vnni)

set(known avx512vnni avx512 avx2 baseline)  # the best first
set(builds ${known})
if(NOT NPU_IS_X86_64)
  set(builds baseline)
elseif(NPU_CPU_BUILDS)
  string(TOLOWER "${NPU_CPU_BUILDS}" builds)
  string(REGEX MATCHALL "[^;, ]+" builds "${builds}")
elseif(NOT "host/kernels/packed_integer.cpp" IN_LIST native_sources)
  list(REMOVE_ITEM builds avx512vnni)
endif()
foreach(build IN LISTS builds)
  if(NOT build IN_LIST known)
    message(FATAL_ERROR "NPU_CPU_BUILDS has '${build}', which is none of: ${known}")
  endif()
endforeach()

set(listed "")
foreach(build IN LISTS known)
  if(NOT build IN_LIST builds)
    continue()
  endif()
  set(kernels ${NPU_LIBRARY}_${build})
  add_library(${kernels} OBJECT ${native_sources} ${generated_sources})
  npu_configure(${kernels})
  target_include_directories(${kernels} PRIVATE host host/kernels)
  # They are optimised in a debug build too, where they would be too slow to use.
  target_compile_options(${kernels} PRIVATE ${kernel_options} ${options_${build}})
  target_sources(${NPU_LIBRARY} PRIVATE $<TARGET_OBJECTS:${kernels}>)
  string(APPEND listed "NPU_BUILD(${build})\n")
endforeach()
set_source_files_properties(${native_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
file(GENERATE OUTPUT host/builds.inc CONTENT "${listed}")

set(driver_sources host/deployed.cpp host/host_driver.cpp host/programs.cpp)
target_sources(${NPU_LIBRARY} PRIVATE ${driver_sources})
set_source_files_properties(${driver_sources} PROPERTIES COMPILE_DEFINITIONS NPU_DEPLOYED
  INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/host/kernels;${CMAKE_CURRENT_BINARY_DIR}/host")

# A custom kernel is a library of its own, so that its names can't clash with another's.
foreach(custom IN LISTS custom_kernels)
  set(kernel ${NPU_LIBRARY}_${custom})
  add_library(${kernel} SHARED host/custom/${custom}.cpp host/custom/${custom}_address.cpp)
  set_target_properties(${kernel} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${kernel} PRIVATE -O2 -fno-fast-math)
  target_include_directories(${kernel} PRIVATE host/custom)
  if(NOT APPLE AND NOT WIN32)
    target_link_options(${kernel} PRIVATE LINKER:-Bsymbolic)
  endif()
  target_link_libraries(${NPU_LIBRARY} PRIVATE ${kernel})
endforeach()
set_target_properties(${NPU_LIBRARY} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)

# The library and npu_run. CMakeLists.txt has set NPU_NAME and NPU_DEVICES.
option(NPU_STATIC "Build deployed models as static libraries" OFF)
set(NPU_LIBRARY npu_${NPU_NAME})
if(TARGET ${NPU_LIBRARY})
  message(FATAL_ERROR "Two deployed models are named ${NPU_NAME}. Deploy one with another --name.")
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "A deployed model needs g++ or clang++, with their own style of options.")
endif()
if(CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "A deployed model needs a 64-bit, little-endian CPU.")
endif()
find_package(Threads REQUIRED)

# For each target that holds some of the model's code. All of that is in the namespace `npu`, which
# gets the name of the target, so that nothing clashes with another model's.
function(npu_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_definitions(${target} PRIVATE npu=${target})
  target_include_directories(${target} PRIVATE runtime)
  # An app's own options must not change what NaN means, or turn off the library's error handling.
  target_compile_options(${target} PRIVATE -fno-fast-math -ffp-contract=off -fexceptions
    -Wno-error -ffunction-sections -fdata-sections $<$<CONFIG:>:-O1>)
endfunction()

if(NPU_STATIC)
  add_library(${NPU_LIBRARY} STATIC)
else()
  add_library(${NPU_LIBRARY} SHARED)
  target_compile_definitions(${NPU_LIBRARY} PRIVATE NPU_SHARED)
  if(APPLE)
    target_link_options(${NPU_LIBRARY} PRIVATE LINKER:-dead_strip)
  else()
    target_link_options(${NPU_LIBRARY} PRIVATE LINKER:--gc-sections)
  endif()
endif()
add_library(npu::${NPU_NAME} ALIAS ${NPU_LIBRARY})
npu_configure(${NPU_LIBRARY})
target_sources(${NPU_LIBRARY} PRIVATE model.cpp runtime/runtime.cpp runtime/os.cpp runtime/weight_sum.cpp)
set_source_files_properties(runtime/weight_sum.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_include_directories(${NPU_LIBRARY} PUBLIC include)
target_link_libraries(${NPU_LIBRARY} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# An app reads this with get_target_property.
set(NPU_WEIGHTS "${CMAKE_CURRENT_SOURCE_DIR}/${NPU_NAME}.weights")
set_target_properties(${NPU_LIBRARY} PROPERTIES NPU_WEIGHTS "${NPU_WEIGHTS}")

foreach(device IN LISTS NPU_DEVICES)
  include(${device}/device.cmake)
endforeach()

# Inside another project, these are built only when they are asked for.
if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(when EXCLUDE_FROM_ALL)
else()
  set(when "")
endif()
add_executable(${NPU_LIBRARY}.run ${when} runtime/npu_run.cpp)
add_executable(${NPU_LIBRARY}.example EXCLUDE_FROM_ALL example.cpp)
set_target_properties(${NPU_LIBRARY}.run PROPERTIES OUTPUT_NAME npu_run)
set_target_properties(${NPU_LIBRARY}.example PROPERTIES OUTPUT_NAME example)
foreach(program IN ITEMS ${NPU_LIBRARY}.run ${NPU_LIBRARY}.example)
  set_target_properties(${program} PROPERTIES CXX_STANDARD 17 BUILD_RPATH_USE_ORIGIN ON)
  target_link_libraries(${program} PRIVATE ${NPU_LIBRARY})
endforeach()
file(GENERATE OUTPUT weights_path.inc CONTENT "R\"npu(${NPU_WEIGHTS})npu\"\n")
target_include_directories(${NPU_LIBRARY}.run PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(${NPU_LIBRARY}.run PRIVATE NPU_API=${NPU_LIBRARY}_api)

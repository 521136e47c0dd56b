# The kernels are finished here, with this machine's CANN. The lines above have listed them.
set(NPU_CANN "" CACHE PATH "CANN's folder. Empty for the one that its set_env.sh names")
set(NPU_SOC "" CACHE STRING "The Ascend chip to build for. Empty for the one of the export")

set(roots "${NPU_CANN}")
if(NOT roots)
  foreach(variable IN LISTS cann_variables)
    list(APPEND roots $ENV{${variable}})
  endforeach()
endif()
if(NOT roots)
  string(REPLACE "~" "$ENV{HOME}" roots "${cann_roots}")
endif()
set(cann "")
foreach(root IN LISTS roots)
  if(NOT cann AND EXISTS "${root}/include/acl/acl.h")
    get_filename_component(cann "${root}" ABSOLUTE)
  endif()
endforeach()
if(NOT cann)
  list(JOIN roots " or " roots)
  message(FATAL_ERROR "CANN's include/acl/acl.h is not in ${roots}. Install CANN's toolkit, and "
    "source its set_env.sh or set NPU_CANN.")
endif()

if(NOT NPU_SOC STREQUAL "")
  string(TOUPPER "${NPU_SOC}" chip)
  string(REGEX REPLACE "ASCEND|[ \t]" "" chip "${chip}")
  set(chip "Ascend${chip}")
endif()
list(FIND chips "${chip}" at)
if(at LESS 0)
  list(JOIN chips ", " chips)
  message(FATAL_ERROR "NPU_SOC is '${NPU_SOC}', which is none of: ${chips}")
endif()
list(GET chip_blocks ${at} blocks)
list(GET chip_targets ${at} chip_target)

set(made "${CMAKE_CURRENT_BINARY_DIR}/ascend")
file(GENERATE OUTPUT "${made}/configured.h" CONTENT
  "#define NPU_CANN R\"npu(${cann})npu\"\n#define NPU_SOC \"${chip}\"\n#define NPU_BLOCKS ${blocks}\n")

set(binaries "")
if(mlir_kernels)
  list(TRANSFORM cann_folders PREPEND "${cann}/")
  find_program(NPU_KERNEL_COMPILER bishengir-compile HINTS ${cann_folders} NO_CMAKE_FIND_ROOT_PATH)
  if(NOT EXISTS "${NPU_KERNEL_COMPILER}")
    message(FATAL_ERROR "Huawei's bishengir-compile is not in ${cann} or on PATH. Install a CANN "
      "that has it, or set NPU_KERNEL_COMPILER to its path.")
  endif()
  list(APPEND compiler_flags --target=${chip_target} --block-dim=${blocks})
  # This file changes only with its text, and then every kernel is built again.
  set(settings "")
  foreach(name IN ITEMS NPU_KERNEL_COMPILER cann_folders compiler_flags store_once smaller_tiles)
    string(APPEND settings "set(${name} [==[${${name}}]==])\n")
  endforeach()
  file(GENERATE OUTPUT "${made}/settings.cmake" CONTENT "${settings}")
endif()
foreach(name IN LISTS mlir_kernels)
  set(here "${CMAKE_CURRENT_SOURCE_DIR}/ascend")
  add_custom_command(OUTPUT "${made}/${name}.inc" VERBATIM COMMENT "Building the kernel ${name}"
    COMMAND "${CMAKE_COMMAND}" -Dname=${name} "-Dmade=${made}" -P "${here}/kernel.cmake"
    DEPENDS "${here}/kernels/${name}.mlir" "${here}/kernel.cmake" "${made}/settings.cmake"
      "${NPU_KERNEL_COMPILER}")
  list(APPEND binaries "${made}/${name}.inc")
endforeach()

# CANN's libraries are loaded by `open`, so that an app starts where they are missing.
set(driver_sources ascend/ascend_driver.cpp ascend/deployed.cpp ascend/programs.cpp)
target_sources(${NPU_LIBRARY} PRIVATE ${driver_sources} ${binaries})
set_source_files_properties(${driver_sources} PROPERTIES
  INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/ascend;${made};${cann}/include")

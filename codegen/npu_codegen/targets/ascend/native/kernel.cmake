# Builds the kernel `name`, as `_devices/ascend/kernels.py` does, into bytes for programs.cpp.
cmake_minimum_required(VERSION 3.18)
include("${made}/settings.cmake")
set(folder "${made}/${name}")
file(REMOVE_RECURSE "${folder}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/kernels/${name}.mlir" "${folder}/kernel.mlir" COPYONLY)
list(JOIN cann_folders ":" path)
set(ENV{PATH} "${path}:$ENV{PATH}")
set(ENV{TMPDIR} "${folder}")

macro(compile)
  execute_process(
    COMMAND "${NPU_KERNEL_COMPILER}" kernel.mlir -o kernel ${compiler_flags} ${store_once} ${ARGN}
    WORKING_DIRECTORY "${folder}" RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
endmacro()

compile()
if(errors MATCHES "Unknown command line argument")
  set(store_once "")
  compile()
endif()
foreach(flag IN LISTS smaller_tiles)
  if(NOT status EQUAL 0 AND errors MATCHES "ub overflow")
    compile(${flag})
  endif()
endforeach()

foreach(binary IN ITEMS "${folder}/kernel.o" "${folder}/kernel")
  if(status EQUAL 0 AND EXISTS "${binary}")
    file(READ "${binary}" digits HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
    file(WRITE "${made}/${name}.inc" "\"${escaped}\"\n")
    file(REMOVE_RECURSE "${folder}")
    return()
  endif()
endforeach()
message(FATAL_ERROR "${NPU_KERNEL_COMPILER} rejects the kernel ${name}. Export the model again "
  "where this CANN is installed, and aclnn ops will run what it rejects. It said:\n${errors}")

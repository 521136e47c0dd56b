# The vendor's libraries are loaded when a model is opened, so nothing is linked to them.
target_sources(${NPU_LIBRARY} PRIVATE hexagon/hexagon.cpp hexagon/elements.cpp)
# Every element of every call goes through it, so it is optimised in a debug build too.
set_source_files_properties(hexagon/elements.cpp PROPERTIES COMPILE_OPTIONS -O2)

# An app reads this with get_target_property.
set(libraries "${CMAKE_CURRENT_SOURCE_DIR}/hexagon/lib")
set_target_properties(${NPU_LIBRARY} PROPERTIES NPU_HEXAGON_LIBRARIES "${libraries}")

# The loader's own message for another CPU's library is that the file doesn't exist.
if(EXISTS "${libraries}/libonnxruntime.so")
  include(CheckCXXSymbolExists)
  check_cxx_symbol_exists(__x86_64__ "" NPU_IS_X86_64)
  file(READ "${libraries}/libonnxruntime.so" elf_machine OFFSET 18 LIMIT 1 HEX)
  if((NPU_IS_X86_64 AND NOT elf_machine STREQUAL "3e") OR
     (NOT NPU_IS_X86_64 AND elf_machine STREQUAL "3e"))
    message(FATAL_ERROR "The libraries in ${libraries} are for another CPU than this build. "
      "Deploy again with --libraries and a folder that has the target's. README.md says how.")
  endif()
endif()

# cmake -S examples -B build -DMODEL=FOLDER, where `deploy` wrote FOLDER with the name `model`.
cmake_minimum_required(VERSION 3.18)
project(npu_examples CXX)
set(CMAKE_CXX_STANDARD 17)

set(MODEL "" CACHE PATH "A deployed model's folder")
if(NOT TARGET npu::model AND EXISTS "${MODEL}/include/npu_model.h")
  add_subdirectory("${MODEL}" model)
elseif(NOT TARGET npu::model)
  message(FATAL_ERROR "Set -DMODEL to a folder that `deploy --name model` wrote.")
endif()

foreach(example IN ITEMS classify generate)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE npu::model)
endforeach()

# Android's NDK has jni.h among its own headers.
if(NOT ANDROID AND NOT CMAKE_CROSSCOMPILING)
  find_package(JNI QUIET)
endif()
if(ANDROID OR JAVA_INCLUDE_PATH)
  add_library(npu_jni SHARED java/npu_jni.cpp)
  target_link_libraries(npu_jni PRIVATE npu::model)
  target_include_directories(npu_jni PRIVATE . ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
endif()

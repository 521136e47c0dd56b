# A deployed model with the examples, and the programs that deployed.py and deployed_checks.py run.
cmake_minimum_required(VERSION 3.18)
project(npu_checks CXX)
set(CMAKE_CXX_STANDARD 17)

add_subdirectory("${MODEL}" model)
add_subdirectory(../../examples examples)
find_package(Threads REQUIRED)

foreach(program IN ITEMS stress fuzz measure)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE "${MODEL}/runtime")
endforeach()
target_link_libraries(stress PRIVATE npu::model Threads::Threads)
target_link_libraries(fuzz PRIVATE npu::model)
target_link_libraries(measure PRIVATE ${CMAKE_DL_LIBS})

cmake_minimum_required(VERSION 3.18)
project(check LANGUAGES CXX)

include(../../csrc/kernels.cmake)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE kernels)

if(EMULATES_VNNI)
  target_compile_definitions(check PRIVATE EMULATES_VNNI)
  instruction_set(avxvnni ${AVX2} -include ${CMAKE_CURRENT_LIST_DIR}/emulated_vnni.h)
endif()

cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES CXX)

include(csrc/kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/bind_layers.cpp csrc/bind_floats.cpp)
target_link_libraries(_native PRIVATE kernels)

install(TARGETS _native LIBRARY DESTINATION octavo)

cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES CXX)

include(csrc/kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's runtime in a package of its own, the module needs only the stable ABI, so one wheel serves every Python.
nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend
  csrc/module.cpp csrc/bind_blocks.cpp csrc/bind_floats.cpp csrc/bind_layers.cpp)
target_link_libraries(_native PRIVATE kernels)

install(TARGETS _native LIBRARY DESTINATION octavo)

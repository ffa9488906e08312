cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/driver.cpp csrc/portable.cpp)
# Without trapping maths the compiler may vectorise comparisons; results are the same.
target_compile_options(_native PRIVATE -O3 -Wall -Wextra -Wno-psabi -fno-trapping-math)

# Only these files may use wider instructions; module.cpp calls them after asking the CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE csrc/avx2.cpp csrc/avx512.cpp csrc/avx512bf16.cpp)
  target_compile_definitions(_native PRIVATE OCTAVO_X86)
  set_source_files_properties(csrc/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512vl -mavx512vnni -mprefer-vector-width=512)
  set_source_files_properties(csrc/avx512.cpp PROPERTIES COMPILE_OPTIONS "${AVX512}")
  set_source_files_properties(csrc/avx512bf16.cpp PROPERTIES COMPILE_OPTIONS "${AVX512};-mavx512bf16")
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so Octavo's kernels will use one thread.")
endif()

install(TARGETS _native LIBRARY DESTINATION octavo)

# The kernels and their driver, which need no Python.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(OpenMP)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

set(CSRC ${CMAKE_CURRENT_LIST_DIR})
add_library(kernels STATIC ${CSRC}/blocks.cpp ${CSRC}/detect.cpp ${CSRC}/driver.cpp ${CSRC}/layers.cpp
  ${CSRC}/portable.cpp ${CSRC}/screening.cpp ${CSRC}/threads.cpp)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(kernels PUBLIC ${CSRC})
# Without trapping maths the compiler may vectorise comparisons; results are the same.
target_compile_options(kernels PRIVATE -O3 -fno-trapping-math -fopenmp-simd PUBLIC -Wall -Wextra -Wno-psabi)

# Only these files may use wider instructions, and they are called only after checking the CPU.
function(instruction_set name)
  target_sources(kernels PRIVATE ${CSRC}/${name}.cpp)
  set_source_files_properties(${CSRC}/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(kernels PRIVATE OCTAVO_X86)
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512vl -mprefer-vector-width=512)
  instruction_set(avx2 ${AVX2})
  instruction_set(avx512bw ${AVX512})
  instruction_set(avx512vnni ${AVX512} -mavx512vnni)
  instruction_set(avx512bf16 ${AVX512} -mavx512bf16)
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI)
  if(HAS_AVXVNNI)
    target_compile_definitions(kernels PRIVATE OCTAVO_AVXVNNI)
    instruction_set(avxvnni ${AVX2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(kernels PRIVATE OCTAVO_ARM)
  instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(kernels PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
else()
  message(WARNING "This compiler has no OpenMP, so Octavo's kernels will use one thread.")
endif()

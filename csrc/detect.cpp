// Detects the CPU's instruction sets. This file is compiled for the baseline one.
#include "driver.h"

#if defined(OCTAVO_X86)
#include <cpuid.h>
#elif defined(OCTAVO_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace octavo {

std::vector<std::pair<std::string, Kernel>> detect() {
    std::vector<std::pair<std::string, Kernel>> found = {{"portable", portable}};
    [[maybe_unused]] const auto add = [&](const char* name, Kernel kernel) -> Kernel& {
        return found.emplace(found.begin(), name, kernel)->second;
    };
#if defined(OCTAVO_X86)
    __builtin_cpu_init();
    // Every CPU with both of these has F16C, which older compilers cannot test for. Nor can they test for AVX-VNNI.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    add("avx2", avx2);
#ifdef OCTAVO_AVXVNNI
    if (unsigned eax, other; __get_cpuid_count(7, 1, &eax, &other, &other, &other) && eax >> 4 & 1) {
        Kernel& kernel = add("avxvnni", avx2);
        kernel.w8a8 = kernel.w8a8_asymmetric = avxvnni_w8a8, kernel.w8a16 = avxvnni_w8a16;
    }
#endif
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return found;
    add("avx512bw", avx512bw);
    if (!__builtin_cpu_supports("avx512vnni")) return found;
    Kernel& vnni = add("avx512", avx512bw);
    vnni.w8a8 = vnni.w8a8_asymmetric = avx512vnni_w8a8, vnni.w8a16 = avx512vnni_w8a16;
    if (__builtin_cpu_supports("avx512bf16")) add("avx512bf16", vnni).fp8 = avx512bf16_fp8;
#elif defined(OCTAVO_ARM) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add("neon", neon);
#elif defined(OCTAVO_ARM) && defined(__APPLE__)
    add("neon", neon);
#endif
    return found;
}

}  // namespace octavo

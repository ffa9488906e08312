// Included first, this swaps AVX-VNNI's two instructions for SIMDe's versions in AVX2.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>

#undef _mm256_dpbusd_epi32
#undef _mm256_dpwssd_epi32
#define _mm256_dpbusd_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_epi32 simde_mm256_dpwssd_epi32

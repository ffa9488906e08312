// The W8A8 and W8A16 matmuls with VNNI, for 256-bit and 512-bit vectors.
#pragma once

#include "x86.h"

namespace octavo {
namespace {

#ifdef __AVX512F__
inline Ints dot_bytes(Ints s, Ints w, Ints a) { return Ints(_mm512_dpbusd_epi32(__m512i(s), __m512i(w), __m512i(a))); }
inline Ints dot_words(Ints s, Ints w, Ints a) { return Ints(_mm512_dpwssd_epi32(__m512i(s), __m512i(w), __m512i(a))); }
#else
inline Ints dot_bytes(Ints s, Ints w, Ints a) { return Ints(_mm256_dpbusd_epi32(__m256i(s), __m256i(w), __m256i(a))); }
inline Ints dot_words(Ints s, Ints w, Ints a) { return Ints(_mm256_dpwssd_epi32(__m256i(s), __m256i(w), __m256i(a))); }
#endif

struct W8A8 : Bytes {
    using Sum = Ints;
    static constexpr int kSpan = 2048;
    static Sum dot(Sum sum, Ints w, Ints a) { return dot_bytes(sum, w, a); }
};

struct W8A16 : Widened<Int16> {
    static constexpr int kRows = 6;
    static Sum dot(Sum sum, Ints w, Ints a) { return dot_words(sum, w, a); }
};

}  // namespace
}  // namespace octavo

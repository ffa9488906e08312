// The baseline matmuls of every x86 kernel, for 256-bit and 512-bit vectors.
#pragma once

#include "tiles.h"

namespace octavo {
namespace {

using Shorts = Vector<int16_t, 2 * kLanes>;

#ifdef __AVX512F__
inline Ints words_of(const uint8_t* codes) { return Ints(_mm512_cvtepi8_epi16(load<__m256i>(codes))); }
inline Ints add_products(Ints sum, Ints w, Ints a) {
    return Ints(_mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(w), __m512i(a))));
}
inline Shorts pair_sums(Ints w, Ints a) { return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(a))); }
inline auto lanes_of(const uint8_t* codes) { return _mm256_cvtepi8_epi16(load<__m128i>(codes)); }
#else
inline Ints words_of(const uint8_t* codes) { return Ints(_mm256_cvtepi8_epi16(load<__m128i>(codes))); }
inline Ints add_products(Ints sum, Ints w, Ints a) {
    return Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(w), __m256i(a))));
}
inline Shorts pair_sums(Ints w, Ints a) { return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(a))); }
inline auto lanes_of(const uint8_t* codes) { return _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes))); }
#endif

// The instructions that multiply bytes need one operand to be unsigned.
struct Bytes : Plain {
    using Rounding = Int8;
    using Value = int8_t;
    static constexpr int kOffset = 128;
    static Ints decode(const uint8_t* codes) { return load<Ints>(codes) ^ int32_t(0x80808080u); }
};

// vpmaddubsw multiplies twice as many values as vpmaddwd, but its sums have only 16 bits. runs.h keeps them exact.
// On Zen 3 this is 1.25 times as fast as `Widened` for Gaussian rows, and 1.7 times for rows with outliers.
struct BytesInRuns : Bytes {
    using Sum = Shorts;
    static constexpr int kRun = 4, kSpan = 1024;
    static constexpr int kRows = kRegisters == 32 ? 6 : 5;
    static Sum dot(Sum sum, Ints w, Ints a) {
        sum += pair_sums(w, a);
        // Otherwise the compiler puts off the additions of a run, and runs out of registers for the products.
        asm("" : "+v"(sum));
        return sum;
    }
    static Ints total(Sum sum) { return add_products(Ints{}, Ints(sum), Ints{} + 0x10001); }
};

// Widened to 16 bits, every sum is exact. Asymmetric activations take this way, as most of their codes are far from 0.
template <class R>
struct Widened : Plain {
    using Rounding = R;
    using Value = int16_t;
    using Sum = Ints;
    static constexpr int kRows = kRegisters == 32 ? 6 : 5;  // the products need a register of their own
    static Ints decode(const uint8_t* codes) { return words_of(codes); }
    static Sum dot(Sum sum, Ints w, Ints a) { return add_products(sum, w, a); }
};

struct Fp8 : InFloats<Float8> {
    static constexpr float kGain = kHalfGain;
    static Ints decode(const uint8_t* codes) { return through_half(Vector<uint16_t, kLanes>(lanes_of(codes))); }
};

}  // namespace
}  // namespace octavo

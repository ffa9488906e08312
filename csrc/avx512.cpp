// AVX-512 with VNNI and BF16: Zen 4, Sapphire Rapids and later.
#include <immintrin.h>

#include "half.h"
#include "rounding.h"
#include "tiles.h"

namespace octavo {
namespace {

using Ints = Vector<int32_t, 16>;

struct Tiles : Plain {
    static constexpr int kRows = 6, kVectors = 4;
};

struct W8A8 : Tiles {
    using Rounding = Int8;
    using Value = int8_t;
    using Sum = Ints;
    // vpdpbusd wants one side unsigned.
    static constexpr int kOffset = 128, kSpan = 2048;
    static Ints decode(const uint8_t* codes) { return load<Ints>(codes) ^ int32_t(0x80808080u); }
    static Sum dot(Sum sum, Ints w, Ints a) { return Sum(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a))); }
};

struct W8A16 : Tiles {
    using Rounding = Int16;
    using Value = int16_t;
    using Sum = Ints;
    static Ints decode(const uint8_t* codes) { return Ints(_mm512_cvtepi8_epi16(load<__m256i>(codes))); }
    static Sum dot(Sum sum, Ints w, Ints a) { return Sum(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(a))); }
};

// Every E4M3 value is a bfloat16, so nothing is rounded twice.
struct Fp8 : Tiles {
    using Rounding = Float8;
    using Value = Bfloat16;
    using Sum = Vector<float, 16>;
    // Moving a code into a bfloat16's fields and setting the top exponent bit gives 256 times its value.
    static constexpr float kGain = 0x1p8f;
    static Ints decode(const uint8_t* codes) {
        // Subnormal codes 0 to 7 need other bits flipped, to give 0, 0.5, ... 3.5.
        static constexpr Vector<uint16_t, 32> kFlips = {0, 0x3f10, 0x3fa0, 0x3ff0, 0x4040, 0x4070, 0x4020, 0x4010};
        const __m512i code = _mm512_cvtepi8_epi16(load<__m256i>(codes));
        const __mmask32 subnormal = _mm512_testn_epi16_mask(code, _mm512_set1_epi16(0x78));
        const __m512i flips = _mm512_mask_permutexvar_epi16(_mm512_set1_epi16(0x4000), subnormal, code, __m512i(kFlips));
        return Ints((_mm512_slli_epi16(code, 4) & _mm512_set1_epi16(int16_t(0x87f0))) ^ flips);
    }
    static Sum dot(Sum sum, Ints w, Ints a) { return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)a); }
};

}  // namespace

const Kernel avx512 = {product<W8A8>(), product<W8A16>(), product<Fp8>(), half, round_group};

}  // namespace octavo

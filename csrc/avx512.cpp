// AVX-512 with VNNI: Cascade Lake, Zen 4 and later.
#include <immintrin.h>

#include "gptq.h"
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

struct Fp8 : Tiles {
    using Rounding = Float8;
    using Value = float;
    using Sum = Vector<float, 16>;
    // An E4M3 code moved into a float16's fields is its value over 256, subnormals included.
    static constexpr float kGain = 0x1p-8f;
    static Ints decode(const uint8_t* codes) {
        const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), 7);
        return Ints(_mm512_maskz_cvtph_ps(0xffff, _mm256_andnot_si256(_mm256_set1_epi16(0x4000), moved)));
    }
    static Sum dot(Sum sum, Ints w, Ints a) { return _mm512_fmadd_ps(__m512(w), __m512(a), sum); }
};

}  // namespace

const Kernel avx512 = {product<W8A8>(), product<W8A16>(), product<Fp8>(), half, round_group, solve_strip};

}  // namespace octavo

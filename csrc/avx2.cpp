// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "gptq.h"
#include "half.h"
#include "rounding.h"
#include "tiles.h"

namespace octavo {
namespace {

using Ints = Vector<int32_t, 8>;

// vpmaddubsw would be quicker for W8A8, but it saturates. Widened to 16 bits, every sum is exact.
template <class R>
struct Integer : Plain {
    using Rounding = R;
    using Value = int16_t;
    using Sum = Ints;
    static constexpr int kRows = 5, kVectors = 2;
    static Ints decode(const uint8_t* codes) { return Ints(_mm256_cvtepi8_epi16(load<__m128i>(codes))); }
    static Sum dot(Sum sum, Ints w, Ints a) {
        return Sum(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(w), __m256i(a))));
    }
};

struct Fp8 : Plain {
    using Rounding = Float8;
    using Value = float;
    using Sum = Vector<float, 8>;
    static constexpr int kRows = 6, kVectors = 2;
    // An E4M3 code moved into a float16's fields is its value over 256, subnormals included.
    static constexpr float kGain = 0x1p-8f;
    static Ints decode(const uint8_t* codes) {
        const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes))), 7);
        return Ints(_mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), moved)));
    }
    static Sum dot(Sum sum, Ints w, Ints a) { return _mm256_fmadd_ps(__m256(w), __m256(a), sum); }
};

}  // namespace

const Kernel avx2 = {product<Integer<Int8>>(), product<Integer<Int16>>(), product<Fp8>(), half, round_group, solve_strip};

}  // namespace octavo

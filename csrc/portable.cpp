// Any CPU: the compiler's own 16-byte vectors, one value to a lane.
#include "gptq.h"
#include "half.h"
#include "rounding.h"
#include "tiles.h"

namespace octavo {
namespace {

using Ints = Vector<int32_t, 4>;
using Floats = Vector<float, 4>;

struct Tiles : Plain {
    static constexpr int kRows = 4, kVectors = 2;
};

template <class R>
struct Integer : Tiles {
    using Rounding = R;
    using Value = int32_t;
    // Unsigned, because the codes of a row with NaN are arbitrary and may wrap.
    using Wrapping = Vector<uint32_t, 4>;
    using Sum = Ints;
    static Ints decode(const uint8_t* codes) { return __builtin_convertvector(load<Vector<int8_t, 4>>(codes), Ints); }
    static Sum dot(Sum sum, Ints w, Ints a) { return Sum(Wrapping(sum) + Wrapping(w) * Wrapping(a)); }
};

struct Fp8 : Tiles {
    using Rounding = Float8;
    using Value = float;
    using Sum = Floats;
    static Ints decode(const uint8_t* codes) {
        const auto code = __builtin_convertvector(load<Vector<uint8_t, 4>>(codes), Vector<uint32_t, 4>);
        const Ints magnitude = Ints(code & 0x7f), is_subnormal = magnitude < 8;
        const Ints normal = (magnitude << 20) + ((127 - 7) << 23);
        const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-9f);
        return (subnormal & is_subnormal) | (normal & ~is_subnormal) | Ints(code >> 7 << 31);
    }
    static Sum dot(Sum sum, Ints w, Ints a) { return sum + Floats(w) * Floats(a); }
};

}  // namespace

const Kernel portable = {product<Integer<Int8>>(), product<Integer<Int16>>(), product<Fp8>(), half, round_group, solve_strip};

}  // namespace octavo

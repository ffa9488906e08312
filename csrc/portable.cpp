// Any CPU: the compiler's own 16-byte vectors, one value to a lane.
#include "whole.h"

namespace octavo {
namespace {

// W8A8 stays exact in floats, because a segment's sum is at most 512 * 128 * 128 = 2^23.
template <class R>
struct Integer : InFloats<R> {
    static constexpr int kRows = 4;
    static Ints decode(const uint8_t* codes) {
        const Ints wide = __builtin_convertvector(load<Vector<int8_t, kLanes>>(codes), Ints);
        return Ints(__builtin_convertvector(wide, Floats));
    }
};

struct Fp8 : InFloats<Float8> {
    static constexpr int kRows = 4;
    static Ints decode(const uint8_t* codes) {
        const auto code = __builtin_convertvector(load<Vector<uint8_t, kLanes>>(codes), Vector<uint32_t, kLanes>);
        const Ints magnitude = Ints(code & 0x7f), is_subnormal = magnitude < 8;
        const Ints normal = (magnitude << 20) + ((127 - 7) << 23);
        const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-9f);
        return (subnormal & is_subnormal) | (normal & ~is_subnormal) | Ints(code >> 7 << 31);
    }
};

}  // namespace

const Kernel portable = kernel_of<Integer<Int8>, Integer<Int16>, Fp8>();

}  // namespace octavo

// 64-bit Arm with dot products: Graviton 2, Apple M1, Raspberry Pi 5 and later.
#include "whole.h"

namespace octavo {
namespace {

inline int16x4_t lanes_of(const uint8_t* codes) { return vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(codes)))); }

struct W8A8 : Plain {
    using Rounding = Int8;
    using Value = int8_t;
    using Sum = Ints;
    static constexpr int kSpan = 2048;
    static Ints decode(const uint8_t* codes) { return load<Ints>(codes); }
    static Sum dot(Sum sum, Ints w, Ints a) { return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(a))); }
};

// NEON has no dot product of 16-bit integers, and multiplies floats as fast as it does those.
struct W8A16 : InFloats<Int16> {
    static Ints decode(const uint8_t* codes) { return Ints(vcvtq_f32_s32(vmovl_s16(lanes_of(codes)))); }
};

struct Fp8 : InFloats<Float8> {
    static constexpr float kGain = kHalfGain;
    static Ints decode(const uint8_t* codes) { return through_half(Vector<uint16_t, kLanes>(lanes_of(codes))); }
};

}  // namespace

const Kernel neon = kernel_of<W8A8, W8A16, Fp8>();

}  // namespace octavo

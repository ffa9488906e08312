// Vectors as wide as the including file's instruction set allows, and the 16-bit floats. Every header of kernels uses
// an anonymous namespace, which keeps the copies for each instruction set apart.
#pragma once

#include <cstring>
#include <utility>

#include "kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace octavo {
namespace {

template <class T, int N>
struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;

template <class V>
inline V load(const void* from) {
    V vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class V>
inline void store(void* to, V vector) {
    std::memcpy(to, &vector, sizeof vector);
}

template <class To, class From>
inline To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&from);
}

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Addresses to prefetch are integers, because they may run past the end of an array.
inline uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }
inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

template <Dtype kDtype>
inline float float_at(const void* values, int64_t i) {
    if (kDtype == Dtype::kFloat32) return static_cast<const float*>(values)[i];
    const uint32_t half = static_cast<const uint16_t*>(values)[i];
    if (kDtype == Dtype::kBfloat16) return bits_as<float>(half << 16);
    // Moving the fields and scaling by the difference in bias is exact for every finite float16.
    const float finite = bits_as<float>((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
    return bits_as<float>(bits_as<uint32_t>(finite) | ((half & 0x7c00) == 0x7c00 ? 0x7f800000u : 0));
}

template <Dtype kDtype>
inline Floats floats_at(const void* values, int64_t i) {
    if constexpr (kDtype == Dtype::kFloat32) {
        return load<Floats>(static_cast<const float*>(values) + i);
    } else {
        const uint16_t* halves = static_cast<const uint16_t*>(values) + i;
#if defined(__AVX512F__)
        if (kDtype == Dtype::kFloat16) return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(halves));
        return Floats(Vector<uint32_t, kLanes>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(halves))) << 16);
#elif defined(__AVX2__)
        if (kDtype == Dtype::kFloat16) return _mm256_cvtph_ps(load<__m128i>(halves));
        return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(halves)), 16));
#elif defined(__aarch64__)
        if (kDtype == Dtype::kFloat16) return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves))));
        return Floats(vshll_n_u16(vld1_u16(halves), 16));
#else
        float wide[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) wide[lane] = float_at<kDtype>(halves, lane);
        return load<Floats>(wide);
#endif
    }
}

// Rounds to nearest, ties to even.
inline uint16_t to_bfloat16(float x) {
    const uint32_t bits = bits_as<uint32_t>(x);
    return x != x ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Rounds to nearest, ties to even. Beyond 65,504 it gives infinity.
inline uint16_t to_float16(float x) {
    const uint32_t bits = bits_as<uint32_t>(x), magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last bit of a float between 0.5 and 1 is worth 2^-24, as that of a subnormal float16 is.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - bits_as<uint32_t>(0.5f);
    const uint32_t finite = magnitude < (127 - 14) << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return uint16_t((magnitude > 0x7f800000 ? 0x7e00 : finite) | (bits >> 16 & 0x8000));
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <int... kLane>
inline Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, 2 * kLane...) + __builtin_shufflevector(a, b, 2 * kLane + 1 ...);
#else
    return __builtin_shuffle(a, b, Ints{2 * kLane...}) + __builtin_shuffle(a, b, Ints{2 * kLane + 1 ...});
#endif
}

// Sums the lanes of each of `kCount` vectors. The sums are left in order, from the first lane of the first vector.
template <int kCount, int kLeft = kLanes>
__attribute__((always_inline)) inline void sum_lanes(Floats* vectors) {
    if constexpr (kLeft > 1) {
#pragma GCC unroll 16
        for (int i = 0; i < kCount; i += 2)
            vectors[i / 2] = add_pairs(vectors[i], vectors[i + (i + 1 < kCount)], std::make_integer_sequence<int, kLanes>());
        sum_lanes<(kCount + 1) / 2, kLeft / 2>(vectors);
    }
}

}  // namespace
}  // namespace octavo

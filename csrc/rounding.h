// Round-to-nearest for one group of weights, directly from the dtype that they are stored in.
#pragma once

#include <math.h>

#include "activations.h"

namespace octavo {
namespace {

// Rounds `exact` up to a value of `dtype`. A scale that is rounded up clips nothing and is never zero.
inline float storable(float exact, Dtype dtype) {
    if (exact < 0x1p-126f) exact = 0x1p-126f;
    if (dtype == Dtype::kFloat32 || exact != exact) return exact;
    if (dtype == Dtype::kFloat16 && exact < 0x1p-14f) return ceilf(exact * 0x1p24f) * 0x1p-24f;
    const uint32_t dropped = dtype == Dtype::kBfloat16 ? 0xffff : 0x1fff;
    return bits_as<float>((bits_as<uint32_t>(exact) + dropped) & ~dropped);
}

// Subtracts half a step and rounds up. A subnormal float16 is only rounded up, since its coarse steps could clip.
inline float nearest_storable(float exact, Dtype dtype) {
    if (dtype == Dtype::kFloat32 || exact != exact || exact < 0x1p-126f) return storable(exact, dtype);
    if (dtype == Dtype::kFloat16 && exact < 0x1p-14f) return storable(exact, dtype);
    const uint32_t half = dtype == Dtype::kBfloat16 ? 0x8000 : 0x1000;
    return storable(bits_as<float>(bits_as<uint32_t>(exact) - half + 1), dtype);
}

inline int32_t float8_code(float x) {
    const float magnitude = Float8::round_in_range(__builtin_fabsf(x));
    const int32_t normal = (bits_as<int32_t>(magnitude) >> 20) - ((127 - 7) << 3);
    return (magnitude < 0x1p-6f ? nearest(magnitude * 0x1p9f, 0, 8) : normal) | (bits_as<uint32_t>(x) >> 31 << 7);
}

// The nearest int8 or E4M3 value.
template <bool kFp8>
inline float on_grid(float x) {
    return kFp8 ? Float8::round(x) : float(Int8::round(x));
}

template <class Term>
float sum_of(int64_t count, Term term) {
    constexpr int kWidth = 16;
    float sums[kWidth] = {}, total = 0;
    const int64_t whole = count - count % kWidth;
    for (int64_t i = 0; i < whole; i += kWidth)
#pragma omp simd
        for (int j = 0; j < kWidth; ++j) sums[j] += term(i + j);
    for (int64_t i = whole; i < count; ++i) total += term(i);
    for (float part : sums) total += part;
    return total;
}

// int8 gains by clipping a little. FP8's error is relative, so it gains by shifting its grid, by up to a factor of 2.
template <bool kFp8, class Error>
float best_scale(float widest, Dtype scale_dtype, Error error_at) {
    constexpr int kCandidates = 24;
    float best = widest, least_error = INFINITY;
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
        const float factor = kFp8 ? 1 + float(candidate) / kCandidates : 1 - candidate / 256.f;
        const float scale = storable(widest * factor, scale_dtype), error = error_at(scale);
        if (error < least_error) best = scale, least_error = error;
    }
    return best;
}

constexpr int kMantissas = 128;  // of bfloat16

// The squared error of each bfloat16 from 1 to 2, in FP8 with a scale. Only the scale's own mantissa matters.
struct MantissaErrors {
    float squares[kMantissas];

    void fill(uint32_t scale_bits) {
        const float scale = bits_as<float>((scale_bits & 0x7fffff) | 0x3f800000), inverse = 1 / scale;
        for (int i = 0; i < kMantissas; ++i) {
            const float x = (1 + float(i) / kMantissas) * inverse, miss = (x - Float8::round_in_range(x)) * scale;
            squares[i] = miss * miss;
        }
    }
};

struct Bfloat16Scales {
    MantissaErrors errors[kMantissas];

    Bfloat16Scales() {
        for (int i = 0; i < kMantissas; ++i) errors[i].fill(i << 16);
    }
};

// FP8's relative error depends only on a weight's mantissa. So the search needs only the energy at each mantissa. That
// ignores subnormal codes, whose weights are 28,000 times smaller than the largest.
inline float search_by_mantissa(const uint16_t* weights, int64_t count, float top, float widest, Dtype scale_dtype) {
    constexpr int64_t kChunk = 256;
    const float to_unit = 1 / bits_as<float>(bits_as<int32_t>(top) & 0x7f800000);
    float energies[kMantissas] = {}, squares[kChunk];
    uint8_t mantissas[kChunk];
    // The first loop is vectorised, which the second cannot be.
    for (int64_t first = 0; first < count; first += kChunk) {
        const int64_t size = least(kChunk, count - first);
        for (int64_t i = 0; i < size; ++i) {
            const float power = bits_as<float>((weights[first + i] & 0x7f80) << 16) * to_unit;
            squares[i] = power * power, mantissas[i] = weights[first + i] % kMantissas;
        }
#pragma GCC unroll 8
        for (int64_t i = 0; i < size; ++i) energies[mantissas[i]] += squares[i];
    }
    static const Bfloat16Scales known;
    return best_scale<true>(widest, scale_dtype, [&](float scale) {
        const uint32_t bits = bits_as<uint32_t>(scale);
        MantissaErrors own;
        if (bits & 0xffff) own.fill(bits);
        const float* errors = (bits & 0xffff ? own : known.errors[(bits >> 16) % kMantissas]).squares;
        return sum_of(kMantissas, [&](int64_t i) { return energies[i] * errors[i]; });
    });
}

template <Dtype kDtype, bool kFp8>
float search_scale(const RoundJob& job, int64_t first, float top, float widest) {
    if (kFp8 && kDtype == Dtype::kBfloat16 && job.group_size > 128 && top > 0x1p-100f && top - top == 0)
        return search_by_mantissa(static_cast<const uint16_t*>(job.weights) + first, job.group_size, top, widest, job.scale_dtype);
    return best_scale<kFp8>(widest, job.scale_dtype, [&](float scale) {
        const float inverse = 1 / scale, in_steps = sum_of(job.group_size, [&](int64_t i) {
            // No FP8 candidate is narrow enough to clip.
            const float x = float_at<kDtype>(job.weights, first + i) * inverse;
            const float miss = x - (kFp8 ? Float8::round_in_range(x) : on_grid<false>(x));
            return miss * miss;
        });
        return in_steps * ((scale / widest) * (scale / widest));
    });
}

template <Dtype kDtype>
void round_group_of(const RoundJob& job, int64_t group) {
    const int64_t size = job.group_size, first = group * size;
    const void* weights = job.weights;
    int32_t top = 0;
    for (int64_t i = first; i < first + size; ++i) {
        const int32_t magnitude = bits_as<int32_t>(float_at<kDtype>(weights, i)) & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    // A group of zeros gets a scale that float16 can represent too, in case an engine casts it.
    const float exact = top ? bits_as<float>(top) / (job.fp8 ? Float8::kLimit : Int8::kLimit) : 0x1p-14f;
    float scale = storable(exact, job.scale_dtype);
    if (job.narrow && top) scale = nearest_storable(bits_as<float>(top) / 127, job.scale_dtype);
    if (job.search)
        scale = (job.fp8 ? search_scale<kDtype, true> : search_scale<kDtype, false>)(job, first, bits_as<float>(top), scale);
    job.scales[group] = scale;
    int8_t* __restrict codes = job.codes;
    if (job.fp8)
        for (int64_t i = first; i < first + size; ++i) codes[i] = float8_code(float_at<kDtype>(weights, i) / scale);
    else
        for (int64_t i = first; i < first + size; ++i)
            codes[i] = Int8::round(float_at<kDtype>(weights, i) / scale);
}

void round_group(const RoundJob& job, int64_t group) {
    if (job.dtype == Dtype::kFloat32) return round_group_of<Dtype::kFloat32>(job, group);
    if (job.dtype == Dtype::kBfloat16) return round_group_of<Dtype::kBfloat16>(job, group);
    round_group_of<Dtype::kFloat16>(job, group);
}

}  // namespace
}  // namespace octavo

// Quantizes a row of activations into the 32-bit words that the tiles broadcast. The compiler vectorises these loops.
#pragma once

#include "vectors.h"

namespace octavo {
namespace {

// The absmax scale for `limit`. Compared as integers, NaN is larger than any number, so it reaches the output.
inline float scale_of(const float* x, int64_t count, float limit) {
    int32_t top = 0;
    for (int64_t i = 0; i < count; ++i) {
        const int32_t magnitude = bits_as<int32_t>(x[i]) & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    const float scale = bits_as<float>(top) / limit, smallest = 0x1p-126f;
    return scale < smallest ? smallest : scale;
}

// A scale that is not finite stays so.
inline float power_of_two_above(float scale) {
    return scale - scale == 0 ? bits_as<float>((bits_as<int32_t>(scale) + 0x7fffff) & ~0x7fffff) : scale;
}

// Rounds to nearest, ties to even, for |x| < 2^22. Unlike a cast, it is defined for NaN.
inline int32_t nearest(float x) { return int32_t(bits_as<uint32_t>(x + 0x1.8p23f) - 0x4b400000u); }

// NaN passes through.
inline float clip(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

// Per-token int8, as compressed-tensors defines it: the largest magnitude goes to 127.5.
struct Int8 {
    static constexpr float kLimit = 127.5f;
    static constexpr bool kPerToken = true, kExact = true;
    static int32_t round(float x) {
        const int32_t code = nearest(x);
        return code > 127 ? 127 : code;
    }
};

// W8A16 holds activations in 16 bits, with a scale for each segment, so an outlier affects only its own segment.
struct Int16 {
    static constexpr float kLimit = 32767.f;
    static constexpr bool kPerToken = false, kExact = false;
    static int32_t round(float x) { return nearest(x); }
};

// E4M3 per token or per group, kept as a float. Adding 1.5 * 2^20 times the leading bit leaves three bits of mantissa.
struct Float8 {
    static constexpr float kLimit = 448.f;
    static constexpr bool kPerToken = true, kExact = false;
    static float round(float x) {
        const int32_t exponent = bits_as<int32_t>(x) & 0x7f800000, subnormal = (127 - 6) << 23;
        const float shift = bits_as<float>(exponent > subnormal ? exponent : subnormal) * 0x1.8p20f;
        return (x + shift) - shift;
    }
};

// The upper half of a float, which is exact for E4M3 values.
struct Bfloat16 {
    uint16_t bits;
    explicit Bfloat16(float x) : bits(uint16_t(bits_as<uint32_t>(x) >> 16)) {}
};

template <class P>
void prepare(const Job& job, int64_t row, const float* x) {
    using Rounding = typename P::Rounding;
    using Value = typename P::Value;
    const int64_t group = job.k / job.groups, span = job.steps * (4 / sizeof(Value));
    float scale = Rounding::kPerToken && !job.input_group ? scale_of(x, job.k, Rounding::kLimit) : 0;
    // A row that is not finite keeps its own scale, so that its output is not finite either.
    if (job.input_scale > 0 && scale - scale == 0) scale = job.input_scale;
    int64_t row_sum = 0;
    for (int64_t segment = 0; segment < job.groups * job.parts; ++segment) {
        const int64_t start = least(segment % job.parts * span, group), count = least(span, group - start);
        const float* __restrict from = x + segment / job.parts * group + start;
        Value* __restrict to = reinterpret_cast<Value*>(job.words + (segment * job.rows + row) * job.steps);
        if (!Rounding::kPerToken) scale = scale_of(from, count, Rounding::kLimit);
        if (job.input_group && count && (from - x) % job.input_group == 0) {
            scale = scale_of(from, least(job.input_group, job.k - (from - x)), Rounding::kLimit);
            if (job.power_of_two) scale = power_of_two_above(scale);
        }
        uint32_t sum = 0;  // unsigned, because the codes of a row with NaN are arbitrary and may wrap
        for (int64_t i = 0; i < count; ++i) {
            const auto code = Rounding::round(clip(from[i] / scale, Rounding::kLimit));
            to[i] = Value(code);
            if constexpr (Rounding::kExact) sum += code;
        }
        for (int64_t i = count; i < span; ++i) to[i] = Value(0);
        job.row_scales[segment * job.rows + row] = scale;
        row_sum += int32_t(sum);
    }
    job.row_sums[row] = row_sum;
}

}  // namespace
}  // namespace octavo

// Quantizes a row of activations into the 32-bit words that the tiles broadcast. The compiler vectorises these loops.
#pragma once

#include "runs.h"

namespace octavo {
namespace {

// A row of zeros needs a scale too. NaN passes through.
inline float above_zero(float scale) { return scale < 0x1p-126f ? 0x1p-126f : scale; }

// The absmax scale for `limit`. Compared as integers, NaN is larger than any number, so it reaches the output.
inline float scale_of(const float* x, int64_t count, float limit) {
    int32_t top = 0;
    for (int64_t i = 0; i < count; ++i) {
        const int32_t magnitude = bits_as<int32_t>(x[i]) & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    return above_zero(bits_as<float>(top) / limit);
}

// A scale that is not finite stays so.
inline float power_of_two_above(float scale) {
    return scale - scale == 0 ? bits_as<float>((bits_as<int32_t>(scale) + 0x7fffff) & ~0x7fffff) : scale;
}

// Adding this to a float below 2^22 rounds it to the nearest integer, ties to even, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

// The nearest integer from `low` to `high`. Unlike a cast, it is defined for NaN.
inline int32_t nearest(float x, int32_t low, int32_t high) {
    const int32_t zero = bits_as<int32_t>(kRounder), bits = bits_as<int32_t>(x + kRounder);
    const int32_t above = bits < zero + low ? zero + low : bits;
    return (above > zero + high ? zero + high : above) - zero;
}

// NaN passes through.
inline float clip(float x, float limit) { return __builtin_copysignf(__builtin_fabsf(x) > limit ? limit : __builtin_fabsf(x), x); }

// Per-token int8, as compressed-tensors defines it: the largest magnitude goes to 127.5.
struct Int8 {
    static constexpr float kLimit = 127.5f;
    static constexpr bool kPerToken = true, kExact = true;
    static int32_t round(float x) { return nearest(x, -128, 127); }
};

// A value is (code - zero) * scale.
struct Grid {
    float scale;
    int32_t zero;
};

// Asymmetric int8, as compressed-tensors defines it: 255 steps span the row's values and 0.
inline Grid asymmetric_grid(const float* x, int64_t count) {
    // The largest bits are those of the highest float if they are signed, and of the lowest if they are unsigned.
    // NaN of either sign wins one of the two, so it reaches the output.
    int32_t high = 0;
    uint32_t low = bits_as<uint32_t>(-0.f);
    for (int64_t i = 0; i < count; ++i) {
        const uint32_t bits = bits_as<uint32_t>(x[i]);
        high = int32_t(bits) > high ? int32_t(bits) : high;
        low = bits > low ? bits : low;
    }
    const float scale = above_zero((bits_as<float>(high) - bits_as<float>(low)) / 255.f);
    return {scale, Int8::round(-128.f - bits_as<float>(low) / scale)};
}

// W8A16 holds activations in 16 bits, with a scale for each segment, so an outlier affects only its own segment.
struct Int16 {
    static constexpr float kLimit = 32767.f;
    static constexpr bool kPerToken = false, kExact = false;
    static int32_t round(float x) { return nearest(x, -32767, 32767); }
};

// E4M3 per token or per group, kept as a float. Adding 1.5 * 2^20 times the leading bit leaves three bits of mantissa.
struct Float8 {
    static constexpr float kLimit = 448.f;
    static constexpr bool kPerToken = true, kExact = false;
    static float round(float x) { return round_in_range(clip(x, kLimit)); }
    static float round_in_range(float x) {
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
    const Grid grid = job.column_sums ? asymmetric_grid(x, job.k) : Grid{0, 0};
    const float zero = float(grid.zero);
    float scale = grid.scale;
    if (Rounding::kPerToken && !job.input_group && !job.column_sums) scale = scale_of(x, job.k, Rounding::kLimit);
    // A row that is not finite keeps its own scale, so that its output is not finite either.
    if (job.input_scale > 0 && scale - scale == 0) scale = job.input_scale;
    int64_t row_sum = 0;
    for (int64_t segment = 0; segment < job.groups * job.parts; ++segment) {
        const int64_t start = least(segment % job.parts * span, group), count = least(span, group - start);
        const float* __restrict from = x + segment / job.parts * group + start;
        uint32_t* words = job.words + (segment * job.rows + row) * job.steps;
        Value* to = reinterpret_cast<Value*>(words);
        if (!Rounding::kPerToken) scale = scale_of(from, count, Rounding::kLimit);
        if (job.input_group && count && (from - x) % job.input_group == 0) {
            scale = scale_of(from, least(job.input_group, job.k - (from - x)), Rounding::kLimit);
            if (job.power_of_two) scale = power_of_two_above(scale);
        }
        uint32_t sum = 0;  // unsigned, because the codes of a row with NaN are arbitrary and may wrap
        for (int64_t i = 0; i < count; ++i) {
            const float value = Rounding::kExact ? from[i] / scale + zero : from[i] / scale;
            const auto code = Rounding::round(value);
            to[i] = Value(code);
            if constexpr (Rounding::kExact) sum += code;
        }
        for (int64_t i = count; i < span; ++i) to[i] = Value(0);
        // Runs cancel the weights' offset themselves.
        if constexpr (P::kRun > 0) sum -= make_runs(words, job.steps, *runs_of<P>(job, segment, row));
        job.row_scales[segment * job.rows + row] = scale;
        row_sum += int32_t(sum);
    }
    job.row_sums[row] = row_sum, job.row_zeros[row] = grid.zero;
}

}  // namespace
}  // namespace octavo

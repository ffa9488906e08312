// Activation functions, norms and other operations on a row between two matmuls. The compiler vectorises these loops.
#pragma once

#include <math.h>

#include "activations.h"

namespace octavo {
namespace {

// exp(x) for x <= 88, accurate to 2 ulp. It is 0 below -80, which avoids slow subnormals.
inline float bounded_exponential(float x) {
    const float shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
    // ln 2 in two parts, the first so short that its product is exact.
    const float r = (x - power * 0x1.62ep-1f) - power * 3.19461849e-5f, r2 = r * r;
    // The Taylor series in pairs of terms, which halves the chain of multiplications that wait for each other.
    const float tail = (0.5f + r * (1.f / 6)) + r2 * ((1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040)));
    return x < -80 ? 0 : (1 + (r + r2 * tail)) * bits_as<float>((bits_as<uint32_t>(shifted) + 127) << 23);
}

// It stops growing at 88.
inline float exponential(float x) { return bounded_exponential(x > 88 ? 88 : x); }

inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
inline float silu(float x) { return x / (1 + exponential(-x)); }

// (1 + tanh u) / 2 is the logistic function of 2u.
inline float gelu_tanh(float x) { return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); }

// The normal distribution's tail is Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8 of it.
inline float gelu(float x) {
    const float t = 1 / (1 + 0.2316419f * fabsf(x));
    const float series = t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float tail = 0.39894228f * series * bounded_exponential(-0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

template <Dtype kDtype>
void widen_from(const void* from, int64_t count, float* __restrict to) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, floats_at<kDtype>(from, i));
    for (; i < count; ++i) to[i] = float_at<kDtype>(from, i);
}

void widen(const void* from, Dtype dtype, int64_t count, float* to) {
    (dtype == Dtype::kBfloat16 ? widen_from<Dtype::kBfloat16> : widen_from<Dtype::kFloat16>)(from, count, to);
}

template <float kFunction(float)>
void activate(const float* gates, const float* ups, int64_t count, float* __restrict to) {
    if (ups)
        for (int64_t i = 0; i < count; ++i) to[i] = kFunction(gates[i]) * ups[i];
    else
        for (int64_t i = 0; i < count; ++i) to[i] = kFunction(gates[i]);
}

void gate(Activation activation, const float* gates, const float* ups, int64_t count, float* to) {
    if (activation == Activation::kSilu) return activate<silu>(gates, ups, count, to);
    if (activation == Activation::kGeluTanh) return activate<gelu_tanh>(gates, ups, count, to);
    if (activation == Activation::kSigmoid) return activate<sigmoid>(gates, ups, count, to);
    activate<gelu>(gates, ups, count, to);
}

void add_share(const float* from, float share, int64_t count, float* __restrict to) {
    for (int64_t i = 0; i < count; ++i) to[i] += from[i] * share;
}

inline float sum_of_squares(const float* x, int64_t count) {
    float squares = 0;
#pragma omp simd reduction(+ : squares) simdlen(kLanes)
    for (int64_t i = 0; i < count; ++i) squares += x[i] * x[i];
    return squares;
}

// `to` may alias `x`.
void normalise(const Norm& norm, const float* x, int64_t count, float* to) {
    const float scale = 1 / sqrtf(sum_of_squares(x, count) / count + norm.epsilon), offset = norm.offset, *gains = norm.gains;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = x[i] * scale * (gains[i] + offset);
}

// `to` may alias either input.
void add_and_normalise(const LayerNorm& norm, const float* x, const float* residual, int64_t count, float* to) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(kLanes)
    for (int64_t i = 0; i < count; ++i) sum += to[i] = x[i] + residual[i];
    const float mean = sum / count, *gains = norm.gains, *biases = norm.biases;
    for (int64_t i = 0; i < count; ++i) to[i] -= mean;
    const float scale = 1 / sqrtf(sum_of_squares(to, count) / count + norm.epsilon);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = to[i] * scale * gains[i] + biases[i];
}

}  // namespace
}  // namespace octavo

// A few rows against a plain 16-bit weight. It serves the output head, which shares memory with the embedding
// and so cannot be repacked.
#pragma once

#include "activations.h"

namespace octavo {
namespace {

template <bool kBfloat16>
inline float widen(uint32_t half) {
    if (kBfloat16) return bits_as<float>(half << 16);
    // Moving the fields and scaling by the difference in bias is exact for every finite float16.
    const float finite = bits_as<float>((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
    return bits_as<float>(bits_as<uint32_t>(finite) | ((half & 0x7c00) == 0x7c00 ? 0x7f800000u : 0));
}

template <bool kBfloat16>
float dot_half(const float* x, const uint16_t* weight, int64_t k) {
    constexpr int kWidth = 64;  // independent sums, enough to fill the widest vectors and hide their latency
    float sums[kWidth] = {};
    int64_t i = 0;
    for (; i + kWidth <= k; i += kWidth)
        for (int j = 0; j < kWidth; ++j) sums[j] += x[i + j] * widen<kBfloat16>(weight[i + j]);
    float total = 0;
    for (; i < k; ++i) total += x[i] * widen<kBfloat16>(weight[i]);
    float folded[8] = {};
    for (int j = 0; j < kWidth; j += 8)
        for (int lane = 0; lane < 8; ++lane) folded[lane] += sums[j + lane];
    for (float part : folded) total += part;
    return total;
}

void half(const HalfJob& job, int64_t column) {
    const auto dot = job.bfloat16 ? dot_half<true> : dot_half<false>;
    for (int64_t row = 0; row < job.rows; ++row)
        job.out[row * job.n + column] = dot(job.x + row * job.k, job.weight + column * job.k, job.k);
}

}  // namespace
}  // namespace octavo

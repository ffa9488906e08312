// GPTQ's column loop, for one strip of a weight's rows. `methods/gptq.py` has the mathematics.
#pragma once

#include "rounding.h"

namespace octavo {
namespace {

template <bool kFp8>
void solve_strip_as(const SolveJob& job, int64_t strip) {
    const int64_t first = strip * kStripRows, rows = least(kStripRows, job.n - first);
    constexpr int kVectors = kStripRows / kLanes;
    alignas(64) float errors[kSolveColumns][kStripRows];
    for (int64_t i = 0; i < job.k; ++i) {
        // The loop always covers a whole strip, so that the sums stay in registers.
        Floats sums[kVectors] = {};
        for (int64_t j = 0; j < i; ++j) {
            const float share = job.feedback[i * job.k + j];
#pragma GCC unroll 16
            for (int v = 0; v < kVectors; ++v) sums[v] += share * load<Floats>(errors[j] + v * kLanes);
        }
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) store(errors[i] + v * kLanes, sums[v]);

        const int64_t at = i * job.n + first;
        const float *__restrict weights = job.weights + at, *__restrict scales = job.scales + at;
        float *__restrict targets = job.targets + at, *__restrict out = job.errors + at;
#pragma omp simd
        for (int64_t r = 0; r < rows; ++r) {
            targets[r] = (weights[r] + targets[r] + errors[i][r]) / scales[r];
            out[r] = errors[i][r] = weights[r] - on_grid<kFp8>(targets[r]) * scales[r];
        }
    }
}

void solve_strip(const SolveJob& job, int64_t strip) {
    (job.fp8 ? solve_strip_as<true> : solve_strip_as<false>)(job, strip);
}

}  // namespace
}  // namespace octavo

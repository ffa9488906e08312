// Gated DeltaNet (Yang et al., 2024, arXiv:2412.06464), one token after another. For each head, with a state S:
//
//   S = decay * S;   S += k (rate * (v - Sᵀk))ᵀ;   out = Sᵀq
//
// A head's state stays in the level-2 cache, so the parallel form that GPUs use would only add work here.
#pragma once

#include "rows.h"

namespace octavo {
namespace {

struct DeltaStep {
    const float *query, *key, *value;
    float decay, rate;
    int64_t key_width, value_width;
};

// Columns of the state are independent. This takes kCount of V, which is a vector or a float.
template <class V, int kCount>
void update_columns(const DeltaStep& s, int64_t column, float* __restrict state, float* __restrict out) {
    constexpr int kStep = sizeof(V) / 4;
    V changes[kCount] = {}, sums[kCount] = {};
    for (int64_t i = 0; i < s.key_width; ++i)
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) changes[v] += load<V>(state + i * s.value_width + column + v * kStep) * s.key[i];
    for (int v = 0; v < kCount; ++v) changes[v] = (load<V>(s.value + column + v * kStep) - changes[v] * s.decay) * s.rate;
    for (int64_t i = 0; i < s.key_width; ++i)
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
            float* at = state + i * s.value_width + column + v * kStep;
            const V next = load<V>(at) * s.decay + changes[v] * s.key[i];
            store(at, next);
            sums[v] += next * s.query[i];
        }
    for (int v = 0; v < kCount; ++v) store(out + column + v * kStep, sums[v]);
}

inline void scale_to_length(float* x, int64_t count, float length) {
    const float scale = length / sqrtf(sum_of_squares(x, count) + 1e-6f);
    for (int64_t i = 0; i < count; ++i) x[i] *= scale;
}

void delta_rule(const DeltaJob& job, int64_t sequence, int64_t head, float* scratch) {
    const int64_t key_width = job.key_width, width = job.value_width, taps = job.taps, own = 2 * key_width + width;
    const int64_t keys = job.key_heads * key_width, channels = 2 * keys + job.heads * width;
    const int64_t key_column = head / (job.heads / job.key_heads) * key_width;
    // Where this head's query, key and value are among all channels, and among its own.
    const struct {
        int64_t from, to, count;
    } parts[] = {{key_column, 0, key_width}, {keys + key_column, key_width, key_width}, {2 * keys + head * width, 2 * key_width, width}};

    // Both are [tap][channel]. The inputs are a ring, in which token t has the place t % taps.
    float *filters = scratch, *inputs = filters + taps * own;
    float *__restrict convolved = inputs + taps * own, *mixed = convolved + own;
    for (const auto [from, to, count] : parts)
        for (int64_t i = 0; i < count; ++i)
            for (int64_t tap = 0; tap < taps; ++tap) {
                filters[tap * own + to + i] = job.filters[(from + i) * taps + tap];
                inputs[tap * own + to + i] = job.history[(sequence * channels + from + i) * taps + tap];
            }

    float* state = job.states + (sequence * job.heads + head) * key_width * width;
    for (int64_t token = 0; token < job.tokens; ++token) {
        const int64_t row = sequence * job.tokens + token;
        const float* projected = job.projected + row * (channels + job.heads * width);
        for (const auto [from, to, count] : parts) std::memcpy(inputs + token % taps * own + to, projected + from, count * 4);
        std::memset(convolved, 0, own * 4);
        for (int64_t tap = 0; tap < taps; ++tap) {
            const float *filter = filters + tap * own, *input = inputs + (token + 1 + tap) % taps * own;
            for (int64_t i = 0; i < own; ++i) convolved[i] += filter[i] * input[i];
        }
        for (int64_t i = 0; i < own; ++i) convolved[i] = silu(convolved[i]);
        scale_to_length(convolved, key_width, 1 / sqrtf(key_width));
        scale_to_length(convolved + key_width, key_width, 1);

        const float shifted = job.steps[row * job.heads + head] + job.step_biases[head];
        const float softplus = shifted > 20 ? shifted : log1pf(expf(shifted));
        const float decay = exponential(-expf(job.log_decays[head]) * softplus);
        const float rate = sigmoid(job.rates[row * job.heads + head]);
        const DeltaStep step = {convolved, convolved + key_width, convolved + 2 * key_width, decay, rate, key_width, width};
        int64_t column = 0;
        for (; column + 4 * kLanes <= width; column += 4 * kLanes) update_columns<Floats, 4>(step, column, state, mixed);
        for (; column < width; ++column) update_columns<float, 1>(step, column, state, mixed);

        normalise(job.norm, mixed, width, mixed);
        activate<silu>(projected + channels + head * width, mixed, width, job.out + (row * job.heads + head) * width);
    }
}

}  // namespace
}  // namespace octavo

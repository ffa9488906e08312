// Attention for many tokens. Queries, scores and sums are transposed, so that a vector holds one value of several rows.
// Neither the products nor the softmax then sum across the lanes of a vector, which is most of the work in narrow heads.
#pragma once

#include "attention.h"

namespace octavo {
namespace {

// One value of each row.
struct alignas(64) Line {
    float rows[kPromptRows];
};

// The tile of accumulators: some lines, by some vectors of each.
constexpr int kLineVectors = kLanes == 4 && kRegisters == 32 ? 4 : 2, kTileLines = kLanes == 16 ? 12 : 6;

// out[i] = the sum over j of factors[i * stride + j * step] * lines[j], plus out[i] * carry unless that is null.
struct LineProduct {
    const float* factors;
    int64_t stride, step;
    const Line* lines;
    int64_t count;
    const Line* carry;
};

template <int kLines = kTileLines>
void multiply_lines(const LineProduct& product, int64_t first, int lines, int row, Line* out) {
    if constexpr (kLines > 1)
        if (lines < kLines) return multiply_lines<kLines - 1>(product, first, lines, row, out);
    const LineProduct p = product;
    const float* factors = p.factors + first * p.stride;
    Floats sums[kLines][kLineVectors] = {};
    for (int64_t j = 0; j < p.count; ++j, factors += p.step) {
        Floats values[kLineVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kLineVectors; ++v) values[v] = load<Floats>(p.lines[j].rows + row + v * kLanes);
#pragma GCC unroll 12
        for (int i = 0; i < kLines; ++i)
#pragma GCC unroll 4
            for (int v = 0; v < kLineVectors; ++v) sums[i][v] += values[v] * factors[i * p.stride];
    }
#pragma GCC unroll 12
    for (int i = 0; i < kLines; ++i)
#pragma GCC unroll 4
        for (int v = 0; v < kLineVectors; ++v) {
            float* to = out[first + i].rows + row + v * kLanes;
            store(to, p.carry ? sums[i][v] + load<Floats>(to) * load<Floats>(p.carry->rows + row + v * kLanes) : sums[i][v]);
        }
}

inline void multiply_lines(const LineProduct& product, int64_t lines, int64_t rows, Line* out) {
    // Tiles of even size avoid a last one with too few accumulators to hide the latency of a multiplication.
    for (int64_t tiles = (lines + kTileLines - 1) / kTileLines, first = 0; tiles; --tiles) {
        const int size = int((lines - first) / tiles);
        for (int row = 0; row < rows; row += kLineVectors * kLanes) multiply_lines(product, first, size, row, out);
        first += size;
    }
}

// Some tokens' keys or values as float32, and the distance between two tokens there.
inline std::pair<const float*, int64_t> in_float32(const States& states, const QueryRows& q, int64_t start, int64_t count,
                                                   float* spare) {
    const int64_t width = q.job.heads.width;
    const auto at = [&](int64_t i) { return states.at(q.sequence, q.shared, start + i); };
    if (states.dtype == Dtype::kFloat32) return {static_cast<const float*>(at(0)), states.token_stride};
    for (int64_t i = 0; i < count; ++i) widen_from<Dtype::kFloat16>(at(i), width, spare + i * width);
    return {spare, width};
}

// `tokens` has the token of each row.
inline void mask_scores(const QueryRows& q, const int64_t* tokens, int64_t rows, int64_t start, int64_t count, Line* scores) {
    for (int64_t r = 0; r < rows; ++r) {
        const int64_t shown = q.visible(tokens[r]) - start;
        for (int64_t i = shown < 0 ? 0 : shown; i < count; ++i) scores[i].rows[r] = -INFINITY;
        if (!q.job.mask) continue;
        const uint8_t* seen = q.mask(tokens[r]) + start;
        if (!std::memchr(seen, 0, count)) continue;
        for (int64_t i = 0; i < count; ++i) scores[i].rows[r] = seen[i] ? scores[i].rows[r] : -INFINITY;
    }
}

// One step of the online softmax, as in `Running`. Returns the factors for the earlier sums.
inline Line weigh_lines(Line* __restrict scores, int64_t count, Line& tops, Line& totals) {
    Line highest = tops, base, shrink, sums = {};
    for (int64_t i = 0; i < count; ++i)
#pragma omp simd
        for (int r = 0; r < kPromptRows; ++r)
            highest.rows[r] = scores[i].rows[r] > highest.rows[r] ? scores[i].rows[r] : highest.rows[r];
#pragma omp simd
    for (int r = 0; r < kPromptRows; ++r) {
        base.rows[r] = highest.rows[r] == -INFINITY ? 0 : highest.rows[r];
        shrink.rows[r] = bounded_exponential(tops.rows[r] - base.rows[r]);
    }
    for (int64_t i = 0; i < count; ++i)
#pragma omp simd
        for (int r = 0; r < kPromptRows; ++r) sums.rows[r] += scores[i].rows[r] = bounded_exponential(scores[i].rows[r] - base.rows[r]);
    for (int r = 0; r < kPromptRows; ++r) totals.rows[r] = totals.rows[r] * shrink.rows[r] + sums.rows[r];
    tops = highest;
    return shrink;
}

void attend_prompt(const AttendJob& job, int64_t sequence, int64_t shared, int64_t first, int64_t rows, float* scratch) {
    const QueryRows q = {job, sequence, shared, first};
    const int64_t width = job.heads.width;
    Line *queries = reinterpret_cast<Line*>(scratch), *sums = queries + width, *scores = sums + width;
    float *spare_keys = reinterpret_cast<float*>(scores + kPromptKeys), *spare_values = spare_keys + kPromptKeys * width;
    std::memset(scratch, 0, (2 * width + kPromptKeys) * sizeof(Line));
    int64_t tokens[kPromptRows];
    for (int64_t r = 0; r < rows; ++r) {
        const float* query = q.query(r);
        for (int64_t i = 0; i < width; ++i) queries[i].rows[r] = query[i] * job.scale;
        tokens[r] = q.token(r);
    }

    Line tops, totals = {};
    for (float& top : tops.rows) top = -INFINITY;
    const auto [begin, end] = q.keys(rows);
    for (int64_t start = begin; start < end; start += kPromptKeys) {
        const int64_t count = least(kPromptKeys, end - start);
        const auto [keys, key_stride] = in_float32(job.heads.keys, q, start, count, spare_keys);
        multiply_lines({keys, key_stride, 1, queries, width, nullptr}, count, rows, scores);
        mask_scores(q, tokens, rows, start, count, scores);
        const Line shrink = weigh_lines(scores, count, tops, totals);
        const auto [values, value_stride] = in_float32(job.heads.values, q, start, count, spare_values);
        multiply_lines({values, 1, value_stride, scores, count, &shrink}, width, rows, sums);
    }

    for (int64_t r = 0; r < rows; ++r) {
        float* out = q.out(r);
        const float scale = totals.rows[r] == 0 ? 0 : 1 / totals.rows[r];
        for (int64_t i = 0; i < width; ++i) out[i] = sums[i].rows[r] * scale;
    }
}

}  // namespace
}  // namespace octavo

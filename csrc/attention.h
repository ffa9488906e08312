// The rotary embedding, the write to the cache, and attention itself, all in float32.
#pragma once

#include "dots.h"
#include "rows.h"

namespace octavo {
namespace {

// Each channel of the first half of `turned` pairs with the same channel of the second.
inline void turn(float* head, const float* cos, const float* sin, int64_t turned) {
    const int64_t half = turned / 2;
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cos[i] - b * sin[i];
        head[half + i] = b * cos[half + i] + a * sin[half + i];
    }
}

void rotate(const RotateJob& job, int64_t sequence, int64_t token) {
    const Heads& h = job.heads;
    const int64_t angles = ((job.shared_angles ? 0 : sequence) * h.tokens + token) * job.turned;
    float* head = h.row(sequence, token);
    for (int64_t i = 0; i < h.queries + h.shared; ++i, head += h.width) {
        const Norm& norm = i < h.queries ? job.query_norm : job.key_norm;
        if (norm.gains) normalise(norm, head, h.width, head);
        turn(head, job.cos + angles, job.sin + angles, job.turned);
        if (i < h.queries) continue;
        const int64_t place = job.start + token;
        std::memcpy(h.keys.at(sequence, i - h.queries, place), head, h.width * 4);
        std::memcpy(h.values.at(sequence, i - h.queries, place), head + h.shared * h.width, h.width * 4);
    }
}

// Softmax, a run of keys at a time: what is summed so far shrinks when a higher score turns up.
struct Softmax {
    float top = -INFINITY, total = 0;

    // Turns scores into shares, and gives the factor for the earlier ones. `count` is a whole number of vectors.
    float add(float* scores, int64_t count) {
        Floats tops = Floats{} + top;
        for (int64_t i = 0; i < count; i += kLanes) {
            const Floats next = load<Floats>(scores + i);
            tops = next > tops ? next : tops;
        }
        float highest = top;
        for (int lane = 0; lane < kLanes; ++lane) highest = tops[lane] > highest ? tops[lane] : highest;
        const float base = highest == -INFINITY ? 0 : highest, shrink = exponential(top - base);
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) scores[i] = exponential(scores[i] - base);
        Floats sums = {};
        for (int64_t i = 0; i < count; i += kLanes) sums += load<Floats>(scores + i);
        sum_lanes<1>(&sums);
        top = highest, total = total * shrink + sums[0];
        return shrink;
    }
};

// A row is one query head of one token. These rows all read the head of keys and values that is numbered `shared`.
void attend(const AttendJob& job, int64_t sequence, int64_t shared, int64_t first, int64_t rows, float* scratch) {
    const Heads& h = job.heads;
    const int64_t group = h.queries / h.shared, width = h.width;
    float *queries = scratch, *sums = queries + kQueryRows * width, *scores = sums + kQueryRows * width;
    const auto token = [&](int64_t r) { return (first + r) / group; };
    const auto column = [&](int64_t r) { return (shared * group + (first + r) % group) * width; };
    const auto mask = [&](int64_t t) { return job.mask + sequence * job.mask_stride + t * job.mask_row_stride; };
    const auto visible = [&](int64_t t) { return job.causal ? least(t + 1, job.length) : job.length; };

    int64_t begin = 0, end = visible(token(rows - 1));
    if (job.mask) {
        begin = end, end = 0;
        for (int64_t t = token(0); t <= token(rows - 1); ++t) {
            const uint8_t* seen = mask(t);
            int64_t low = 0, high = job.length;
            while (low < begin && !seen[low]) ++low;
            while (high > end && !seen[high - 1]) --high;
            begin = low, end = high;
        }
    }
    for (int64_t r = 0; r < rows; ++r) {
        const float* query = h.row(sequence, token(r)) + column(r);
        for (int64_t i = 0; i < width; ++i) queries[r * width + i] = query[i] * job.scale;
    }
    std::memset(sums, 0, rows * width * 4);

    Softmax softmax[kQueryRows];
    for (int64_t start = begin; start < end; start += kKeyRun) {
        const int64_t count = least(kKeyRun, end - start), padded = (count + kLanes - 1) / kLanes * kLanes;
        const float *keys = h.keys.at(sequence, shared, start), *values = h.values.at(sequence, shared, start);
        const FloatJob product = {queries, keys, Dtype::kFloat32, scores, rows, width, kKeyRun, h.keys.token_stride};
        // A few rows wait for memory, so they stream keys and then values. More rows have time to fetch the values.
        const bool few = rows <= kTileRows;
        dot_columns<Dtype::kFloat32>(product, 0, count, few ? address_of(keys) + kStreamAhead : address_of(values));
        for (int64_t r = 0; r < rows; ++r) {
            float* __restrict row = scores + r * kKeyRun;
            const int64_t shown = least(count, visible(token(r)) - start);
            for (int64_t i = shown < 0 ? 0 : shown; i < padded; ++i) row[i] = -INFINITY;
            if (job.mask) {
                const uint8_t* seen = mask(token(r)) + start;
                for (int64_t i = 0; i < count; ++i) row[i] = seen[i] ? row[i] : -INFINITY;
            }
            const float shrink = softmax[r].add(row, padded);
            if (shrink != 1)
                for (int64_t i = 0; i < width; ++i) sums[r * width + i] *= shrink;
        }
        mix({scores, values, sums, rows, count, width, kKeyRun, h.values.token_stride, few});
    }

    for (int64_t r = 0; r < rows; ++r) {
        float* out = job.out + (sequence * h.tokens + token(r)) * h.queries * width + column(r);
        // Padding sees no key, and gets zeros as it does from torch.
        const float scale = softmax[r].total == 0 ? 0 : 1 / softmax[r].total;
        for (int64_t i = 0; i < width; ++i) out[i] = sums[r * width + i] * scale;
    }
}

}  // namespace
}  // namespace octavo

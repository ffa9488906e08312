// The rotary embedding, the write to the cache, and attention for a few tokens. All compute in float32.
#pragma once

#include "dots.h"
#include "rows.h"

namespace octavo {
namespace {

// RoPE on the first `rotary_dim` channels. Each channel of their first half pairs with that of the second half.
inline void apply_rotary(float* head, const float* cos, const float* sin, int64_t rotary_dim) {
    const int64_t half = rotary_dim / 2;
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cos[i] - b * sin[i];
        head[half + i] = b * cos[half + i] + a * sin[half + i];
    }
}

inline void cache_head(const float* head, int64_t width, Dtype dtype, void* to) {
    if (dtype == Dtype::kFloat32) return void(std::memcpy(to, head, width * 4));
    uint16_t* __restrict halves = static_cast<uint16_t*>(to);
    for (int64_t i = 0; i < width; ++i) halves[i] = to_float16(head[i]);
}

void rotate(const RotateJob& job, int64_t sequence, int64_t token) {
    const Heads& h = job.heads;
    const int64_t angles = ((job.shared_angles ? 0 : sequence) * h.tokens + token) * job.rotary_dim;
    float* head = h.row(sequence, token);
    for (int64_t i = 0; i < h.queries + h.shared; ++i, head += h.width) {
        const Norm& norm = i < h.queries ? job.query_norm : job.key_norm;
        if (norm.gains) normalise(norm, head, h.width, head);
        apply_rotary(head, job.cos + angles, job.sin + angles, job.rotary_dim);
        if (i < h.queries) continue;
        const int64_t place = h.length - h.tokens + token;
        cache_head(head, h.width, h.keys.dtype, h.keys.at(sequence, i - h.queries, place));
        cache_head(head + h.shared * h.width, h.width, h.values.dtype, h.values.at(sequence, i - h.queries, place));
    }
}

// Online softmax, as in FlashAttention: keys come in chunks, and the sums are rescaled whenever the maximum score rises.
// A row is one query head of one token.
struct Running {
    const int64_t rows, width;
    float *const queries, *const sums, *const scores;
    float tops[kQueryRows], totals[kQueryRows] = {};

    Running(int64_t rows, int64_t width, float* scratch)
        : rows(rows), width(width), queries(scratch), sums(queries + kQueryRows * width), scores(sums + kQueryRows * width) {
        std::memset(sums, 0, rows * width * 4);
        for (float& top : tops) top = -INFINITY;
    }

    // Turns a row's `count` scores into unnormalised probabilities. All but the first `shown` are masked out.
    void weigh(int64_t r, int64_t count, int64_t shown) {
        float* __restrict row = scores + r * kKeyRun;
        const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
        for (int64_t i = shown < 0 ? 0 : least(shown, count); i < padded; ++i) row[i] = -INFINITY;
        Floats highest = Floats{} + tops[r], sum = {};
        for (int64_t i = 0; i < padded; i += kLanes) {
            const Floats next = load<Floats>(row + i);
            highest = next > highest ? next : highest;
        }
        float top = tops[r];
        for (int lane = 0; lane < kLanes; ++lane) top = highest[lane] > top ? highest[lane] : top;
        const float base = top == -INFINITY ? 0 : top, shrink = bounded_exponential(tops[r] - base);
#pragma omp simd
        for (int64_t i = 0; i < padded; ++i) row[i] = bounded_exponential(row[i] - base);
        for (int64_t i = 0; i < padded; i += kLanes) sum += load<Floats>(row + i);
        sum_lanes<1>(&sum);
        tops[r] = top, totals[r] = totals[r] * shrink + sum[0];
        if (shrink != 1)
            for (int64_t i = 0; i < width; ++i) sums[r * width + i] *= shrink;
    }

    // A padding token attends to no key. Its output is zeros, as in torch.
    float divisor(int64_t r) const { return totals[r] == 0 ? 0 : 1 / totals[r]; }
};

// The rows from `first` on among those that read the KV head whose index is `shared`, and the keys that they may see.
struct QueryRows {
    const AttendJob& job;
    const int64_t sequence, shared, first, group = job.heads.queries / job.heads.shared;

    int64_t token(int64_t r) const { return (first + r) / group; }
    int64_t column(int64_t r) const { return (shared * group + (first + r) % group) * job.heads.width; }
    const float* query(int64_t r) const { return job.heads.row(sequence, token(r)) + column(r); }
    float* out(int64_t r) const {
        return job.out + (sequence * job.heads.tokens + token(r)) * job.heads.queries * job.heads.width + column(r);
    }
    const uint8_t* mask(int64_t t) const { return job.mask + sequence * job.mask_stride + t * job.mask_row_stride; }
    int64_t visible(int64_t t) const { return job.heads.length - (job.causal ? job.heads.tokens - 1 - t : 0); }

    // None of the first `rows` rows sees a key outside this range.
    std::pair<int64_t, int64_t> keys(int64_t rows) const {
        if (!job.mask) return {0, visible(token(rows - 1))};
        int64_t begin = job.heads.length, end = 0;
        for (int64_t t = token(0), last = token(rows - 1); t <= last; ++t) {
            const uint8_t* seen = mask(t);
            int64_t low = 0, high = job.heads.length;
            while (low < begin && !seen[low]) ++low;
            while (high > end && !seen[high - 1]) --high;
            begin = low, end = high;
        }
        return {begin, end};
    }
};

template <Dtype kDtype>
void attend_to(const QueryRows& q, int64_t rows, float* scratch) {
    const AttendJob& job = q.job;
    const Heads& h = job.heads;
    const int64_t width = h.width;
    const auto [begin, end] = q.keys(rows);
    Running run(rows, width, scratch);
    for (int64_t r = 0; r < rows; ++r) {
        const float* query = q.query(r);
        for (int64_t i = 0; i < width; ++i) run.queries[r * width + i] = query[i] * job.scale;
    }

    // Values are prefetched while the keys are multiplied, and the next keys while the values are. With few rows the
    // loop is memory-bound, and short chunks keep the memory traffic even.
    const int64_t step = rows <= kTileRows ? kKeyRun / 4 : kKeyRun, size = size_of(kDtype);
    for (int64_t start = begin; start < end; start += step) {
        const int64_t count = least(step, end - start);
        const void *keys = h.keys.at(q.sequence, q.shared, start), *values = h.values.at(q.sequence, q.shared, start);
        for (int64_t at = 0; start == begin && at < count * width * size; at += 64) prefetch(address_of(keys) + at);
        const FloatJob product = {run.queries, keys, kDtype, run.scores, rows, width, kKeyRun, h.keys.token_stride};
        dot_columns<kDtype>(product, 0, count, address_of(values));
        for (int64_t r = 0; r < rows; ++r) {
            if (job.mask) {
                float* __restrict scores = run.scores + r * kKeyRun;
                const uint8_t* seen = q.mask(q.token(r)) + start;
                for (int64_t i = 0; i < count; ++i) scores[i] = seen[i] ? scores[i] : -INFINITY;
            }
            run.weigh(r, count, q.visible(q.token(r)) - start);
        }
        const uintptr_t next_keys = address_of(keys) + count * h.keys.token_stride * size;
        mix<kDtype>({run.scores, values, run.sums, rows, count, width, kKeyRun, h.values.token_stride, width}, next_keys);
    }

    for (int64_t r = 0; r < rows; ++r) {
        float* out = q.out(r);
        const float scale = run.divisor(r);
        for (int64_t i = 0; i < width; ++i) out[i] = run.sums[r * width + i] * scale;
    }
}

void attend(const AttendJob& job, int64_t sequence, int64_t shared, int64_t first, int64_t rows, float* scratch) {
    const bool halves = job.heads.keys.dtype == Dtype::kFloat16;
    (halves ? attend_to<Dtype::kFloat16> : attend_to<Dtype::kFloat32>)({job, sequence, shared, first}, rows, scratch);
}

void attend_pages(const PagedJob& job, int64_t sequence, int64_t shared, int64_t first, int64_t rows, float* scratch) {
    constexpr Dtype kDtype = Dtype::kBfloat16;
    const int64_t group = job.heads / job.shared, width = job.width, page = job.page;
    const auto token = [&](int64_t r) { return job.starts[sequence] + (first + r) / group; };
    const auto column = [&](int64_t r) { return (shared * group + (first + r) % group) * width; };
    const auto visible = [&](int64_t r) { return job.lengths[sequence] - (job.starts[sequence + 1] - 1 - token(r)); };

    Running run(rows, width, scratch);
    for (int64_t r = 0; r < rows; ++r) {
        const uint16_t* query = job.queries + token(r) * job.query_stride + column(r);
        for (int64_t i = 0; i < width; ++i) run.queries[r * width + i] = float_at<kDtype>(query, i) * job.scale;
    }
    const auto keys_at = [&](int64_t start) {
        return job.cache + job.table[sequence * job.table_stride + start / page] * job.page_stride + shared * 2 * page * width;
    };
    for (int64_t at = 0; at < least(page, kKeyRun) * width * 2; at += 64) prefetch(address_of(keys_at(0)) + at);
    for (int64_t start = 0, count; start < visible(rows - 1); start += count) {
        const int64_t place = start % page;
        const uint16_t *keys = keys_at(start), *values = keys + page * width;
        count = least(least(kKeyRun, page - place), visible(rows - 1) - start);
        // A page's length is a multiple of the vector width, and the scores past its last token are masked out.
        const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
        std::memset(run.scores, 0, rows * kKeyRun * 4);
        mix<kDtype>({run.queries, keys + place, run.scores, rows, width, padded, width, page, kKeyRun}, address_of(values));
        for (int64_t r = 0; r < rows; ++r) run.weigh(r, count, visible(r) - start);
        mix<kDtype>({run.scores, values + place * width, run.sums, rows, count, width, kKeyRun, width, width}, address_of(keys_at(least(start + count, visible(rows - 1) - 1))));
    }
    for (int64_t r = 0; r < rows; ++r) {
        uint16_t* out = job.out + token(r) * job.heads * width + column(r);
        const float scale = run.divisor(r);
        for (int64_t i = 0; i < width; ++i) out[i] = to_bfloat16(run.sums[r * width + i] * scale);
    }
}

}  // namespace
}  // namespace octavo

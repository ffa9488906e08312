// Float32 matmuls with a plain row-major matrix, which cannot be repacked: the output head shares its memory with
// the embedding, and keys and values belong to transformers' cache.
#pragma once

#include "vectors.h"

namespace octavo {
namespace {

// The tile of accumulators. It leaves a register for a vector of each column, and one for a vector of a row.
constexpr int kTileColumns = kRegisters / 8, kTileRows = kRegisters == 32 ? 6 : 5;
// Two rows, as in decoding, need this many columns to hide the latency of a multiplication.
constexpr int kWideColumns = 4;

// `ahead` is the address that will be read next. Each step of a tile prefetches `stride` bytes more of it.
struct Lookahead {
    uintptr_t ahead;
    int64_t stride;
};

// Together, the passes over a matrix prefetch as many bytes from `ahead` as the matrix has.
template <Dtype kDtype>
Lookahead shared_among(int64_t rows, uintptr_t ahead) {
    const int64_t passes = (rows + kTileRows - 1) / kTileRows, columns = rows <= 2 ? kWideColumns : kTileColumns;
    return {ahead, int64_t(columns * kLanes * size_of(kDtype) + passes - 1) / passes};
}

template <Dtype kDtype, int kColumns, int kRows = kTileRows>
void dot_tile(const FloatJob& job, int64_t row, int rows, int64_t column, Lookahead& next) {
    if constexpr (kRows > 1)
        if (rows < kRows) return dot_tile<kDtype, kColumns, kRows - 1>(job, row, rows, column, next);
    const int64_t k = job.k, stride = job.stride, whole = k - k % kLanes;
    const float* x = job.x + row * k;
    Floats sums[kRows * kColumns] = {};
    uintptr_t ahead = next.ahead;
    for (int64_t i = 0; i < whole; i += kLanes, ahead += next.stride) {
        Floats w[kColumns];
#pragma GCC unroll 8
        for (int c = 0; c < kColumns; ++c) w[c] = floats_at<kDtype>(job.matrix, (column + c) * stride + i);
        for (size_t line = 0; line < kColumns * kLanes * size_of(kDtype); line += 64) prefetch(ahead + line);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
            Floats a = load<Floats>(x + r * k + i);
#pragma GCC unroll 8
            for (int c = 0; c < kColumns; ++c) sums[r * kColumns + c] += w[c] * a;
        }
    }
    next.ahead = ahead;
    sum_lanes<kRows * kColumns>(sums);
    Floats totals[(kRows * kColumns + kLanes - 1) / kLanes];
#pragma GCC unroll 8
    for (size_t v = 0; v < sizeof totals / sizeof *totals; ++v) totals[v] = sums[v];
    float* out = job.out + row * job.n + column;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
        std::memcpy(out + r * job.n, reinterpret_cast<const char*>(totals) + r * kColumns * 4, kColumns * 4);
    for (int64_t i = whole; i < k; ++i)
        for (int r = 0; r < kRows; ++r)
            for (int c = 0; c < kColumns; ++c)
                out[r * job.n + c] += x[r * k + i] * float_at<kDtype>(job.matrix, (column + c) * stride + i);
}

template <Dtype kDtype>
void dot_columns(const FloatJob& job, int64_t first, int64_t end, uintptr_t ahead) {
    const int64_t passes = (job.rows + kTileRows - 1) / kTileRows;
    Lookahead next = shared_among<kDtype>(job.rows, ahead);
    for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = int((job.rows - row) / (passes - pass));
        int64_t column = first;
        for (; job.rows <= 2 && column + kWideColumns <= end; column += kWideColumns)
            dot_tile<kDtype, kWideColumns, 2>(job, row, rows, column, next);
        for (; column + kTileColumns <= end; column += kTileColumns)
            dot_tile<kDtype, kTileColumns>(job, row, rows, column, next);
        for (; column < end; ++column) dot_tile<kDtype, 1>(job, row, rows, column, next);
        row += rows;
    }
}

void dots(const FloatJob& job, int64_t first, int64_t end) {
    // With a single pass, only the next tile needs to be prefetched.
    const int64_t later = job.rows <= kTileRows ? first + kWideColumns : end;
    const uintptr_t ahead = address_of(job.matrix) + later * job.stride * size_of(job.dtype);
    if (job.dtype == Dtype::kFloat32) return dot_columns<Dtype::kFloat32>(job, first, end, ahead);
    if (job.dtype == Dtype::kBfloat16) return dot_columns<Dtype::kBfloat16>(job, first, end, ahead);
    dot_columns<Dtype::kFloat16>(job, first, end, ahead);
}

// out[rows, width] += shares[rows, count] times values[count, width]
struct Mix {
    const float* shares;
    const void* values;
    float* out;
    int64_t rows, count, width, share_stride, value_stride, out_stride;
};

template <Dtype kDtype, int kVectors, int kRows = kTileRows>
void mix_tile(const Mix& job, int64_t row, int rows, int64_t column, Lookahead& next) {
    if constexpr (kRows > 1)
        if (rows < kRows) return mix_tile<kDtype, kVectors, kRows - 1>(job, row, rows, column, next);
    const Mix m = job;
    Floats sums[kRows][kVectors] = {};
    uintptr_t ahead = next.ahead;
    for (int64_t i = 0; i < m.count; ++i, ahead += next.stride) {
        for (size_t line = 0; line < kVectors * kLanes * size_of(kDtype); line += 64) prefetch(ahead + line);
        Floats values[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) values[v] = floats_at<kDtype>(m.values, i * m.value_stride + column + v * kLanes);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
            for (int v = 0; v < kVectors; ++v) sums[r][v] += values[v] * m.shares[(row + r) * m.share_stride + i];
    }
    next.ahead = ahead;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
            float* out = m.out + (row + r) * m.out_stride + column + v * kLanes;
            store(out, load<Floats>(out) + sums[r][v]);
        }
}

template <Dtype kDtype>
void mix(const Mix& m, uintptr_t ahead) {
    Lookahead next = shared_among<kDtype>(m.rows, ahead);
    for (int64_t row = 0; row < m.rows; row += kTileRows) {
        const int rows = int(least(kTileRows, m.rows - row));
        int64_t column = 0;
        for (; m.rows <= 2 && column + kWideColumns * kLanes <= m.width; column += kWideColumns * kLanes)
            mix_tile<kDtype, kWideColumns, 2>(m, row, rows, column, next);
        for (; column + kTileColumns * kLanes <= m.width; column += kTileColumns * kLanes)
            mix_tile<kDtype, kTileColumns>(m, row, rows, column, next);
        for (; column + kLanes <= m.width; column += kLanes) mix_tile<kDtype, 1>(m, row, rows, column, next);
        for (; column < m.width; ++column)
            for (int64_t r = row; r < row + rows; ++r)
                for (int64_t i = 0; i < m.count; ++i)
                    m.out[r * m.out_stride + column] +=
                        m.shares[r * m.share_stride + i] * float_at<kDtype>(m.values, i * m.value_stride + column);
    }
}

}  // namespace
}  // namespace octavo

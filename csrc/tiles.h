// The quantized matmul, written once. An instruction set describes each scheme's version in a struct P:
//
//   Rounding, Value   how activations are quantized, and the type they are held in; a word is 4 bytes of Values
//   Sum               the vector that accumulates: 32-bit integers or floats
//   kRows, kVectors   the tile: rows by vectors of columns, all held in registers
//   kSpan             most K values summed in a register before they move to the totals
//   kRun, total(sum)  if Sum has 16 bits: the steps that it can hold, and its pairs of lanes added up in 32 bits
//   kOffset, kGain    decode() gives (weight + kOffset) * kGain
//   decode(codes)     one vector of weights, laid out like the words
//   dot(sum, w, a)    sum + the products in each 32-bit lane
#pragma once

#include <type_traits>

#include "activations.h"

namespace octavo {
namespace {

template <class P>
struct Shape {
    static constexpr int kDepth = 4 / sizeof(typename P::Value);
    static constexpr int kPanel = kLanes * P::kVectors, kStepBytes = kPanel * kDepth;
    // Unsigned, because the codes of a row with NaN are arbitrary and may wrap.
    using Total = std::conditional_t<P::Rounding::kExact, uint32_t, float>;
};

// The prefetch distances in bytes when there is only one tile, which is memory-bound, and for each stream of one row.
constexpr int kTileAhead = 16384, kStreamAhead = kLanes > 8 ? 1024 : 512;
// W8A8's 32-bit totals hold this many K values, as 65,536 * 255 * 128 < 2^31.
constexpr int64_t kHeldValues = 65536;

#define OCTAVO_INLINE __attribute__((always_inline))

// The value from which a register accumulates `run`, which is 0 if P has no runs.
template <class P>
OCTAVO_INLINE inline typename P::Sum start_of(const Runs<P>* runs, int64_t run) {
    if constexpr (P::kRun > 0) return typename P::Sum(Ints{} + int32_t(runs->starts[run]));
    return typename P::Sum{};
}

template <class P>
OCTAVO_INLINE inline void add_to_totals(typename P::Sum sum, const float* row_scale, const float* scales,
                                        typename Shape<P>::Total* totals) {
    using Totals = Vector<typename Shape<P>::Total, kLanes>;
    Totals part;
    if constexpr (P::kRun > 0)
        part = Totals(P::total(sum));
    else if constexpr (P::Rounding::kExact)
        part = Totals(__builtin_convertvector(sum, Ints));
    else
        part = __builtin_convertvector(sum, Floats) * (*row_scale * load<Floats>(scales));
    store(totals, part + load<Totals>(totals));
}

// Without runs, a whole segment is one.
template <class P>
OCTAVO_INLINE inline int64_t count_runs(int64_t steps) {
    if constexpr (P::kRun > 0) return steps / P::kRun;
    return 1;
}

template <class P, class Step>
OCTAVO_INLINE inline void for_steps(int64_t run, int64_t steps, Step step) {
    if constexpr (P::kRun > 0) {
#pragma GCC unroll 8
        for (int i = 0; i < P::kRun; ++i) step(run * P::kRun + i);
    } else {
#pragma GCC unroll 2
        for (int64_t i = 0; i < steps; ++i) step(i);
    }
}

// Adds one row's spills to its totals. `weights(step, vector)` gives decoded weights.
template <class P, class Read>
OCTAVO_INLINE inline void add_spills(const Runs<P>& runs, Read weights, uint32_t* totals) {
    using Totals = Vector<uint32_t, kLanes>;
    Ints sums[P::kVectors] = {};
    for (const auto *spill = runs.spills, *end = spill + runs.count; spill != end; ++spill)
#pragma GCC unroll 8
        for (int v = 0; v < P::kVectors; ++v)
            sums[v] += P::total(P::dot(typename P::Sum{}, weights(spill->step, v), Ints{} + int32_t(spill->word)));
#pragma GCC unroll 8
    for (int v = 0; v < P::kVectors; ++v) store(totals + v * kLanes, load<Totals>(totals + v * kLanes) + Totals(sums[v]));
}

// One segment of one panel, against a few rows.
template <class P>
struct Tile {
    const uint8_t* codes;
    Ints* decoded;
    const uint32_t* words;
    const Runs<P>* runs;
    const float *row_scales, *scales;
    typename Shape<P>::Total* totals;
    int64_t steps;
    uintptr_t ahead;  // codes to prefetch
    int64_t ahead_stride;
};

// The first tile of a segment decodes the weights, and keeps them if more tiles follow.
enum class Weights { kDecode, kDecodeAndKeep, kKept };

template <class P, Weights kWeights, int kRows = P::kRows>
__attribute__((noinline)) void multiply_tile(const Tile<P>& tile, int rows) {
    if constexpr (kRows > 1)
        if (rows < kRows) return multiply_tile<P, kWeights, kRows - 1>(tile, rows);
    using S = Shape<P>;
    Tile<P> t = tile;  // a copy that no store below can alias, so it stays in registers
    // Enough prefetches to cover every cache line of the weights, whether one tile issues them or several share them.
    constexpr int kFetches = (S::kStepBytes - 1) / (kWeights == Weights::kDecode ? 64 : 128) + 1;
    const auto decoded = [&](int64_t step, int v) { return P::decode(t.codes + step * S::kStepBytes + v * kLanes * S::kDepth); };
    const auto kept = [&](int64_t step, int v) -> Ints& { return t.decoded[step * P::kVectors + v]; };
    const uint32_t* words[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) words[r] = t.words + r * t.steps;

    for (int64_t run = 0; run < count_runs<P>(t.steps); ++run) {
        typename P::Sum sums[kRows][P::kVectors];
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
            for (int v = 0; v < P::kVectors; ++v) sums[r][v] = start_of(t.runs + r, run);
        for_steps<P>(run, t.steps, [&](int64_t step) OCTAVO_INLINE {
            for (int i = 0; i < kFetches; ++i) prefetch(t.ahead + i * (t.ahead_stride / kFetches));
            t.ahead += t.ahead_stride;
            Ints w[P::kVectors];
#pragma GCC unroll 8
            for (int v = 0; v < P::kVectors; ++v) {
                w[v] = kWeights == Weights::kKept ? kept(step, v) : decoded(step, v);
                if (kWeights == Weights::kDecodeAndKeep) kept(step, v) = w[v];
            }
#pragma GCC unroll 8
            for (int r = 0; r < kRows; ++r) {
                const auto a = Ints{} + load<int32_t>(words[r] + step);
#pragma GCC unroll 8
                for (int v = 0; v < P::kVectors; ++v) sums[r][v] = P::dot(sums[r][v], w[v], a);
            }
        });
        // The totals do not fit in registers. Unless their address is hidden, the compiler keeps a second copy of them.
        asm volatile("" : "+r"(t.totals));
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
            for (int v = 0; v < P::kVectors; ++v)
                add_to_totals<P>(sums[r][v], t.row_scales + r, t.scales + v * kLanes, t.totals + r * S::kPanel + v * kLanes);
    }
    if constexpr (P::kRun > 0) {
        const auto weights = [&](int64_t step, int v) { return kWeights == Weights::kDecode ? decoded(step, v) : kept(step, v); };
        for (int r = 0; r < kRows; ++r) add_spills(t.runs[r], weights, t.totals + r * S::kPanel);
    }
}

// `totals` is [row][column].
template <class P, class Total>
void write_rows(const Job& shared_job, int64_t panel, int64_t first_row, int64_t rows, Total* __restrict totals) {
    constexpr int kPanel = Shape<P>::kPanel;
    const Job job = shared_job;  // a copy that no store below can alias
    const int64_t first = panel * kPanel, columns = least(kPanel, job.n - first);
    float biases[kPanel] = {};
    if (job.bias) std::memcpy(biases, job.bias + first, columns * 4);
    for (int64_t row = first_row; row < first_row + rows; ++row, totals += kPanel) {
        const int64_t at = job.out_start + row * job.out_stride + first;
        float values[kPanel];
        if constexpr (P::Rounding::kExact) {
            if (job.column_sums) {
                // The sum of (code - zero) * weight. A difference is at most 255, so this fits wherever the totals do.
                const Total zero = Total(job.row_zeros[row]);
                for (int c = 0; c < kPanel; ++c) totals[c] -= zero * Total(job.column_sums[first + c]);
            }
            const Total offset = Total(P::kOffset * job.row_sums[row]);
            const auto sum = [&](int64_t c) { return std::make_signed_t<Total>(totals[c] - offset); };
            if (job.output == Output::kSums) {
                for (int64_t c = 0; c < columns; ++c) static_cast<int64_t*>(job.out)[at + c] = sum(c);
                continue;
            }
#pragma omp simd
            for (int c = 0; c < kPanel; ++c) values[c] = float(sum(c)) * (job.row_scales[row] * job.scales[first + c]);
        } else {
#pragma omp simd
            for (int c = 0; c < kPanel; ++c) values[c] = totals[c] * (1 / P::kGain);
        }
        if (job.bias)
#pragma omp simd
            for (int c = 0; c < kPanel; ++c) values[c] += biases[c];
        if (job.output == Output::kBfloat16) {
            uint16_t* __restrict out = static_cast<uint16_t*>(job.out) + at;
            for (int64_t c = 0; c < columns; ++c) out[c] = to_bfloat16(values[c]);
        } else if (float* out = static_cast<float*>(job.out) + at; columns == kPanel) {
            for (int c = 0; c < kPanel; c += kLanes) store(out + c, load<Floats>(values + c));
        } else {
            std::memcpy(out, values, columns * 4);
        }
    }
}

template <class P>
void multiply(const Job& job, int64_t panel, int64_t first, int64_t count, void* scratch) {
    using S = Shape<P>;
    auto* carried = static_cast<int64_t*>(scratch);
    auto* totals = reinterpret_cast<typename S::Total*>(carried + kBatchRows * S::kPanel);
    std::memset(totals, 0, count * S::kPanel * sizeof *totals);
    const int64_t segments = job.groups * job.parts, bytes = job.steps * S::kStepBytes;
    const int tiles = int((count + P::kRows - 1) / P::kRows);
    // After this many segments, W8A8's totals are carried into 64 bits.
    constexpr int64_t kHeld = kHeldValues / P::kSpan;
    const bool carries = P::Rounding::kExact && segments > kHeld;
    if (carries) std::memset(carried, 0, count * S::kPanel * sizeof *carried);

    Tile<P> tile;
    tile.steps = job.steps;
    tile.decoded = reinterpret_cast<Ints*>(totals + kBatchRows * S::kPanel);
    // The tiles of a segment share the prefetching of the next, so that memory stays busy while they compute.
    tile.ahead_stride = (S::kStepBytes + tiles - 1) / tiles;
    for (int64_t segment = 0; segment < segments; ++segment) {
        tile.codes = job.codes + (panel * segments + segment) * bytes;
        tile.scales = job.scales + (panel * job.groups + segment / job.parts) * S::kPanel;
        tile.ahead = address_of(tile.codes) + (tiles == 1 ? kTileAhead : bytes);
        for (int i = 0, row = 0; i < tiles; ++i) {
            const int rows = (int(count) - row) / (tiles - i);
            tile.words = job.words + (segment * job.rows + first + row) * job.steps;
            tile.row_scales = job.row_scales + segment * job.rows + first + row;
            tile.runs = runs_of<P>(job, segment, first + row);
            tile.totals = totals + row * S::kPanel;
            if (tiles == 1)
                multiply_tile<P, Weights::kDecode>(tile, rows);
            else if (i == 0)
                multiply_tile<P, Weights::kDecodeAndKeep>(tile, rows);
            else
                multiply_tile<P, Weights::kKept>(tile, rows);
            tile.ahead += job.steps * tile.ahead_stride;
            row += rows;
        }
        if (carries && (segments - 1 - segment) % kHeld == 0)
            for (int64_t i = 0; i < count * S::kPanel; ++i) carried[i] += int32_t(totals[i]), totals[i] = 0;
    }
    if (carries)
        write_rows<P>(job, panel, first, count, carried);
    else
        write_rows<P>(job, panel, first, count, totals);
}

template <class P>
void multiply_row(const Job& job, int64_t first_panel, int64_t apart, void* scratch) {
    using S = Shape<P>;
    const int64_t segments = job.groups * job.parts, steps = job.steps, bytes = steps * S::kStepBytes;
    if (P::Rounding::kExact && segments * P::kSpan > kHeldValues) {
        for (int s = 0; s < kStreams; ++s) multiply<P>(job, first_panel + s * apart, 0, 1, scratch);
        return;
    }
    const int64_t stride = apart * segments * bytes;
    typename S::Total totals[kStreams][S::kPanel] = {};
    for (int64_t segment = 0; segment < segments; ++segment) {
        const uint8_t* codes = job.codes + (first_panel * segments + segment) * bytes;
        const uint32_t* words = job.words + segment * steps;
        const Runs<P>* runs = runs_of<P>(job, segment, 0);
        const auto at = [&](int s, int64_t step) { return codes + s * stride + step * S::kStepBytes; };
        const auto decoded = [&](int s, int64_t step, int v) { return P::decode(at(s, step) + v * kLanes * S::kDepth); };
        for (int64_t run = 0; run < count_runs<P>(steps); ++run) {
            typename P::Sum sums[kStreams][P::kVectors];
#pragma GCC unroll 4
            for (int s = 0; s < kStreams; ++s)
#pragma GCC unroll 8
                for (int v = 0; v < P::kVectors; ++v) sums[s][v] = start_of(runs, run);
            for_steps<P>(run, steps, [&](int64_t step) OCTAVO_INLINE {
                const auto a = Ints{} + load<int32_t>(words + step);
#pragma GCC unroll 4
                for (int s = 0; s < kStreams; ++s) {
                    for (int line = 0; line < S::kStepBytes; line += 64) prefetch(address_of(at(s, step)) + kStreamAhead + line);
#pragma GCC unroll 8
                    for (int v = 0; v < P::kVectors; ++v) sums[s][v] = P::dot(sums[s][v], decoded(s, step, v), a);
                }
            });
#pragma GCC unroll 4
            for (int s = 0; s < kStreams; ++s) {
                const float* scales = job.scales + ((first_panel + s * apart) * job.groups + segment / job.parts) * S::kPanel;
#pragma GCC unroll 8
                for (int v = 0; v < P::kVectors; ++v)
                    add_to_totals<P>(sums[s][v], job.row_scales + segment, scales + v * kLanes, totals[s] + v * kLanes);
            }
        }
        if constexpr (P::kRun > 0)
            for (int s = 0; s < kStreams; ++s) add_spills(*runs, [&](int64_t step, int v) { return decoded(s, step, v); }, totals[s]);
    }
    for (int s = 0; s < kStreams; ++s) write_rows<P>(job, first_panel + s * apart, 0, 1, totals[s]);
}

// The defaults for P.
struct Plain {
    static constexpr int kRows = 6, kVectors = kRegisters / 8;
    static constexpr int kOffset = 0, kRun = 0;
    static constexpr float kGain = 1;
    // The longest that W8A16 allows: 512 * 128 * 32767 < 2^31.
    static constexpr int kSpan = 512;
};

template <class R>
struct InFloats : Plain {
    using Rounding = R;
    using Value = float;
    using Sum = Floats;
    static Sum dot(Sum sum, Ints w, Ints a) { return sum + Floats(w) * Floats(a); }
};

// An E4M3 code, sign-extended and moved into a float16's fields, is its value over 256, subnormals included.
constexpr float kHalfGain = 0x1p-8f;
inline Ints through_half(Vector<uint16_t, kLanes> codes) {
    const Vector<uint16_t, kLanes> halves = codes << 7 & 0xbfff;
    return Ints(floats_at<Dtype::kFloat16>(&halves, 0));
}

template <class P>
constexpr Product product() {
    return {Shape<P>::kPanel, Shape<P>::kDepth, P::kSpan, P::kRun, P::kRun ? sizeof(Runs<P>) : 0, prepare<P>, multiply<P>, multiply_row<P>};
}

}  // namespace
}  // namespace octavo

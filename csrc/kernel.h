// What an instruction set provides, and the work it is handed. Kernels own no threads and no memory.
#pragma once

#include <cstdint>

namespace octavo {

// Most rows that a kernel is handed at once. Their running totals must stay in the level-2 cache.
constexpr int64_t kBatchRows = 256;

// out[rows, n] = x[rows, k] times the transposed weight, plus bias.
//
// The weight is cut along N into panels and along K into segments, and stored as
// [panel][segment][step][column][depth], padded with zeros. Each group of weights that shares a scale is `parts`
// segments long; a per-channel weight is one group.
struct Job {
    const float* x;
    const uint8_t* codes;
    const float* scales;  // [panel][group][column]
    const float* bias;    // [n], or null
    float input_scale;    // one scale for every row, which then clips; 0 gives each row its own
    float* out;
    int64_t* sums;  // W8A8 only: if set, gets the integer sums in place of `out`
    int64_t rows, k, n, groups, parts, steps;

    // Filled by `prepare`, read by `multiply`.
    uint32_t* words;    // [segment][row][step]: `depth` rounded activations each
    float* row_scales;  // [segment][row]
    int64_t* row_sums;  // [row]: W8A8 only
};

struct Product {
    int panel;  // columns in a panel
    int depth;  // K values that one instruction sums in a 32-bit lane
    int span;   // most K values in a segment
    // Rounds one row of activations.
    void (*prepare)(const Job&, int64_t row);
    // Finishes one panel's columns. `scratch` is 64-byte aligned and holds
    // kBatchRows * panel doubles, then steps * panel words.
    void (*multiply)(const Job&, int64_t panel, void* scratch);
};

// out[rows, n] = x[rows, k] times a plain bfloat16 or float16 weight [n, k], transposed.
struct HalfJob {
    const float* x;
    const uint16_t* weight;
    float* out;
    int64_t rows, k, n;
    bool bfloat16;
};

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

// Weights to codes, with one scale for each run of `group_size`. The scales are floats that `scale_dtype` holds.
struct RoundJob {
    const void* weights;
    Dtype dtype, scale_dtype;
    bool fp8;
    bool narrow;  // the scale is the nearest to the largest weight over 127, as NPU tools have it
    bool search;  // for the scale with the least squared error, where otherwise the largest weight decides
    int8_t* codes;
    float* scales;
    int64_t groups, group_size;
};

// GPTQ takes this many columns of a weight at a time, in strips of this many rows, whose errors fill 32 KiB.
constexpr int64_t kSolveColumns = 128, kStripRows = 64;

// Rounds `k` columns of a weight in turn, each aiming to make up for the errors of those before it.
// Arrays are [k, n], the transpose of the weight, so that vectors run along its independent rows.
struct SolveJob {
    const float* weights;
    const float* scales;
    const float* feedback;  // [k, k]: how much of column j's error column i takes, at [i, j], for j < i
    float* targets;         // in: what earlier blocks pass on; out: the values that are rounded, over their scales
    float* errors;          // out: the weights less their rounded values
    int64_t k, n;
    bool fp8;
};

struct Kernel {
    Product w8a8, w8a16, fp8;
    void (*half)(const HalfJob&, int64_t column);
    void (*round_group)(const RoundJob&, int64_t group);
    void (*solve_strip)(const SolveJob&, int64_t strip);
};

extern const Kernel portable, avx2, avx512;
extern const Product avx512bf16_fp8;

void run(const Product& product, Job job, int threads);
void run(const Kernel& kernel, const HalfJob& job, int threads);
void run(const Kernel& kernel, const RoundJob& job, int threads);
void run(const Kernel& kernel, const SolveJob& job, int threads);

}  // namespace octavo

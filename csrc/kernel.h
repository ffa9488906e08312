// The functions that each instruction set provides, and their arguments. Kernels own no threads and no memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };
enum class Activation { kSilu, kGeluTanh, kGelu, kSigmoid };

static constexpr size_t size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// The most rows that one matmul takes at a time. Their accumulators must stay in the level-2 cache.
constexpr int64_t kBatchRows = 256;

// One row is bound by memory. A core reads this many distant runs of it at once about a third faster than it reads one.
constexpr int kStreams = 4;

struct Product;

// The weight is cut along N into panels and along K into segments, and stored as
// [panel][segment][step][column][depth], padded with zeros. Each group of weights that shares a scale is `parts`
// segments long; a per-channel weight is one group.
struct Weight {
    const Product* product;
    const uint8_t* codes;
    const float* scales;  // [panel][group][column]
    const float* bias;    // [n], or null
    float input_scale;    // the static activation scale, or 0 for a dynamic scale for each row
    int64_t k, n, groups, parts, steps;
    int64_t input_group = 0;    // FP8 only: the inputs that share a scale, in whole groups of weights. 0 is all of a row.
    bool power_of_two = false;  // such a scale is rounded up to a power of two, as in MXFP8
    // Dynamic W8A8 only: the sum of each column's codes, [panel][column]. With these, each row has a zero point.
    const int32_t* column_sums = nullptr;
};

enum class Output { kFloat32, kBfloat16, kSums };  // kSums is W8A8's unscaled accumulators, as int64

// out[rows, n] = x[rows, k] times the transposed weight, plus bias.
struct Job : Weight {
    int64_t rows;
    void* out;
    Output output;
    int64_t out_start, out_stride;  // in elements

    // Filled by `prepare`, read by `multiply`.
    uint32_t* words;     // [segment][row][step]: `depth` quantized activations each
    float* row_scales;   // [segment][row]
    int64_t* row_sums;   // [row]: W8A8 only
    int32_t* row_zeros;  // [row]: the zero points, which are 0 unless the weight has `column_sums`
    void* runs;          // [segment][row]: `run_bytes` each
};

// The matmul of one scheme on one instruction set.
struct Product {
    int panel;  // columns in a panel
    int depth;  // K values that one instruction sums in a 32-bit lane
    int span;   // most K values in a segment
    // If sums have 16 bits: the steps in a run, of which a segment has a whole number, and the size of `Runs`. Else 0.
    int run, run_bytes;
    // Quantizes one row of activations.
    void (*prepare)(const Job&, int64_t row, const float* x);
    // Computes one panel's columns for some rows. `scratch` is 64-byte aligned and holds
    // 3 * kBatchRows + steps words for each column.
    void (*multiply)(const Job&, int64_t panel, int64_t first, int64_t rows, void* scratch);
    // The same for a job of one row, in kStreams panels that lie `apart` panels from each other.
    void (*multiply_row)(const Job&, int64_t panel, int64_t apart, void* scratch);
};

// out[rows, n] = x[rows, k] times a plain float matrix [n, k], transposed.
struct FloatJob {
    const float* x;
    const void* matrix;
    Dtype dtype;
    float* out;
    int64_t rows, k, n, stride;
};

// RMSNorm: divides by the root mean square, and multiplies by the gains plus the offset.
struct Norm {
    const float* gains;
    float offset, epsilon;
};

// LayerNorm: subtracts the mean, divides by the standard deviation, multiplies by the gains and adds the biases.
struct LayerNorm {
    const float *gains, *biases;
    float epsilon;
};

// Keys or values, [sequence][head][token][width], in float32 or float16.
struct States {
    void* data;
    Dtype dtype;
    int64_t sequence_stride, head_stride, token_stride;
    __attribute__((always_inline)) void* at(int64_t sequence, int64_t head, int64_t token) const {
        const int64_t index = sequence * sequence_stride + head * head_stride + token * token_stride;
        return static_cast<char*>(data) + index * size_of(dtype);
    }
};

struct Heads {
    float* projected;  // [sequence][token]: the heads of the queries, of the keys and of the values
    States keys, values;
    int64_t sequences, tokens, queries, shared, width, length;  // `shared` counts KV heads, and `length` keys
    __attribute__((always_inline)) float* row(int64_t sequence, int64_t token) const {
        return projected + (sequence * tokens + token) * (queries + 2 * shared) * width;
    }
};

// Applies the norms and RoPE to queries and keys in place, then writes the new tokens to the end of the KV cache.
struct RotateJob {
    Heads heads;
    Norm query_norm, key_norm;  // skipped if their gains are null
    const float *cos, *sin;     // [sequence][token][rotary_dim]
    bool shared_angles;         // all sequences use the same cos and sin
    int64_t rotary_dim;
};

// Attention takes this many rows of queries against this many keys at a time, so that each step fits the level-1 cache.
constexpr int64_t kQueryRows = 30, kKeyRun = 128;
// The same for a prompt of at least kPromptTokens, whose vectors run along the rows.
constexpr int64_t kPromptRows = 32, kPromptKeys = 48, kPromptTokens = 64;

struct AttendJob {
    Heads heads;
    float scale;
    bool causal;          // the tokens are the last ones, and each sees the keys up to its own; never with a mask
    const uint8_t* mask;  // [sequence][token][length], or null
    int64_t mask_stride, mask_row_stride;
    float* out;  // [sequence][token][query head][width]
};

// Causal attention on the bfloat16 pages of vLLM's CPU backend. A sequence's queries are its last tokens.
struct PagedJob {
    const uint16_t* queries;  // [token][head][width]
    const uint16_t* cache;    // [page][KV head]: keys as [width][token], then values as [token][width]
    uint16_t* out;
    const int32_t *starts, *lengths, *table;  // for each sequence: its first query, its number of keys, and its pages
    int64_t sequences, heads, shared, width, page, query_stride, page_stride, table_stride;
    float scale;
};

// Gated DeltaNet, from its input projections to the input of its output projection. There are `key_heads` of queries
// and of keys, which `heads` of values share.
struct DeltaJob {
    const float* projected;      // [sequence][token]: queries, keys, values, and the output's gates
    const float *rates, *steps;  // [sequence][token][head]: the inputs of the update's rate, and of the decay
    const float* filters;        // [channel][tap]: the causal convolution of queries, keys and values
    float* history;              // [sequence][channel][tap]: its last inputs, updated in place
    const float *log_decays, *step_biases;  // [head]
    Norm norm;
    float* states;  // [sequence][head][key_width][value_width], updated in place
    float* out;     // [sequence][token][head][value_width]
    int64_t sequences, tokens, key_heads, heads, key_width, value_width, taps;
};

// Round-to-nearest, with one scale for every `group_size` weights. Each scale is exactly representable in `scale_dtype`.
struct RoundJob {
    const void* weights;
    Dtype dtype, scale_dtype;
    bool fp8;
    bool narrow;  // the scale is absmax / 127, rounded to nearest, as in NPU tools
    bool search;  // search for the scale with the least squared error, instead of using absmax
    int8_t* codes;
    float* scales;
    int64_t groups, group_size;
};

// GPTQ takes this many columns of a weight at a time, in strips of this many rows, whose errors fill 32 KiB.
constexpr int64_t kSolveColumns = 128, kStripRows = 64;

// Quantizes `k` columns of a weight in turn, each compensating for the errors of the columns before it.
// Arrays are [k, n], the transpose of the weight, so that vectors run along its independent rows.
struct SolveJob {
    const float* weights;
    const float* scales;
    const float* feedback;  // [k, k]: how much of column j's error column i takes, at [i, j], for j < i
    float* targets;         // in: the updates from earlier blocks; out: the values to round, divided by their scales
    float* errors;          // out: the weights minus their rounded values
    int64_t k, n;
    bool fp8;
};

struct Kernel {
    Product w8a8, w8a8_asymmetric, w8a16, fp8;
    void (*dots)(const FloatJob&, int64_t first_column, int64_t end);
    void (*widen)(const void* halves, Dtype, int64_t count, float* to);
    // `ups` is null for an MLP without a gate.
    void (*gate)(Activation, const float* gates, const float* ups, int64_t count, float* to);
    void (*add_share)(const float* from, float share, int64_t count, float* to);
    void (*normalise)(const Norm&, const float* x, int64_t count, float* to);
    void (*add_and_normalise)(const LayerNorm&, const float* x, const float* residual, int64_t count, float* to);
    void (*rotate)(const RotateJob&, int64_t sequence, int64_t token);
    // `scratch` holds kQueryRows * (2 * width + kKeyRun) floats.
    void (*attend)(const AttendJob&, int64_t sequence, int64_t shared, int64_t first_row, int64_t rows, float* scratch);
    // `scratch` holds 2 * width * (kPromptRows + kPromptKeys) + kPromptRows * kPromptKeys floats.
    void (*attend_prompt)(const AttendJob&, int64_t sequence, int64_t shared, int64_t first_row, int64_t rows, float* scratch);
    void (*attend_pages)(const PagedJob&, int64_t sequence, int64_t shared, int64_t first_row, int64_t rows, float* scratch);
    // `scratch` holds (2 * key_width + value_width) * (2 * taps + 1) + value_width floats.
    void (*delta_rule)(const DeltaJob&, int64_t sequence, int64_t head, float* scratch);
    void (*round_group)(const RoundJob&, int64_t group);
    void (*solve_strip)(const SolveJob&, int64_t strip);
};

extern const Kernel portable, avx2, avx512bw, neon;
// These replace some matmuls of the kernel that has the same vector width.
extern const Product avxvnni_w8a8, avxvnni_w8a16, avx512vnni_w8a8, avx512vnni_w8a16, avx512bf16_fp8;

}  // namespace octavo

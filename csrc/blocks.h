// Whole transformer blocks, and the mixture of experts in one. Nothing here checks a shape.
#pragma once

#include <variant>

#include "driver.h"

namespace octavo {

// One MLP or, with a router, a mixture of experts. That takes the `top_k` of the router's softmax.
struct FeedForward {
    const std::vector<Mlp>* mlps;
    Activation activation;
    const float* router = nullptr;  // [expert][width]
    int64_t top_k = 0;
    bool renormalise = false;  // the chosen experts' weights are scaled to sum to 1
    // An expert that takes every token, with the sigmoid of its gate as the weight.
    const Mlp* shared = nullptr;
    const float* shared_gate = nullptr;  // [width]
};

// The jobs of a mixer read the block's `projected`, and write its `mixed`.
struct Attention {
    RotateJob rotate;
    AttendJob attend;
    // In Qwen3.5, each head of the queries is followed by a gate for its output. This has room for those, or is null.
    float* gates;
};

struct DeltaNet {
    DeltaJob job;
    FloatJob rates, steps;  // from the block's `normed`
};

// x += multiplier * output(mixer(project(norm(x)))), and then the same with the feed-forward layer if there is one.
struct DecoderBlock {
    const Layer *project, *output;
    std::variant<Attention, DeltaNet> mixer;
    const FeedForward* feed_forward;
    Norm before, between;
    float multiplier;
};

// The rows that pass through decoder blocks. `normed` and `added` are as wide as `x`, which is updated in place.
struct Activations {
    int64_t rows;
    float *x, *normed, *added, *projected, *mixed;
};

// BERT's: x = norm(x + attention(x)), and then the same with the MLP.
struct EncoderBlock {
    const Layer *project, *output;
    const Mlp* mlp;
    Activation activation;
    LayerNorm between, after;
    AttendJob attend;  // its pointers to activations are left for `run_block` to set
};

void run_feed_forward(const Kernel&, const FeedForward&, const float* x, int64_t rows, float* out, int threads);
// `normed` is left with the feed-forward layer's input.
void run_block(const Kernel&, const DecoderBlock&, const Activations&, int threads);
void run_block(const Kernel&, const EncoderBlock&, const float* x, float* out, int threads);

}  // namespace octavo

// Whole transformer blocks, and the mixture of experts in one. Nothing here checks a shape.
#pragma once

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

// x += multiplier * attention(norm(x)), and then the same with the feed-forward layer if there is one.
struct DecoderBlock {
    const Layer *project, *output;
    const FeedForward* feed_forward;
    Norm before, between;
    float multiplier;
    RotateJob rotate;
    AttendJob attend;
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
// `x` is updated in place. `normed` and `added` are as large, and the first is left with the feed-forward layer's input.
void run_block(const Kernel&, const DecoderBlock&, float* x, float* normed, float* added, int threads);
void run_block(const Kernel&, const EncoderBlock&, const float* x, float* out, int threads);

}  // namespace octavo

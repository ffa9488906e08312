#include "blocks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "threads.h"

namespace octavo {
namespace {

Input floats(const float* x, int64_t rows) { return {x, Dtype::kFloat32, rows}; }

// Turns one token's logits into its chosen experts and their weights. `order` has room for every expert.
void choose_experts(const FeedForward& layer, float* logits, std::vector<int64_t>& order, int64_t* choices, float* shares) {
    const float top = *std::max_element(logits, logits + order.size());
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + layer.top_k, order.end(), [&](int64_t a, int64_t b) {
        // NaN sorts first, so that the order is defined and the NaN reaches the output.
        return std::isnan(logits[a]) ? !std::isnan(logits[b]) : logits[a] > logits[b];
    });
    float total = 0;
    for (int64_t i = 0, count = layer.renormalise ? layer.top_k : order.size(); i < count; ++i)
        total += logits[order[i]] = std::exp(logits[order[i]] - top);
    for (int64_t i = 0; i < layer.top_k; ++i) choices[i] = order[i], shares[i] = logits[order[i]] / total;
}

void add_shared_expert(const Kernel& kernel, const FeedForward& layer, const float* x, int64_t rows, float* out, int threads) {
    const int64_t width = width_of(layer.shared->down);
    auto* results = static_cast<float*>(buffer(Buffer::kShared, rows * (width + 1) * 4));
    float* gates = results + rows * width;
    run_mlp(kernel, *layer.shared, layer.activation, floats(x, rows), results, Output::kFloat32, threads);
    run(kernel, FloatJob{x, layer.shared_gate, Dtype::kFloat32, gates, rows, width, 1, width}, 1);
    for (int64_t row = 0; row < rows; ++row)
        kernel.add_share(results + row * width, 1 / (1 + std::exp(-gates[row])), width, out + row * width);
}

// Moves the gates out of the projected rows, and closes the gaps.
void take_out_gates(const Heads& h, float* gates) {
    const float* from = h.projected;
    float* to = h.projected;
    const auto move = [&](float*& target, int64_t count) { std::memmove(target, from, count * 4), target += count, from += count; };
    for (int64_t row = 0; row < h.sequences * h.tokens; ++row) {
        for (int64_t head = 0; head < h.queries; ++head) move(to, h.width), move(gates, h.width);
        move(to, 2 * h.shared * h.width);
    }
}

void mix(const Kernel& kernel, const Attention& attention, int threads) {
    const Heads& h = attention.attend.heads;
    if (attention.gates) take_out_gates(h, attention.gates);
    run(kernel, attention.rotate, threads);
    run(kernel, attention.attend, threads);
    if (!attention.gates) return;
    // The kernel cannot work in place, and the projections are no longer needed.
    const int64_t count = h.sequences * h.tokens * h.queries * h.width;
    kernel.gate(Activation::kSigmoid, attention.gates, attention.attend.out, count, h.projected);
    std::copy_n(h.projected, count, attention.attend.out);
}

void mix(const Kernel& kernel, const DeltaNet& delta_net, int threads) {
    run(kernel, delta_net.rates, threads);
    run(kernel, delta_net.steps, threads);
    run(kernel, delta_net.job, threads);
}

void run_sequences(const Kernel& kernel, const EncoderBlock& block, int64_t first, int64_t count, const float* x, float* out,
                   int threads) {
    AttendJob attend = block.attend;
    Heads& h = attend.heads;
    const int64_t width = h.queries * h.width, rows = count * h.tokens;
    x += first * h.tokens * width, out += first * h.tokens * width;
    auto* projected = static_cast<float*>(buffer(Buffer::kBlock, 5 * rows * width * 4));
    float *mixed = projected + 3 * rows * width, *added = mixed + rows * width;
    // Nothing is cached, so keys and values are read where they were projected.
    h.keys = h.values = {projected + width, Dtype::kFloat32, 3 * width * h.tokens, h.width, 3 * width};
    h.values.data = projected + 2 * width, h.projected = projected, h.sequences = count, attend.out = mixed;
    if (attend.mask) attend.mask += first * attend.mask_stride;

    const auto add_and_normalise = [&](const LayerNorm& norm, const float* residual) {
#pragma omp parallel for num_threads(team(threads, rows * width)) schedule(static)
        for (int64_t row = 0; row < rows; ++row)
            kernel.add_and_normalise(norm, added + row * width, residual + row * width, width, out + row * width);
    };
    run_linear(kernel, *block.project, floats(x, rows), projected, Output::kFloat32, threads);
    run(kernel, attend, threads);
    run_linear(kernel, *block.output, floats(mixed, rows), added, Output::kFloat32, threads);
    add_and_normalise(block.between, x);
    run_mlp(kernel, *block.mlp, block.activation, floats(out, rows), added, Output::kFloat32, threads);
    add_and_normalise(block.after, out);
}

}  // namespace

void run_feed_forward(const Kernel& kernel, const FeedForward& layer, const float* x, int64_t rows, float* out, int threads) {
    const std::vector<Mlp>& mlps = *layer.mlps;
    if (!layer.router) return run_mlp(kernel, mlps[0], layer.activation, floats(x, rows), out, Output::kFloat32, threads);
    const int64_t width = width_of(mlps[0].down), experts = mlps.size(), picks = rows * layer.top_k;
    auto* choices = static_cast<int64_t*>(buffer(Buffer::kRouting, picks * (8 + 4) + rows * experts * 4));
    float *shares = reinterpret_cast<float*>(choices + picks), *logits = shares + picks;
    run(kernel, FloatJob{x, layer.router, Dtype::kFloat32, logits, rows, width, experts, width}, threads);
    std::vector<int64_t> order(experts);
    for (int64_t row = 0; row < rows; ++row)
        choose_experts(layer, logits + row * experts, order, choices + row * layer.top_k, shares + row * layer.top_k);
    run_experts(kernel, mlps, layer.activation, floats(x, rows), {choices, shares, layer.top_k}, out, threads);
    if (layer.shared) add_shared_expert(kernel, layer, x, rows, out, threads);
}

void run_block(const Kernel& kernel, const DecoderBlock& block, const Activations& a, int threads) {
    const int64_t rows = a.rows, width = width_of(*block.output);
    run_norm(kernel, block.before, a.x, rows, width, a.normed, threads);
    run_linear(kernel, *block.project, floats(a.normed, rows), a.projected, Output::kFloat32, threads);
    std::visit([&](const auto& mixer) { mix(kernel, mixer, threads); }, block.mixer);
    run_linear(kernel, *block.output, floats(a.mixed, rows), a.added, Output::kFloat32, threads);
    kernel.add_share(a.added, block.multiplier, rows * width, a.x);
    run_norm(kernel, block.between, a.x, rows, width, a.normed, threads);
    if (!block.feed_forward) return;
    run_feed_forward(kernel, *block.feed_forward, a.normed, rows, a.added, threads);
    kernel.add_share(a.added, block.multiplier, rows * width, a.x);
}

void run_block(const Kernel& kernel, const EncoderBlock& block, const float* x, float* out, int threads) {
    // Sequences go in groups whose activations stay in the cache.
    const Heads& h = block.attend.heads;
    const int64_t size = std::max<int64_t>(1, kBatchRows / h.tokens), groups = ceil_div(h.sequences, size);
    // With enough groups, each thread takes whole ones and waits for no other. Those left over are shared.
    threads = usable_threads(threads);
    const int64_t whole = groups / threads * threads;
    const auto run_group = [&](int64_t group, int team) {
        const int64_t first = h.sequences * group / groups;
        run_sequences(kernel, block, first, h.sequences * (group + 1) / groups - first, x, out, team);
    };
#pragma omp parallel for num_threads(whole ? threads : 1) schedule(dynamic)
    for (int64_t group = 0; group < whole; ++group) run_group(group, 1);
    for (int64_t group = whole; group < groups; ++group) run_group(group, threads);
}

}  // namespace octavo

// Bindings for whole blocks, and for the feed-forward layer in one.
#include <algorithm>

#include "binding.h"
#include "blocks.h"
#include "threads.h"

namespace octavo {
namespace {

// The router's weight, how many experts a token takes, and whether their weights are scaled to sum to 1.
using RouterParts = std::tuple<Array<const float, 2>, int64_t, bool>;
// A LayerNorm's weight, bias and epsilon.
using LayerNormParts = std::tuple<Array<const float, 1>, Array<const float, 1>, float>;

struct BoundFeedForward {
    std::optional<RouterParts> router;
    std::optional<Array<const float, 2>> shared_gate;
    const Kernel* kernel;
    int64_t width;
    FeedForward layer;

    BoundFeedForward(const Mlps& mlps, std::optional<RouterParts> routing, const Mlps* shared,
                     std::optional<Array<const float, 2>> gate)
        : router(routing), shared_gate(gate), kernel(mlps.linears[0].first.kernel), width(mlps.linears[0].first.k()),
          layer{&mlps.mlps, mlps.activation} {
        const int64_t experts = mlps.mlps.size();
        require(mlps.maps(width) && (router || (experts == 1 && !shared)), "experts need a router");
        if (!router) return;
        const auto& [weight, top_k, renormalise] = *router;
        require(count_rows(weight, width) == experts && top_k > 0 && top_k <= experts, "the router does not fit the experts");
        layer.router = weight.data(), layer.top_k = top_k, layer.renormalise = renormalise;
        if (!shared) return;
        require(shared->maps(width) && shared->activation == mlps.activation && gate && count_rows(*gate, width) == 1,
                "the shared expert does not fit the others");
        layer.shared = &shared->mlps[0], layer.shared_gate = gate->data();
    }

    void run(Rows<const float> x, Rows<float> out, int threads) const {
        const int64_t rows = count_rows(x, width);
        require(count_rows(out, width) == rows, "the output needs one row for each row of the input");
        nb::gil_scoped_release unlocked;
        if (rows) run_feed_forward(*kernel, layer, x.data(), rows, out.data(), threads);
    }
};

// The norms of the heads, the softmax's scale, and whether the output is gated.
using AttentionParts = std::tuple<HeadNorms, double, bool>;
// A DeltaNet's own parameters, and the weights of in_proj_b and in_proj_a.
using DeltaNetParts = std::pair<DeltaParts, std::pair<Array<const float, 2>, Array<const float, 2>>>;
using MixerParts = std::variant<AttentionParts, DeltaNetParts>;

// What a decoder block keeps from one token to the next.
struct BoundBlock {
    const Linear &project, &output;
    MixerParts mixer;
    const BoundFeedForward* feed_forward;
    std::pair<NormParts, NormParts> norms;
    float multiplier;
};

// Attention's keys, values and mask, or DeltaNet's history and states.
using AttentionCache = std::tuple<Cached, Cached, Masking>;
using DeltaNetCache = std::pair<Array<float, 3>, Array<float, 4>>;
using BlockCall = std::pair<const BoundBlock*, std::variant<AttentionCache, DeltaNetCache>>;

struct Batch {
    int64_t sequences, tokens;
    const Angles& angles;
    const Activations& activations;
    float* spare;  // as large as `mixed`, twice
};

Attention mixer_of(const BoundBlock& block, const AttentionCache& cache, const Batch& batch) {
    require(std::holds_alternative<AttentionParts>(block.mixer), "DeltaNet takes no keys");
    const auto& [head_norms, scale, is_gated] = std::get<AttentionParts>(block.mixer);
    const auto& [keys, values, masking] = cache;
    const int64_t row = block.project.n - (is_gated ? block.output.k() : 0);
    const Heads heads = heads_of(batch.activations.projected, batch.sequences, batch.tokens, row, keys, values);
    require(heads.queries * heads.width == block.output.k(), "the heads do not fit the output layer");
    return {rotate_job(heads, head_norms, batch.angles), attend_job(heads, masking, scale, batch.activations.mixed),
            is_gated ? batch.spare : nullptr};
}

DeltaNet mixer_of(const BoundBlock& block, const DeltaNetCache& cache, const Batch& batch) {
    require(std::holds_alternative<DeltaNetParts>(block.mixer), "attention needs keys and values");
    const auto& [parts, rate_weights] = std::get<DeltaNetParts>(block.mixer);
    const Activations& a = batch.activations;
    DeltaJob job = delta_job(parts, batch.sequences, batch.tokens, block.project.n, cache.first, cache.second);
    require(job.heads * job.value_width == block.output.k(), "the heads do not fit the output layer");
    const auto product = [&, width = block.project.k()](const Array<const float, 2>& weight, float* out) {
        require(count_rows(weight, width) == job.heads, "each head needs its rates");
        return FloatJob{a.normed, weight.data(), Dtype::kFloat32, out, a.rows, width, job.heads, width};
    };
    const FloatJob rates = product(rate_weights.first, batch.spare);
    const FloatJob steps = product(rate_weights.second, batch.spare + a.rows * job.heads);
    job.projected = a.projected, job.rates = rates.out, job.steps = steps.out, job.out = a.mixed;
    return {job, rates, steps};
}

// Takes `x` through the blocks in turn. If the last has no feed-forward layer, `out` is twice as long, and its second
// half gets the input for the caller's own.
void decoder_blocks(const std::vector<BlockCall>& calls, Array<const float, 3> x, Angles angles, Rows<float> out, int threads) {
    const int64_t width = x.shape(2), rows = count_rows(x, width), size = rows * width;
    int64_t projected = 0, mixed = 0;
    for (const auto& [block, cache] : calls) {
        require(block && block->project.k() == width && block->output.n == width, "a block does not fit the input");
        require(block->feed_forward ? block->feed_forward->width == width : calls.size() == 1, "the MLP does not fit");
        projected = std::max(projected, rows * block->project.n), mixed = std::max(mixed, rows * block->output.k());
    }
    require(!calls.empty(), "there is no block");
    const BoundBlock& last = *calls.back().first;
    require(count_rows(out, width) == (last.feed_forward ? rows : 2 * rows), "the output has the wrong shape");
    auto* added = static_cast<float*>(buffer(Buffer::kBlock, (2 * size + projected + 3 * mixed) * 4));
    float *normed = last.feed_forward ? added + size : out.data() + size, *rest = added + 2 * size;
    const Activations activations = {rows, out.data(), normed, added, rest, rest + projected};
    const Batch batch = {int64_t(x.shape(0)), int64_t(x.shape(1)), angles, activations, rest + projected + mixed};

    std::vector<DecoderBlock> blocks;
    for (const BlockCall& call : calls) {
        const BoundBlock& block = *call.first;
        using Mixer = decltype(DecoderBlock::mixer);
        const Mixer mixer = std::visit([&](const auto& cache) { return Mixer(mixer_of(block, cache, batch)); }, call.second);
        blocks.push_back({&block.project.layer, &block.output.layer, mixer, block.feed_forward ? &block.feed_forward->layer : nullptr,
                          norm_of(block.norms.first, width), norm_of(block.norms.second, width), block.multiplier});
    }
    nb::gil_scoped_release unlocked;
    std::copy_n(x.data(), size, out.data());
    for (const DecoderBlock& block : blocks) run_block(*last.project.kernel, block, activations, threads);
}

LayerNorm layer_norm_of(const LayerNormParts& parts, int64_t width) {
    const auto& [gains, biases, epsilon] = parts;
    count_rows(gains, width), count_rows(biases, width);
    return {gains.data(), biases.data(), epsilon};
}

void encoder_block(const Linear& project, const Linear& output, const Mlps& mlps, std::pair<LayerNormParts, LayerNormParts> norms,
                   int64_t heads, float scale, Array<const float, 3> x, Masking masking, Rows<float> out, int threads) {
    const int64_t width = project.k(), rows = count_rows(x, width), sequences = x.shape(0), tokens = x.shape(1);
    require(project.n == 3 * width && output.k() == width && output.n == width && mlps.maps(width), "the layers do not fit");
    require(heads > 0 && width % heads == 0, "the heads do not fit the layers");
    require(count_rows(out, width) == rows, "the output has the wrong shape");
    const Heads shape = {nullptr, {}, {}, sequences, tokens, heads, heads, width / heads, tokens};
    const EncoderBlock block = {&project.layer, &output.layer, &mlps.mlps[0], mlps.activation, layer_norm_of(norms.first, width),
                                layer_norm_of(norms.second, width), attend_job(shape, masking, scale, nullptr)};
    nb::gil_scoped_release unlocked;
    if (rows) run_block(*project.kernel, block, x.data(), out.data(), threads);
}

}  // namespace

void define_blocks(nb::module_& module) {
    // These objects point into the layers that they are given, and so keep them alive.
    nb::class_<BoundFeedForward>(module, "FeedForward")
        .def(nb::init<const Mlps&, std::optional<RouterParts>, const Mlps*, std::optional<Array<const float, 2>>>(), "mlps"_a,
             "router"_a.none(), "shared"_a.none(), "shared_gate"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
        .def("run", &BoundFeedForward::run, "x"_a, "out"_a.noconvert(), "threads"_a);
    nb::class_<BoundBlock>(module, "DecoderBlock")
        .def(nb::init<const Linear&, const Linear&, MixerParts, const BoundFeedForward*, std::pair<NormParts, NormParts>, float>(),
             "project"_a, "output"_a, "mixer"_a, "feed_forward"_a.none(), "norms"_a, "multiplier"_a, nb::keep_alive<1, 2>(),
             nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>());
    // Neither the caches nor `out` may be converted, or results would be written to a temporary copy.
    module.def("decoder_blocks", decoder_blocks, "calls"_a.noconvert(), "x"_a, "angles"_a, "out"_a.noconvert(), "threads"_a);
    module.def("encoder_block", encoder_block, "project"_a, "output"_a, "mlps"_a, "norms"_a, "heads"_a, "scale"_a, "x"_a,
               "masking"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace octavo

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

// What a decoder block keeps from one token to the next.
struct BoundBlock {
    const Linear &project, &output;
    const BoundFeedForward* feed_forward;
    std::pair<NormParts, NormParts> norms;
    HeadNorms head_norms;
    float multiplier, scale;
};

// One call of a block: its keys, its values and its mask.
using BlockCall = std::tuple<const BoundBlock*, Cached, Cached, Masking>;

// Takes `x` through the blocks in turn. If the last has no feed-forward layer, `out` is twice as long, and its second
// half gets the input for the caller's own.
void decoder_blocks(const std::vector<BlockCall>& calls, Array<const float, 3> x, Angles angles, Rows<float> out, int threads) {
    const int64_t width = x.shape(2), rows = count_rows(x, width), size = rows * width;
    int64_t widest = 0;
    for (const auto& [block, keys, values, masking] : calls) {
        require(block && block->project.k() == width && block->output.n == width, "a block does not fit the input");
        require(block->feed_forward ? block->feed_forward->width == width : calls.size() == 1, "the MLP does not fit");
        widest = std::max(widest, block->output.k() + block->project.n);
    }
    require(!calls.empty(), "there is no block");
    const BoundBlock& last = *std::get<0>(calls.back());
    require(count_rows(out, width) == (last.feed_forward ? rows : 2 * rows), "the output has the wrong shape");
    auto* added = static_cast<float*>(buffer(Buffer::kBlock, (2 * size + rows * widest) * 4));
    float *normed = last.feed_forward ? added + size : out.data() + size, *mixed = added + 2 * size;

    std::vector<DecoderBlock> blocks;
    for (const auto& [block, keys, values, masking] : calls) {
        const Heads heads = heads_of(mixed + rows * block->output.k(), x.shape(0), x.shape(1), block->project.n, keys, values);
        require(heads.queries * heads.width == block->output.k(), "the heads do not fit the output layer");
        blocks.push_back({&block->project.layer, &block->output.layer, block->feed_forward ? &block->feed_forward->layer : nullptr,
                          norm_of(block->norms.first, width), norm_of(block->norms.second, width), block->multiplier,
                          rotate_job(heads, block->head_norms, angles), attend_job(heads, masking, block->scale, mixed)});
    }
    nb::gil_scoped_release unlocked;
    std::copy_n(x.data(), size, out.data());
    for (const DecoderBlock& block : blocks) run_block(*last.project.kernel, block, out.data(), normed, added, threads);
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
        .def(nb::init<const Linear&, const Linear&, const BoundFeedForward*, std::pair<NormParts, NormParts>, HeadNorms, float, float>(),
             "project"_a, "output"_a, "feed_forward"_a.none(), "norms"_a, "head_norms"_a, "multiplier"_a, "scale"_a,
             nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>());
    // Neither the caches nor `out` may be converted, or results would be written to a temporary copy.
    module.def("decoder_blocks", decoder_blocks, "calls"_a.noconvert(), "x"_a, "angles"_a, "out"_a.noconvert(), "threads"_a);
    module.def("encoder_block", encoder_block, "project"_a, "output"_a, "mlps"_a, "norms"_a, "heads"_a, "scale"_a, "x"_a,
               "masking"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace octavo

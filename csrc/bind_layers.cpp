// Quantized layers, as objects that are checked once and keep their arrays alive.
#include <algorithm>

#include "binding.h"
#include "threads.h"

namespace octavo {
namespace {

const Product& find_product(const Kernel& kernel, const std::string& scheme) {
    require(scheme == "w8a8" || scheme == "w8a16" || scheme == "fp8", "unknown scheme");
    return scheme == "w8a8" ? kernel.w8a8 : scheme == "w8a16" ? kernel.w8a16 : kernel.fp8;
}

// The kernel, the scheme, codes as [panel][group][part][step][column * depth], scales, bias, the input's scale, N, K,
// the size and kind of the inputs' groups, and the columns' sums if the inputs are asymmetric.
using Parts = std::tuple<std::string, std::string, Array<const int8_t, 5>, Array<const float, 3>,
                         std::optional<Array<const float, 1>>, float, size_t, size_t, size_t, bool,
                         std::optional<Array<const int32_t, 1>>>;

Weight checked(const Parts& parts) {
    const auto& [kernel, scheme, codes, scales, bias, input_scale, n, k, input_group, power_of_two, column_sums] = parts;
    const Product& product = find_product(find_kernel(kernel), scheme);
    const size_t panel = product.panel, depth = product.depth;
    const size_t panels = codes.shape(0), groups = codes.shape(1), span = codes.shape(3) * depth;
    require(codes.shape(4) == panel * depth && span <= size_t(product.span), "the weight is packed for another kernel");
    require(n > 0 && panels == (n + panel - 1) / panel && (!bias || bias->shape(0) == n), "wrong number of outputs");
    require(k > 0 && groups > 0 && k % groups == 0 && k / groups <= codes.shape(2) * span, "wrong number of inputs");
    require(scales.shape(0) == panels && scales.shape(1) == groups && scales.shape(2) == panel, "wrong scales");
    require(groups == 1 || scheme != "w8a8", "W8A8 takes one scale for each channel");
    require(!input_group || (scheme == "fp8" && input_group % (k / groups) == 0), "wrong groups of inputs");
    if (column_sums) {
        require(scheme == "w8a8" && input_scale == 0, "only dynamic W8A8 takes asymmetric inputs");
        // 2^24 codes of -128 just fit in 32 bits.
        require(column_sums->shape(0) == panels * panel && k <= 1 << 24, "wrong sums of columns");
    }
    return {&product,    reinterpret_cast<const uint8_t*>(codes.data()),
            scales.data(), bias ? bias->data() : nullptr,
            input_scale, int64_t(k),
            int64_t(n),  int64_t(groups),
            int64_t(codes.shape(2)), int64_t(codes.shape(3)),
            int64_t(input_group), power_of_two,
            column_sums ? column_sums->data() : nullptr};
}

Output output_of(nb::dlpack::dtype dtype) {
    if (dtype == nb::dtype<int64_t>()) return Output::kSums;
    require(dtype_of(dtype) != Dtype::kFloat16, "the output must be float32 or bfloat16");
    return dtype_of(dtype) == Dtype::kFloat32 ? Output::kFloat32 : Output::kBfloat16;
}

Input input_of(const Rows<>& x, int64_t k, const Rows<>& out, int64_t n) {
    const Input input = {x.data(), dtype_of(x.dtype()), count_rows(x, k)};
    require(count_rows(out, n) == input.rows, "the output needs one row for each row of the input");
    return input;
}

struct Linear {
    std::vector<Parts> arrays;
    Layer layer;
    const Kernel* kernel;
    int64_t n = 0;

    explicit Linear(std::vector<Parts> parts) : arrays(std::move(parts)) {
        require(!arrays.empty(), "a layer needs a weight");
        kernel = &find_kernel(std::get<0>(arrays[0]));
        for (const Parts& one : arrays) {
            layer.push_back(checked(one)), n += layer.back().n;
            require(layer.back().k == k(), "the weights must take the same input");
        }
    }

    int64_t k() const { return layer[0].k; }

    void run(Rows<> x, Rows<> out, int threads) const {
        const Input input = input_of(x, k(), out, n);
        const Output output = output_of(out.dtype());
        for (const Parts& one : arrays) require(output != Output::kSums || std::get<1>(one) == "w8a8", "only W8A8 has integer sums");
        nb::gil_scoped_release unlocked;
        run_linear(*kernel, layer, input, out.data(), output, threads);
    }
};

// One MLP, or a block's experts.
struct Mlps {
    std::vector<std::pair<Linear, Linear>> linears;
    std::vector<Mlp> mlps;
    Activation activation;

    Mlps(std::vector<std::pair<Linear, Linear>> pairs, unsigned kind) : linears(std::move(pairs)), activation(Activation(kind)) {
        require(!linears.empty() && kind < 3, "no MLP, or an unknown activation");
        const auto& [model, model_down] = linears[0];
        for (const auto& [first, down] : linears) {
            require(first.n == 2 * down.k(), "gate and up must each be as wide as down's input");
            require(first.k() == model.k() && first.n == model.n && down.n == model_down.n, "experts must be of one size");
            mlps.push_back({first.layer, down.layer});
        }
    }

    void run(Rows<> x, Rows<> out, int threads) const {
        const auto& [first, down] = linears[0];
        const Input input = input_of(x, first.k(), out, down.n);
        const Output output = output_of(out.dtype());
        require(mlps.size() == 1 && output != Output::kSums, "this takes one MLP, and gives floats");
        nb::gil_scoped_release unlocked;
        run_mlp(*first.kernel, mlps[0], activation, input, out.data(), output, threads);
    }

    void route(Rows<> x, Array<const int64_t, 2> choices, Array<const float, 2> shares, Rows<> out, int threads) const {
        const auto& [first, down] = linears[0];
        const Input input = input_of(x, first.k(), out, down.n);
        require(output_of(out.dtype()) == Output::kFloat32, "experts are summed in float32");
        require(int64_t(choices.shape(0)) == input.rows && shares.shape(0) == choices.shape(0) && shares.shape(1) == choices.shape(1),
                "each row needs its choices, and a share for each");
        for (size_t i = 0; i < choices.size(); ++i) require(choices.data()[i] < int64_t(mlps.size()), "no such expert");
        const Routing routing = {choices.data(), shares.data(), int64_t(choices.shape(1))};
        nb::gil_scoped_release unlocked;
        run_experts(*first.kernel, mlps, activation, input, routing, static_cast<float*>(out.data()), threads);
    }
};

// A decoder block: x += multiplier * attention(norm(x)), then the same with the MLP. Without an MLP, `out` is twice
// as long, and its second half gets the input for the caller's own MLP.
void block(const Linear& project, const Linear& output, const Mlps* mlps, std::pair<NormParts, NormParts> norms,
           float multiplier, Array<const float, 3> x, Strided<float> keys, Strided<float> values, Rotation rotation,
           Masking masking, Rows<float> out, int threads) {
    const Kernel& kernel = *project.kernel;
    const int64_t width = project.k(), rows = count_rows(x, width), size = rows * width;
    require(count_rows(out, width) == (mlps ? rows : 2 * rows) && output.n == width, "the output has the wrong shape");
    require(!mlps || (mlps->linears[0].first.k() == width && mlps->linears[0].second.n == width), "the MLP does not fit");
    auto* normed = static_cast<float*>(buffer(Buffer::kBlock, (2 * size + rows * (output.k() + project.n)) * 4));
    float *added = normed + size, *mixed = added + size, *projected = mixed + rows * output.k();
    const Heads heads = heads_of(projected, x.shape(0), x.shape(1), project.n, keys, values);
    require(heads.queries * heads.width == output.k(), "the heads do not fit the output layer");
    const RotateJob rotate = rotate_job(heads, rotation);
    const AttendJob attend = attend_job(heads, masking, mixed);
    const Norm before = norm_of(norms.first, width), between = norm_of(norms.second, width);

    nb::gil_scoped_release unlocked;
    std::copy_n(x.data(), size, out.data());
    run_norm(kernel, before, x.data(), rows, width, normed, threads);
    run_linear(kernel, project.layer, {normed, Dtype::kFloat32, rows}, projected, Output::kFloat32, threads);
    run(kernel, rotate, threads);
    run(kernel, attend, threads);
    run_linear(kernel, output.layer, {mixed, Dtype::kFloat32, rows}, added, Output::kFloat32, threads);
    kernel.add_share(added, multiplier, size, out.data());
    run_norm(kernel, between, out.data(), rows, width, mlps ? normed : out.data() + size, threads);
    if (!mlps) return;
    run_mlp(kernel, mlps->mlps[0], mlps->activation, {normed, Dtype::kFloat32, rows}, added, Output::kFloat32, threads);
    kernel.add_share(added, multiplier, size, out.data());
}

}  // namespace

void define_layers(nb::module_& module) {
    module.def("layout", [](const std::string& kernel, const std::string& scheme) {
        const Product& product = find_product(find_kernel(kernel), scheme);
        return std::make_tuple(product.panel, product.depth, product.span);
    });
    // `out` must not be converted, or the result would be written to a temporary copy.
    nb::class_<Linear>(module, "Linear")
        .def(nb::init<std::vector<Parts>>())
        .def("run", &Linear::run, "x"_a, "out"_a.noconvert(), "threads"_a);
    nb::class_<Mlps>(module, "Mlps")
        .def(nb::init<std::vector<std::pair<Linear, Linear>>, unsigned>())
        .def("run", &Mlps::run, "x"_a, "out"_a.noconvert(), "threads"_a)
        .def("route", &Mlps::route, "x"_a, "choices"_a, "shares"_a, "out"_a.noconvert(), "threads"_a);
    module.def("block", block, "project"_a, "output"_a, "mlps"_a.none(), "norms"_a, "multiplier"_a, "x"_a, "keys"_a.noconvert(),
               "values"_a.noconvert(), "rotation"_a, "masking"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace octavo

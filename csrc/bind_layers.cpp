// Bindings for quantized linear layers, MLPs and experts.
#include "binding.h"

namespace octavo {
namespace {

const Product& find_product(const Kernel& kernel, const std::string& scheme) {
    if (scheme == "w8a8") return kernel.w8a8;
    if (scheme == "w8a8 asymmetric") return kernel.w8a8_asymmetric;
    if (scheme == "w8a16") return kernel.w8a16;
    require(scheme == "fp8", "unknown scheme");
    return kernel.fp8;
}

bool is_w8a8(const std::string& scheme) { return scheme == "w8a8" || scheme == "w8a8 asymmetric"; }

Weight checked(const Parts& parts) {
    const auto& [kernel, scheme, codes, scales, bias, input_scale, n, k, input_group, power_of_two, column_sums] = parts;
    const Product& product = find_product(find_kernel(kernel), scheme);
    const size_t panel = product.panel, depth = product.depth;
    const size_t panels = codes.shape(0), groups = codes.shape(1), span = codes.shape(3) * depth;
    require(codes.shape(4) == panel * depth && span <= size_t(product.span), "the weight is packed for another kernel");
    require(!product.run || codes.shape(3) % product.run == 0, "the weight is packed for another kernel");
    require(n > 0 && panels == (n + panel - 1) / panel && (!bias || bias->shape(0) == n), "wrong number of outputs");
    require(k > 0 && groups > 0 && k % groups == 0 && k / groups <= codes.shape(2) * span, "wrong number of inputs");
    require(scales.shape(0) == panels && scales.shape(1) == groups && scales.shape(2) == panel, "wrong scales");
    require(groups == 1 || !is_w8a8(scheme), "W8A8 takes one scale for each channel");
    require(!input_group || (scheme == "fp8" && input_group % (k / groups) == 0), "wrong groups of inputs");
    if (column_sums) {
        require(scheme == "w8a8 asymmetric" && input_scale == 0, "only dynamic W8A8 takes asymmetric inputs");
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

}  // namespace

Linear::Linear(std::vector<Parts> parts) : arrays(std::move(parts)) {
    require(!arrays.empty(), "a layer needs a weight");
    kernel = &find_kernel(std::get<0>(arrays[0]));
    for (const Parts& one : arrays) {
        layer.push_back(checked(one)), n += layer.back().n;
        require(layer.back().k == k(), "the weights must take the same input");
    }
}

void Linear::run(Rows<> x, Rows<> out, int threads) const {
    const Input input = input_of(x, k(), out, n);
    const Output output = output_of(out.dtype());
    for (const Parts& one : arrays) require(output != Output::kSums || is_w8a8(std::get<1>(one)), "only W8A8 has integer sums");
    nb::gil_scoped_release unlocked;
    run_linear(*kernel, layer, input, out.data(), output, threads);
}

Mlps::Mlps(std::vector<std::pair<Linear, Linear>> pairs, unsigned kind) : linears(std::move(pairs)), activation(Activation(kind)) {
    require(!linears.empty() && kind < 3, "no MLP, or an unknown activation");
    const auto& [model, model_down] = linears[0];
    for (const auto& [first, down] : linears) {
        require(first.n == down.k() || first.n == 2 * down.k(), "gate and up must each be as wide as down's input");
        require(first.k() == model.k() && first.n == model.n && down.k() == model_down.k() && down.n == model_down.n,
                "experts must be of one size");
        mlps.push_back({first.layer, down.layer});
    }
}

void Mlps::run(Rows<> x, Rows<> out, int threads) const {
    const auto& [first, down] = linears[0];
    const Input input = input_of(x, first.k(), out, down.n);
    const Output output = output_of(out.dtype());
    require(mlps.size() == 1 && output != Output::kSums, "this takes one MLP, and gives floats");
    nb::gil_scoped_release unlocked;
    run_mlp(*first.kernel, mlps[0], activation, input, out.data(), output, threads);
}

void Mlps::route(Rows<> x, Array<const int64_t, 2> choices, Array<const float, 2> shares, Rows<> out, int threads) const {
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

void define_layers(nb::module_& module) {
    module.def("layout", [](const std::string& kernel, const std::string& scheme) {
        const Product& product = find_product(find_kernel(kernel), scheme);
        return std::make_tuple(product.panel, product.depth, product.span, product.run);
    });
    // `out` must not be converted, or the result would be written to a temporary copy.
    nb::class_<Linear>(module, "Linear")
        .def(nb::init<std::vector<Parts>>())
        .def("run", &Linear::run, "x"_a, "out"_a.noconvert(), "threads"_a);
    nb::class_<Mlps>(module, "Mlps")
        .def(nb::init<std::vector<std::pair<Linear, Linear>>, unsigned>())
        .def("run", &Mlps::run, "x"_a, "out"_a.noconvert(), "threads"_a)
        .def("route", &Mlps::route, "x"_a, "choices"_a, "shares"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace octavo

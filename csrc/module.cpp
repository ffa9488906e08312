// The Python binding: finds what this CPU can run, and checks every shape before a kernel sees a pointer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace octavo {
namespace {

template <class T, size_t N>
using Array = nb::ndarray<T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;

// Fastest first.
std::vector<std::pair<std::string, const Kernel*>> detect() {
    std::vector<std::pair<std::string, const Kernel*>> found;
#ifdef OCTAVO_X86
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
        static Kernel with_bf16 = avx512;
        with_bf16.fp8 = avx512bf16_fp8;
        if (__builtin_cpu_supports("avx512bf16")) found.emplace_back("avx512bf16", &with_bf16);
        found.emplace_back("avx512", &avx512);
    }
    // Every CPU with both of these has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &avx2);
#endif
    found.emplace_back("portable", &portable);
    return found;
}

const auto kernels = detect();

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

const Kernel& find_kernel(const std::string& name) {
    for (const auto& [known, kernel] : kernels)
        if (known == name) return *kernel;
    throw std::invalid_argument("this CPU cannot run the kernel " + name);
}

const Product& find_product(const std::string& name, const std::string& scheme) {
    const Kernel& kernel = find_kernel(name);
    require(scheme == "w8a8" || scheme == "w8a16" || scheme == "fp8", "unknown scheme");
    return scheme == "w8a8" ? kernel.w8a8 : scheme == "w8a16" ? kernel.w8a16 : kernel.fp8;
}

// codes: [panel][group][part][step][column * depth]. An int64 `out` gets W8A8's sums before any scaling.
template <class Out>
void linear(const std::string& kernel, const std::string& scheme, Array<const float, 2> x, Array<const int8_t, 5> codes,
            Array<const float, 3> scales, std::optional<Array<const float, 1>> bias, float input_scale,
            Array<Out, 2> out, int threads) {
    const Product& product = find_product(kernel, scheme);
    const size_t k = x.shape(1), n = out.shape(1), panel = product.panel, depth = product.depth;
    const size_t panels = codes.shape(0), groups = codes.shape(1), span = codes.shape(3) * depth;
    require(threads > 0 && out.shape(0) == x.shape(0), "the output needs one row for each row of the input");
    require(codes.shape(4) == panel * depth && span <= size_t(product.span), "the weight is packed for another kernel");
    require(panels == (n + panel - 1) / panel && (!bias || bias->shape(0) == n), "the output has the wrong width");
    require(groups > 0 && k % groups == 0 && k / groups <= codes.shape(2) * span, "the input has the wrong width");
    require(scales.shape(0) == panels && scales.shape(1) == groups && scales.shape(2) == panel, "wrong scales");
    require(groups == 1 || scheme != "w8a8", "W8A8 takes one scale for each channel");

    Job job = {};
    job.x = x.data();
    job.codes = reinterpret_cast<const uint8_t*>(codes.data());
    job.scales = scales.data();
    job.bias = bias ? bias->data() : nullptr;
    job.input_scale = input_scale;
    if constexpr (std::is_same_v<Out, float>) {
        job.out = out.data();
    } else {
        require(scheme == "w8a8", "only W8A8 has integer sums");
        job.sums = out.data();
    }
    job.rows = x.shape(0), job.k = k, job.n = n;
    job.groups = groups, job.parts = codes.shape(2), job.steps = codes.shape(3);
    nb::gil_scoped_release unlocked;
    run(product, job, threads);
}

void half_linear(const std::string& name, Array<const float, 2> x, Array<const uint16_t, 2> weight, bool bfloat16,
                 Array<float, 2> out, int threads) {
    const Kernel& kernel = find_kernel(name);
    require(threads > 0 && x.shape(1) == weight.shape(1), "the input has the wrong width");
    require(out.shape(0) == x.shape(0) && out.shape(1) == weight.shape(0), "the output has the wrong shape");
    const int64_t rows = x.shape(0), k = x.shape(1), n = out.shape(1);
    nb::gil_scoped_release unlocked;
    run(kernel, {x.data(), weight.data(), out.data(), rows, k, n, bfloat16}, threads);
}

void round_weight(const std::string& name, Array<const uint8_t, 2> bytes, unsigned dtype, unsigned scale_dtype, bool fp8,
                  bool narrow, bool search, Array<int8_t, 2> codes, Array<float, 2> scales, int threads) {
    const Kernel& kernel = find_kernel(name);
    require(threads > 0 && dtype < 3 && scale_dtype < 3, "unknown dtype");
    require(bytes.size() == codes.size() * (Dtype(dtype) == Dtype::kFloat32 ? 4 : 2), "one code for each weight");
    require(scales.size() > 0 && codes.size() % scales.size() == 0, "the groups must divide the weight");
    const int64_t groups = scales.size(), size = codes.size() / groups;
    nb::gil_scoped_release unlocked;
    run(kernel, {bytes.data(), Dtype(dtype), Dtype(scale_dtype), fp8, narrow, search, codes.data(), scales.data(),
                 groups, size},
        threads);
}

void solve_columns(const std::string& name, Array<const float, 2> weights, Array<const float, 2> scales,
                   Array<const float, 2> feedback, bool fp8, Array<float, 2> targets, Array<float, 2> errors,
                   int threads) {
    const Kernel& kernel = find_kernel(name);
    const size_t k = weights.shape(0), n = weights.shape(1);
    const auto fits = [&](const auto& array) { return array.shape(0) == k && array.shape(1) == n; };
    require(threads > 0 && k <= kSolveColumns, "too many columns");
    require(fits(scales) && fits(targets) && fits(errors), "the arrays must have the shape of the weights");
    require(feedback.shape(0) == k && feedback.shape(1) == k, "the feedback must be square");
    nb::gil_scoped_release unlocked;
    run(kernel,
        SolveJob{weights.data(), scales.data(), feedback.data(), targets.data(), errors.data(), int64_t(k), int64_t(n), fp8},
        threads);
}

template <class Out>
void define_linear(nb::module_& module, const char* name) {
    // A converted copy of `out` would swallow the result.
    module.def(name, linear<Out>, "kernel"_a, "scheme"_a, "x"_a, "codes"_a, "scales"_a, "bias"_a.none(),
               "input_scale"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace
}  // namespace octavo

NB_MODULE(_native, module) {
    using namespace octavo;
#ifdef _OPENMP
    module.attr("THREADED") = true;
#else
    module.attr("THREADED") = false;
#endif
    module.def("kernels", [] {
        std::vector<std::string> names;
        for (const auto& entry : kernels) names.push_back(entry.first);
        return names;
    });
    module.def("layout", [](const std::string& kernel, const std::string& scheme) {
        const Product& product = find_product(kernel, scheme);
        return std::make_tuple(product.panel, product.depth, product.span);
    });
    define_linear<float>(module, "linear");
    define_linear<int64_t>(module, "sums");
    module.def("round_weight", round_weight, "kernel"_a, "weight"_a, "dtype"_a, "scale_dtype"_a, "fp8"_a,
               "narrow"_a, "search"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), "threads"_a);
    module.attr("SOLVE_COLUMNS") = kSolveColumns;
    module.def("solve_columns", solve_columns, "kernel"_a, "weights"_a, "scales"_a, "feedback"_a, "fp8"_a,
               "targets"_a.noconvert(), "errors"_a.noconvert(), "threads"_a);
    module.def("half_linear", half_linear, "kernel"_a, "x"_a, "weight"_a, "bfloat16"_a, "out"_a.noconvert(),
               "threads"_a);
}

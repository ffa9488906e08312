// The Python module, with the bindings for quantizing.
#include "binding.h"
#include "threads.h"

namespace octavo {
namespace {

const auto kernels = detect();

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

}  // namespace

const Kernel& find_kernel(const std::string& name) {
    for (const auto& [known, kernel] : kernels)
        if (known == name) return kernel;
    throw std::invalid_argument("this CPU cannot run the kernel " + name);
}

}  // namespace octavo

NB_MODULE(_native, module) {
    using namespace octavo;
    module.def("usable_threads", usable_threads);
    module.def("limit_threads", limit_threads);
    module.def("set_own_threads", set_own_threads);
    module.def("kernels", [] {
        std::vector<std::string> names;
        for (const auto& entry : kernels) names.push_back(entry.first);
        return names;
    });
    define_layers(module);
    define_blocks(module);
    define_floats(module);
    module.def("round_weight", round_weight, "kernel"_a, "weight"_a, "dtype"_a, "scale_dtype"_a, "fp8"_a,
               "narrow"_a, "search"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), "threads"_a);
    module.attr("SOLVE_COLUMNS") = kSolveColumns;
    module.def("solve_columns", solve_columns, "kernel"_a, "weights"_a, "scales"_a, "feedback"_a, "fp8"_a,
               "targets"_a.noconvert(), "errors"_a.noconvert(), "threads"_a);
}

// What the Python bindings share. They check every shape before a kernel sees a pointer.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "driver.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace octavo {

template <class T, size_t N>
using Array = nb::ndarray<T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;
// Any number of dimensions, of which the last is a row.
template <class... T>
using Rows = nb::ndarray<T..., nb::c_contig, nb::device::cpu>;
template <class T>
using Strided = nb::ndarray<T, nb::ndim<4>, nb::device::cpu>;
// Keys or values, [sequence][head][token][width].
using Cached = nb::ndarray<nb::ndim<4>, nb::device::cpu>;
// An RMSNorm's weight, the offset that is added to it, and epsilon. Numbers in a variant must be doubles: nanobind
// would narrow them only on a second attempt, after the first has used up the arrays' capsules.
using NormParts = std::tuple<Array<const float, 1>, double, double>;
// The norms of queries and of keys.
using HeadNorms = std::pair<std::optional<NormParts>, std::optional<NormParts>>;
// A DeltaNet's filters, its A_log, its dt_bias and its norm.
using DeltaParts = std::tuple<Array<const float, 2>, Array<const float, 1>, Array<const float, 1>, NormParts>;
// RoPE's cos and sin.
using Angles = std::pair<Array<const float, 3>, Array<const float, 3>>;
// The mask, and whether attention is causal without one.
using Masking = std::pair<std::optional<Strided<const bool>>, bool>;

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

template <class A>
int64_t count_rows(const A& array, int64_t width) {
    const int64_t found = array.ndim() ? array.shape(array.ndim() - 1) : 0;
    if (found != width || !width)
        throw std::invalid_argument("the array is " + std::to_string(found) + " wide, and the layer takes " + std::to_string(width));
    return array.size() / width;
}

inline Dtype dtype_of(nb::dlpack::dtype dtype) {
    if (dtype == nb::dtype<float>()) return Dtype::kFloat32;
    const bool bfloat = dtype.code == uint8_t(nb::dlpack::dtype_code::Bfloat);
    require(dtype.bits == 16 && (bfloat || dtype.code == uint8_t(nb::dlpack::dtype_code::Float)), "unknown dtype");
    return bfloat ? Dtype::kBfloat16 : Dtype::kFloat16;
}

const Kernel& find_kernel(const std::string& name);
Norm norm_of(const std::optional<NormParts>&, int64_t width);
Heads heads_of(float* projected, int64_t sequences, int64_t tokens, int64_t row, const Cached& keys, const Cached& values);
RotateJob rotate_job(const Heads&, const HeadNorms&, const Angles&);
AttendJob attend_job(const Heads&, const Masking&, float scale, float* out);
// `row` is the width of the projections. The pointers to activations are left for the caller to set.
DeltaJob delta_job(const DeltaParts&, int64_t sequences, int64_t tokens, int64_t row, Array<float, 3> history, Array<float, 4> states);

// The kernel, the scheme, codes as [panel][group][part][step][column * depth], scales, bias, the input's scale, N, K,
// the size and kind of the inputs' groups, and the columns' sums if the inputs are asymmetric.
using Parts = std::tuple<std::string, std::string, Array<const int8_t, 5>, Array<const float, 3>,
                         std::optional<Array<const float, 1>>, float, size_t, size_t, size_t, bool,
                         std::optional<Array<const int32_t, 1>>>;

// Quantized layers are checked once, and keep their arrays alive.
struct Linear {
    std::vector<Parts> arrays;
    Layer layer;
    const Kernel* kernel;
    int64_t n = 0;

    explicit Linear(std::vector<Parts>);
    int64_t k() const { return layer[0].k; }
    void run(Rows<> x, Rows<> out, int threads) const;
};

// One MLP, or a block's experts.
struct Mlps {
    std::vector<std::pair<Linear, Linear>> linears;
    std::vector<Mlp> mlps;
    Activation activation;

    Mlps(std::vector<std::pair<Linear, Linear>>, unsigned activation);
    bool maps(int64_t width) const { return linears[0].first.k() == width && linears[0].second.n == width; }
    void run(Rows<> x, Rows<> out, int threads) const;
    void route(Rows<> x, Array<const int64_t, 2> choices, Array<const float, 2> shares, Rows<> out, int threads) const;
};

void define_layers(nb::module_&);
void define_blocks(nb::module_&);
void define_floats(nb::module_&);

}  // namespace octavo

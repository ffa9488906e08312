// Every kernel that this CPU has against plain loops, for a CPU that is emulated and so has no torch.
// Prints the name of each kernel that passes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "driver.h"

using namespace octavo;
using std::vector;

static std::mt19937 chance(0);
constexpr int kThreads = 2;

static void expect(bool holds, const char* what) {
    if (!holds) std::fprintf(stderr, "wrong: %s\n", what), std::exit(1);
}

static vector<float> normal(int64_t count) {
    vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(chance);
    return values;
}

// A float with `fraction` bits after the point and an exponent that is biased by `bias`, without its sign.
static double magnitude(unsigned bits, int fraction, int bias) {
    const int exponent = bits >> fraction, rest = bits & ((1 << fraction) - 1);
    return std::ldexp(rest + (exponent ? 1 << fraction : 0), std::max(exponent, 1) - bias - fraction);
}

static double e4m3(uint8_t code) { return (code & 0x80 ? -1 : 1) * magnitude(code & 0x7f, 3, 7); }

static double nearest_e4m3(double x) {
    const double step = std::ldexp(1, std::max(x ? std::ilogb(x) : 0, -6) - 3);
    return std::clamp(std::nearbyint(x / step) * step, -448., 448.);
}

enum Scheme { kW8A8, kAsymmetric, kW8A16, kFp8 };

static void check_product(const Kernel& kernel, Scheme scheme, int64_t rows, int64_t k, int64_t n, int64_t groups, bool extreme) {
    const bool exact_sums = scheme == kW8A8 || scheme == kAsymmetric;
    const Product products[] = {kernel.w8a8, kernel.w8a8_asymmetric, kernel.w8a16, kernel.fp8}, &product = products[scheme];
    const int64_t panel = product.panel, depth = product.depth, size = k / groups, panels = (n + panel - 1) / panel;
    const int64_t parts = (size + product.span - 1) / product.span, unit = std::max<int64_t>(4, product.run * depth);
    const int64_t span = ((size + parts - 1) / parts + unit - 1) / unit * unit;
    vector<uint8_t> codes(n * k), packed(panels * groups * parts * span * panel);
    vector<float> scales = normal(panels * groups * panel), bias = normal(n), x = normal(rows * k), out(rows * n);
    vector<int32_t> column_sums(panels * panel);
    for (int64_t i = 0; extreme && i < rows * k; ++i) x[i] = i / k % 2 ? 127.5 : -127.5;
    for (int64_t c = 0; c < n; ++c)
        for (int64_t i = 0; i < k; ++i) {
            uint8_t& code = codes[c * k + i] = extreme ? 127 + c % 2 : chance();
            if (scheme == kFp8 && (code & 0x7f) == 0x7f) --code;  // NaN
            const int64_t place = (c / panel * groups + i / size) * parts * span + i % size;
            packed[(place / depth * panel + c % panel) * depth + place % depth] = code;
            column_sums[c] += int8_t(code);
        }
    Layer layer = {{&product, packed.data(), scales.data(), bias.data(), 0, k, n, groups, parts, span / depth}};
    if (scheme == kAsymmetric) layer[0].column_sums = column_sums.data();
    vector<int64_t> sums(rows * n);
    run_linear(kernel, layer, {x.data(), Dtype::kFloat32, rows}, out.data(), Output::kFloat32, kThreads);
    if (exact_sums) run_linear(kernel, layer, {x.data(), Dtype::kFloat32, rows}, sums.data(), Output::kSums, kThreads);

    for (int64_t r = 0; r < rows; ++r) {
        float low = 0, high = 0;
        for (int64_t i = 0; i < k; ++i) low = std::min(low, x[r * k + i]), high = std::max(high, x[r * k + i]);
        const float top = std::max(high, -low);
        const float step = scheme == kAsymmetric ? (high - low) / 255 : scheme == kW8A16 ? 1 : top / (scheme == kW8A8 ? 127.5f : 448.f);
        const float zero = scheme == kAsymmetric ? std::nearbyint(-128 - low / step) : 0;
        vector<double> row(k);
        for (int64_t i = 0; i < k; ++i) {
            const float value = x[r * k + i] / step + zero;
            row[i] = scheme == kW8A16 ? value : scheme == kFp8 ? nearest_e4m3(value) : std::clamp(std::nearbyint(value), -128.f, 127.f) - zero;
        }
        for (int64_t c = 0; c < n; ++c) {
            int64_t exact = 0;
            double total = bias[c], bound = 1;
            for (int64_t i = 0; i < k; ++i) {
                const uint8_t code = codes[c * k + i];
                const double weight = (scheme == kFp8 ? e4m3(code) : int8_t(code)) * double(scales[(c / panel * groups + i / size) * panel + c % panel]);
                exact += int64_t(row[i]) * int8_t(code), total += row[i] * step * weight, bound += top * std::fabs(weight);
            }
            expect(!exact_sums || sums[r * n + c] == exact, "integer sums");
            expect(std::fabs(out[r * n + c] - total) <= bound * (scheme == kW8A16 ? 2e-5 : 5e-6), "product");
        }
    }
}

static void check_head(const Kernel& kernel, Dtype dtype, int64_t rows, int64_t k, int64_t n) {
    const int fraction = dtype == Dtype::kFloat16 ? 10 : 7, bias = dtype == Dtype::kFloat16 ? 15 : 127;
    vector<uint16_t> weight(n * k);
    for (uint16_t& bits : weight) bits = ((bias - 15) << fraction) + chance() % (16 << fraction) + (chance() & 0x8000);
    vector<float> x = normal(rows * k), out(rows * n);
    run(kernel, FloatJob{x.data(), weight.data(), dtype, out.data(), rows, k, n, k}, kThreads);
    for (int64_t at = 0; at < rows * n; ++at) {
        double total = 0;
        for (int64_t i = 0; i < k; ++i) {
            const uint16_t bits = weight[at % n * k + i];
            total += x[at / n * k + i] * (bits & 0x8000 ? -1 : 1) * magnitude(bits & 0x7fff, fraction, bias);
        }
        expect(std::fabs(out[at] - total) < 2e-5, "head");
    }
}

static void check_gate(const Kernel& kernel) {
    vector<float> x = normal(99), up = normal(99), out(99);
    x[0] = 200, x[1] = -200;
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu}) {
        kernel.gate(activation, x.data(), up.data(), 99, out.data());
        for (int i = 0; i < 99; ++i) {
            const double v = x[i], shares[] = {1 / (1 + std::exp(-v)), (1 + std::tanh(std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v))) / 2,
                                               (1 + std::erf(v / std::sqrt(2))) / 2};
            expect(std::fabs(out[i] - v * shares[int(activation)] * up[i]) < 1e-5 * (1 + std::fabs(v)), "activation");
        }
    }
}

// Two heads of queries on one of keys, with norms and a causal mask.
static void check_attention(const Kernel& kernel, int64_t tokens, int64_t width) {
    vector<float> projected = normal(tokens * 4 * width), gains = normal(width), cos = normal(tokens * width), sin = normal(tokens * width);
    vector<float> keys(tokens * width), values(tokens * width), out(tokens * 2 * width);
    vector<double> turned(projected.begin(), projected.end());
    for (int64_t head = 0; head < tokens * 4; ++head) {
        const float* x = &projected[head * width];
        double squares = 0;
        for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
        for (int64_t i = 0; head % 4 < 3 && i < width; ++i) {
            const int64_t other = (i + width / 2) % width, angle = head / 4 * width + i;
            const double sum = x[i] * gains[i] * cos[angle] + (other > i ? -1 : 1) * x[other] * gains[other] * sin[angle];
            turned[head * width + i] = sum / std::sqrt(squares / width + 0.01);
        }
    }
    const Heads heads = {projected.data(), {keys.data(), Dtype::kFloat32, 0, 0, width}, {values.data(), Dtype::kFloat32, 0, 0, width},
                         1, tokens, 2, 1, width, tokens};
    const Norm norm = {gains.data(), 0, 0.01};
    run(kernel, RotateJob{heads, norm, norm, cos.data(), sin.data(), true, width}, kThreads);
    run(kernel, AttendJob{heads, 0.1, true, nullptr, 0, 0, out.data()}, kThreads);
    for (int64_t row = 0; row < tokens * 2; ++row) {
        vector<double> mixed(width);
        double total = 0;
        for (int64_t t = 0; t <= row / 2; ++t) {
            double score = 0;
            for (int64_t i = 0; i < width; ++i) score += turned[(row / 2 * 4 + row % 2) * width + i] * turned[(t * 4 + 2) * width + i];
            total += score = std::exp(0.1 * score);
            for (int64_t i = 0; i < width; ++i) mixed[i] += score * turned[(t * 4 + 3) * width + i];
        }
        for (int64_t i = 0; i < width; ++i) expect(std::fabs(out[row * width + i] - mixed[i] / total) < 5e-5, "attention");
    }
}

static void check_rounding(const Kernel& kernel, bool fp8) {
    vector<float> weights = normal(3 * 77), scales(3);
    vector<int8_t> codes(3 * 77);
    run(kernel, RoundJob{weights.data(), Dtype::kFloat32, Dtype::kFloat32, fp8, false, false, codes.data(), scales.data(), 3, 77}, 1);
    for (int i = 0; i < 3 * 77; ++i) {
        const float x = weights[i] / scales[i / 77];
        expect(fp8 ? e4m3(codes[i]) == nearest_e4m3(x) : codes[i] == std::min(std::nearbyint(x), 127.f), "rounding");
    }
}

int main() {
    auto kernels = detect();
#ifdef EMULATES_VNNI
    for (size_t i = 0, count = kernels.size(); i < count; ++i)
        if (kernels[i].first == "avx2") {
            Kernel kernel = kernels[i].second;
            kernel.w8a8 = kernel.w8a8_asymmetric = avxvnni_w8a8, kernel.w8a16 = avxvnni_w8a16;
            kernels.emplace_back("avxvnni", kernel);
        }
#endif
    for (const auto& [name, kernel] : kernels) {
        for (const Scheme scheme : {kW8A8, kAsymmetric, kW8A16, kFp8}) {
            for (int64_t rows = 1; rows <= 13; ++rows) check_product(kernel, scheme, rows, 1 + chance() % 4500, 1 + chance() % 70, 1, false);
            check_product(kernel, scheme, 1, 2100, 600, 1, false);
            check_product(kernel, scheme, 300, 67, 20, 1, false);
            check_product(kernel, scheme, 7, scheme == kW8A8 || scheme == kAsymmetric ? 140001 : 4096, 2, 1, true);
        }
        for (const int64_t size : {7, 128, 600}) check_product(kernel, kW8A16, 8, 3 * size, 37, 3, false);
        for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kFloat16})
            for (int64_t rows = 1; rows <= 13; ++rows) check_head(kernel, dtype, rows, 203, 31);
        check_gate(kernel), check_rounding(kernel, false), check_rounding(kernel, true);
        check_attention(kernel, 2, 22), check_attention(kernel, 150, 64);
        std::puts(name.c_str());
    }
}

// Bindings for what is not quantized: the output head, norms, attention and DeltaNet.
#include "binding.h"
#include "screening.h"

namespace octavo {

Norm norm_of(const std::optional<NormParts>& parts, int64_t width) {
    if (!parts) return {};
    const auto& [gains, offset, epsilon] = *parts;
    count_rows(gains, width);
    return {gains.data(), float(offset), float(epsilon)};
}

Heads heads_of(float* projected, int64_t sequences, int64_t tokens, int64_t row, const Cached& keys, const Cached& values) {
    const int64_t shared = keys.shape(1), width = keys.shape(3);
    for (int i = 0; i < 4; ++i) require(keys.shape(i) == values.shape(i), "keys and values must have one shape");
    require(int64_t(keys.shape(0)) == sequences, "the cache holds another number of sequences than the input");
    require(shared > 0 && width > 1 && keys.stride(3) == 1 && values.stride(3) == 1, "each head must be contiguous");
    const int64_t queries = row / width - 2 * shared;
    require(row % (shared * width) == 0 && queries > 0, "the projections do not fit the keys");
    const Dtype dtype = dtype_of(keys.dtype());
    require(keys.dtype() == values.dtype() && dtype != Dtype::kBfloat16, "keys and values must both be float32 or float16");
    const auto states = [=](const Cached& a) { return States{a.data(), dtype, a.stride(0), a.stride(1), a.stride(2)}; };
    return {projected, states(keys), states(values), sequences, tokens, queries, shared, width, int64_t(keys.shape(2))};
}

RotateJob rotate_job(const Heads& h, const HeadNorms& norms, const Angles& angles) {
    const auto& [cos, sin] = angles;
    const int64_t rotary_dim = cos.shape(2);
    for (int i = 0; i < 3; ++i) require(cos.shape(i) == sin.shape(i), "cos and sin must have one shape");
    require(cos.shape(0) == 1 || int64_t(cos.shape(0)) == h.sequences, "each sequence needs its angles");
    require(int64_t(cos.shape(1)) == h.tokens && rotary_dim % 2 == 0 && rotary_dim <= h.width,
            "the angles do not fit the heads");
    require(h.length >= h.tokens, "the keys need room for the new tokens");
    return {h, norm_of(norms.first, h.width), norm_of(norms.second, h.width), cos.data(), sin.data(), cos.shape(0) == 1,
            rotary_dim};
}

AttendJob attend_job(const Heads& h, const Masking& masking, float scale, float* out) {
    const auto& [given, causal] = masking;
    require(!causal || h.length >= h.tokens, "causal attention needs a key for each token");
    if (!given) return {h, scale, causal, nullptr, 0, 0, out};
    const Strided<const bool>& mask = *given;
    const auto spans = [&](int i, int64_t size) { return mask.shape(i) == 1 || int64_t(mask.shape(i)) == size; };
    const auto stride = [&](int i) { return mask.shape(i) == 1 ? 0 : mask.stride(i); };
    require(spans(0, h.sequences) && spans(1, 1) && spans(2, h.tokens) && int64_t(mask.shape(3)) == h.length,
            "the attention mask does not fit the input and the cache");
    require(h.length == 1 || mask.stride(3) == 1, "each row of the mask must be contiguous");
    return {h, scale, false, reinterpret_cast<const uint8_t*>(mask.data()), stride(0), stride(2), out};
}

DeltaJob delta_job(const DeltaParts& parts, int64_t sequences, int64_t tokens, int64_t row, Array<float, 3> history,
                   Array<float, 4> states) {
    const auto& [filters, log_decays, step_biases, norm] = parts;
    const int64_t heads = states.shape(1), key_width = states.shape(2), width = states.shape(3);
    const int64_t channels = filters.shape(0), taps = filters.shape(1);
    require(states.size() > 0 && taps > 0, "the state and the convolution must not be empty");
    const int64_t key_heads = (channels - heads * width) / (2 * key_width);
    require(key_heads > 0 && heads % key_heads == 0 && channels == 2 * key_heads * key_width + heads * width,
            "the convolution does not fit the state");
    require(int64_t(states.shape(0)) == sequences, "the state holds another number of sequences than the input");
    require(row == channels + heads * width, "the projections do not fit the state");
    require(count_rows(history, taps) == sequences * channels, "the history does not fit the convolution");
    count_rows(log_decays, heads), count_rows(step_biases, heads);
    return {nullptr, nullptr, nullptr, filters.data(), history.data(), log_decays.data(), step_biases.data(),
            norm_of(norm, width), states.data(), nullptr, sequences, tokens, key_heads, heads, key_width, width, taps};
}

namespace {

void float_linear(const std::string& name, Rows<const float> x, nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu> weight,
                  Rows<float> out, int threads) {
    const int64_t n = weight.shape(0), k = weight.shape(1), rows = count_rows(x, k);
    require(count_rows(out, n) == rows, "the output needs one row for each row of the input");
    const FloatJob job = {x.data(), weight.data(), dtype_of(weight.dtype()), out.data(), rows, k, n, k};
    const Kernel& kernel = find_kernel(name);
    nb::gil_scoped_release unlocked;
    if (rows) run(kernel, job, threads);
}

void norm(const std::string& name, Rows<const float> x, NormParts parts, Rows<float> out, int threads) {
    const int64_t width = std::get<0>(parts).size(), rows = count_rows(x, width);
    require(count_rows(out, width) == rows, "the output needs one row for each row of the input");
    const Kernel& kernel = find_kernel(name);
    const Norm norm = norm_of(parts, width);
    nb::gil_scoped_release unlocked;
    run_norm(kernel, norm, x.data(), rows, width, out.data(), threads);
}

void rotate(const std::string& name, Array<float, 3> projected, Cached keys, Cached values, HeadNorms norms,
            Angles angles, int threads) {
    const Heads h = heads_of(projected.data(), projected.shape(0), projected.shape(1), projected.shape(2), keys, values);
    const RotateJob job = rotate_job(h, norms, angles);
    const Kernel& kernel = find_kernel(name);
    nb::gil_scoped_release unlocked;
    run(kernel, job, threads);
}

void attend(const std::string& name, Array<float, 3> projected, Cached keys, Cached values, Masking masking,
            float scale, Rows<float> out, int threads) {
    const Heads h = heads_of(projected.data(), projected.shape(0), projected.shape(1), projected.shape(2), keys, values);
    require(count_rows(out, h.queries * h.width) == h.sequences * h.tokens, "the output has the wrong shape");
    const AttendJob job = attend_job(h, masking, scale, out.data());
    const Kernel& kernel = find_kernel(name);
    nb::gil_scoped_release unlocked;
    run(kernel, job, threads);
}

void delta_rule(const std::string& name, Array<const float, 3> projected, Rows<const float> rates, Rows<const float> steps,
                DeltaParts parts, Array<float, 3> history, Array<float, 4> states, Rows<float> out, int threads) {
    DeltaJob job = delta_job(parts, projected.shape(0), projected.shape(1), projected.shape(2), history, states);
    const int64_t rows = job.sequences * job.tokens;
    require(count_rows(rates, job.heads) == rows && count_rows(steps, job.heads) == rows, "each token needs its rates");
    require(count_rows(out, job.heads * job.value_width) == rows, "the output has the wrong shape");
    job.projected = projected.data(), job.rates = rates.data(), job.steps = steps.data(), job.out = out.data();
    const Kernel& kernel = find_kernel(name);
    nb::gil_scoped_release unlocked;
    run(kernel, job, threads);
}

std::vector<int64_t> candidates(Rows<const float> logits, Array<const float, 1> errors, Rows<const float> x,
                                Array<const bool, 1> lowered, int64_t keep) {
    const int64_t tokens = errors.size(), rows = count_rows(logits, tokens), width = x.ndim() ? x.shape(x.ndim() - 1) : 0;
    require(count_rows(x, width) == rows && count_rows(lowered, tokens) == 1 && keep > 0, "the inputs do not fit the logits");
    nb::gil_scoped_release unlocked;
    return screen({logits.data(), errors.data(), x.data(), lowered.data(), rows, tokens, width, keep});
}

// `cache` is [page][KV head][token][2 * width], as vLLM shapes it.
void attend_pages(const std::string& name, nb::ndarray<nb::ndim<3>, nb::device::cpu> queries,
                  nb::ndarray<nb::ndim<4>, nb::device::cpu> cache, Array<const int32_t, 1> starts,
                  Array<const int32_t, 1> lengths, Array<const int32_t, 2> table, float scale, Rows<> out, int threads) {
    const int64_t tokens = queries.shape(0), heads = queries.shape(1), width = queries.shape(2), sequences = lengths.size();
    const int64_t pages = cache.shape(0), shared = cache.shape(1), page = cache.shape(2), columns = table.shape(1);
    for (const auto dtype : {queries.dtype(), cache.dtype(), out.dtype()})
        require(dtype_of(dtype) == Dtype::kBfloat16, "paged attention takes bfloat16");
    require(count_rows(out, width) == tokens * heads, "the output has the wrong shape");
    require(queries.stride(2) == 1 && (heads == 1 || queries.stride(1) == width), "a token's queries must be contiguous");
    require(int64_t(cache.shape(3)) == 2 * width && shared > 0 && heads % shared == 0, "the queries do not fit the cache");
    require(page > 0 && page % 16 == 0 && cache.stride(3) == 1 && cache.stride(2) == 2 * width &&
                (shared == 1 || cache.stride(1) == 2 * width * page),
            "a page must be contiguous, and a multiple of 16 tokens");
    require(int64_t(starts.size()) == sequences + 1 && int64_t(table.shape(0)) >= sequences, "wrong number of sequences");
    for (int64_t i = 0; i < sequences; ++i) {
        const int64_t start = starts.data()[i], end = starts.data()[i + 1], length = lengths.data()[i];
        require(0 <= start && start <= end && end <= tokens && end - start <= length && length <= columns * page,
                "a sequence lies outside the queries or its pages");
        for (const int32_t *row = table.data() + i * columns, *at = row; (at - row) * page < length; ++at)
            require(0 <= *at && *at < pages, "no such page");
    }
    const auto halves = [](const auto& array) { return static_cast<uint16_t*>(array.data()); };
    const PagedJob job = {halves(queries), halves(cache), halves(out), starts.data(), lengths.data(), table.data(), sequences,
                          heads, shared, width, page, queries.stride(0), cache.stride(0), columns, scale};
    const Kernel& kernel = find_kernel(name);
    nb::gil_scoped_release unlocked;
    run(kernel, job, threads);
}

}  // namespace

void define_floats(nb::module_& module) {
    // Outputs must not be converted, or the result would be written to a temporary copy.
    module.def("float_linear", float_linear, "kernel"_a, "x"_a, "weight"_a, "out"_a.noconvert(), "threads"_a);
    module.def("norm", norm, "kernel"_a, "x"_a, "norm"_a, "out"_a.noconvert(), "threads"_a);
    module.def("rotate", rotate, "kernel"_a, "projected"_a.noconvert(), "keys"_a.noconvert(), "values"_a.noconvert(),
               "norms"_a, "angles"_a, "threads"_a);
    module.def("attend", attend, "kernel"_a, "projected"_a, "keys"_a, "values"_a, "masking"_a, "scale"_a,
               "out"_a.noconvert(), "threads"_a);
    module.def("delta_rule", delta_rule, "kernel"_a, "projected"_a, "rates"_a, "steps"_a, "parts"_a,
               "history"_a.noconvert(), "states"_a.noconvert(), "out"_a.noconvert(), "threads"_a);
    module.def("candidates", candidates, "logits"_a, "errors"_a, "x"_a, "lowered"_a, "keep"_a);
    module.def("attend_pages", attend_pages, "kernel"_a, "queries"_a, "cache"_a, "starts"_a, "lengths"_a, "table"_a,
               "scale"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace octavo

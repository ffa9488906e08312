// Linear layers, MLPs and experts. Independent matmuls form one stage, whose rows and then panels are shared among the
// threads, so that many small weights wake the threads no more often than one large weight does.
#include <algorithm>

#include "driver.h"
#include "threads.h"

namespace octavo {
namespace {

// Rows of experts in one stage. This bounds the buffers, and is enough for the threads to share.
constexpr int64_t kStageRows = 2 * kBatchRows;
// When there are too few panels for the threads, rows are shared too, but never fewer than this.
constexpr int64_t kFewestRows = 24;

// Rows `first` to `first + rows` of a stage, and the layer that they go through.
struct Group {
    const Layer* layer;
    int64_t first, rows;
};

bool round_alike(const Weight& a, const Weight& b) {
    return a.product == b.product && a.input_scale == b.input_scale && a.groups == b.groups && a.parts == b.parts &&
           a.steps == b.steps && a.input_group == b.input_group && a.power_of_two == b.power_of_two &&
           !a.column_sums == !b.column_sums;
}

// One piece of a stage's work: `index` is a row to quantize, or a panel.
struct Item {
    int32_t job, index;
};

// In a job of one row, each of this many first panels stands for kStreams panels, which are that far apart.
int64_t bundles_of(const Job& job) { return job.rows == 1 ? ceil_div(job.n, job.product->panel) / kStreams : 0; }

struct Stage {
    std::vector<Job> jobs;
    std::vector<int64_t> firsts;  // each job's first row in the stage
    std::vector<Item> rows, panels;
    int64_t work = 0, scratch = 0;
};

// Row r of the stage goes to row r of `out`. Each stage's quantized rows overwrite those of the previous one.
Stage plan(const std::vector<Group>& groups, void* out, Output output) {
    Stage stage;
    std::vector<int64_t> places;
    const auto lines = [](int64_t bytes) { return ceil_div(bytes, 64) * 64; };
    const auto word_bytes = [&](const Job& job) { return lines(job.groups * job.parts * job.rows * job.steps * 4); };
    const auto run_bytes = [&](const Job& job) { return lines(job.groups * job.parts * job.rows * job.product->run_bytes); };
    int64_t bytes = 0;
    for (const Group& group : groups) {
        const int64_t width = width_of(*group.layer);
        int64_t start = group.first * width;
        const Weight* last = nullptr;
        for (const Weight& weight : *group.layer) {
            const int32_t number = int32_t(stage.jobs.size());
            const Job job = {weight, group.rows, out, output, start, width, nullptr, nullptr, nullptr, nullptr, nullptr};
            if (last && round_alike(*last, weight)) {
                places.push_back(places.back());
            } else {
                places.push_back(bytes);
                bytes += word_bytes(job) + run_bytes(job) + lines(job.rows * (8 + 4 + job.groups * job.parts * 4));
                for (int32_t row = 0; row < job.rows; ++row) stage.rows.push_back({number, row});
            }
            const int64_t panel = job.product->panel, bundles = bundles_of(job);
            for (int32_t i = 0; i < bundles; ++i) stage.panels.push_back({number, i});
            for (int32_t i = bundles * kStreams; i < ceil_div(job.n, panel); ++i) stage.panels.push_back({number, i});
            stage.jobs.push_back(job), stage.firsts.push_back(group.first);
            stage.work += job.rows * job.k * job.n;
            stage.scratch = std::max(stage.scratch, (3 * kBatchRows + job.steps) * 4 * panel);
            start += job.n, last = &weight;
        }
    }
    char* memory = static_cast<char*>(buffer(Buffer::kRounded, bytes));
    for (size_t i = 0; i < places.size(); ++i) {
        Job& job = stage.jobs[i];
        job.words = reinterpret_cast<uint32_t*>(memory + places[i]);
        job.runs = memory + places[i] + word_bytes(job);
        job.row_sums = reinterpret_cast<int64_t*>(memory + places[i] + word_bytes(job) + run_bytes(job));
        job.row_zeros = reinterpret_cast<int32_t*>(job.row_sums + job.rows);
        job.row_scales = reinterpret_cast<float*>(job.row_zeros + job.rows);
    }
    return stage;
}

// `source(row, k, spare)` returns a row of the stage's input, and may compute it into `spare`.
template <class Source>
void run_stage(const std::vector<Group>& groups, Source source, void* out, Output output, int threads) {
    const Stage stage = plan(groups, out, output);
    threads = team(threads, stage.work);
    const int64_t rows = stage.rows.size(), panels = stage.panels.size();
    const int64_t slices = std::clamp<int64_t>(4 * threads / panels, 1, ceil_div(groups[0].rows, kFewestRows));
#pragma omp parallel num_threads(threads)
    {
        const int64_t k = stage.jobs[0].k;
        auto* spare = static_cast<float*>(buffer(Buffer::kRow, k * 4));
        void* scratch = buffer(Buffer::kScratch, stage.scratch);
#pragma omp for schedule(static)
        for (int64_t i = 0; i < rows; ++i) {
            const auto [number, row] = stage.rows[i];
            const Job& job = stage.jobs[number];
            job.product->prepare(job, row, source(stage.firsts[number] + row, k, spare));
        }
#pragma omp for schedule(guided) nowait
        for (int64_t i = 0; i < panels * slices; ++i) {
            const auto [number, panel] = stage.panels[i / slices];
            const Job& job = stage.jobs[number];
            const int64_t first = job.rows * (i % slices) / slices, end = job.rows * (i % slices + 1) / slices;
            if (first == end) continue;
            if (const int64_t bundles = bundles_of(job); panel < bundles)
                job.product->multiply_row(job, panel, bundles, scratch);
            else
                job.product->multiply(job, panel, first, end - first, scratch);
        }
    }
}

// The rows of `x` that `choose` selects.
template <class Choose>
auto rows_of(const Kernel& kernel, Input x, Choose choose) {
    return [=, &kernel](int64_t row, int64_t k, float* spare) -> const float* {
        const void* data = static_cast<const char*>(x.data) + choose(row) * k * size_of(x.dtype);
        if (x.dtype == Dtype::kFloat32) return static_cast<const float*>(data);
        kernel.widen(data, x.dtype, k, spare);
        return spare;
    };
}

// The same rows go through each group of `firsts` and then the matching group of `downs`.
template <class Source>
void run_gated(const Kernel& kernel, const std::vector<Group>& firsts, const std::vector<Group>& downs,
               Activation activation, Source source, void* out, Output output, int threads) {
    const int64_t rows = firsts.back().first + firsts.back().rows, width = width_of(*firsts[0].layer);
    auto* hidden = static_cast<float*>(buffer(Buffer::kHidden, rows * width * 4));
    run_stage(firsts, source, hidden, Output::kFloat32, threads);
    const auto gated = [&](int64_t row, int64_t k, float* spare) -> const float* {
        kernel.gate(activation, hidden + row * width, width > k ? hidden + row * width + k : nullptr, k, spare);
        return spare;
    };
    run_stage(downs, gated, out, output, threads);
}

// Rows go through in even batches, which bounds the buffers however many there are.
template <class Run>
void in_batches(const Kernel& kernel, Input x, void* out, Output output, int64_t width, Run run) {
    const int64_t batches = ceil_div(x.rows, kBatchRows);
    const int64_t size = output == Output::kSums ? 8 : output == Output::kFloat32 ? 4 : 2;
    for (int64_t batch = 0; batch < batches; ++batch) {
        const int64_t first = x.rows * batch / batches, end = x.rows * (batch + 1) / batches;
        const auto source = rows_of(kernel, x, [=](int64_t row) { return first + row; });
        run(source, end - first, static_cast<char*>(out) + first * width * size);
    }
}

}  // namespace

int64_t width_of(const Layer& layer) {
    int64_t width = 0;
    for (const Weight& weight : layer) width += weight.n;
    return width;
}

void run_linear(const Kernel& kernel, const Layer& layer, Input x, void* out, Output output, int threads) {
    in_batches(kernel, x, out, output, width_of(layer), [&](auto source, int64_t rows, void* to) {
        run_stage({{&layer, 0, rows}}, source, to, output, threads);
    });
}

void run_mlp(const Kernel& kernel, const Mlp& mlp, Activation activation, Input x, void* out, Output output, int threads) {
    in_batches(kernel, x, out, output, width_of(mlp.down), [&](auto source, int64_t rows, void* to) {
        run_gated(kernel, {{&mlp.first, 0, rows}}, {{&mlp.down, 0, rows}}, activation, source, to, output, threads);
    });
}

void run_experts(const Kernel& kernel, const std::vector<Mlp>& experts, Activation activation, Input x, Routing routing,
                 float* out, int threads) {
    const int64_t width = width_of(experts[0].down);
    std::fill_n(out, x.rows * width, 0.f);
    std::vector<int64_t> order;
    for (int64_t i = 0; i < x.rows * routing.each; ++i)
        if (routing.choices[i] >= 0) order.push_back(i);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return routing.choices[a] < routing.choices[b]; });

    for (size_t done = 0; done < order.size();) {
        const int64_t *picks = order.data() + done, left = order.size() - done;
        std::vector<Group> firsts, downs;
        int64_t rows = 0;
        while (rows < std::min(left, kStageRows)) {
            const int64_t expert = routing.choices[picks[rows]];
            int64_t count = 1;
            while (count < std::min(left - rows, kBatchRows) && routing.choices[picks[rows + count]] == expert) ++count;
            firsts.push_back({&experts[expert].first, rows, count}), downs.push_back({&experts[expert].down, rows, count});
            rows += count;
        }
        auto* results = static_cast<float*>(buffer(Buffer::kResults, rows * width * 4));
        const auto token = [&](int64_t row) { return picks[row] / routing.each; };
        run_gated(kernel, firsts, downs, activation, rows_of(kernel, x, token), results, Output::kFloat32, threads);
        // One thread adds all of a token's results, so their order does not depend on the number of threads.
        const int parts = team(threads, rows * width);
#pragma omp parallel for num_threads(parts) schedule(static)
        for (int part = 0; part < parts; ++part)
            for (int64_t row = 0; row < rows; ++row)
                if (token(row) * parts / x.rows == part)
                    kernel.add_share(results + row * width, routing.shares[picks[row]], width, out + token(row) * width);
        done += rows;
    }
}

}  // namespace octavo

// The jobs that consist of one parallel loop.
#include "driver.h"

#include <algorithm>
#include <array>

#include "threads.h"

namespace octavo {
namespace {

// Smaller weights, such as experts, use one thread. Between them, idle threads would spin on the cores doing file I/O.
constexpr int64_t kThreadedRounding = 1 << 22;
// This much of a float matrix stays in the level-2 cache while rows pass over it, with as much again being prefetched.
constexpr int64_t kMatrixBytes = 1 << 17;

float* attention_scratch(int64_t width) {
    const int64_t for_few = kQueryRows * (2 * width + kKeyRun);
    const int64_t for_prompt = 2 * width * (kPromptRows + kPromptKeys) + kPromptRows * kPromptKeys;
    return static_cast<float*>(buffer(Buffer::kScratch, std::max(for_few, for_prompt) * 4));
}

// Several heads read the channels of one query or key, so this waits until all have run.
void update_history(const DeltaJob& job) {
    const int64_t values = job.heads * job.value_width, channels = 2 * job.key_heads * job.key_width + values;
    for (int64_t sequence = 0; sequence < job.sequences; ++sequence) {
        float* history = job.history + sequence * channels * job.taps;
        for (int64_t tap = 0; tap < job.taps; ++tap) {
            const int64_t token = job.tokens - job.taps + tap, stride = token < 0 ? job.taps : 1;
            const float* from = token < 0 ? history + tap + job.tokens : job.projected + (sequence * job.tokens + token) * (channels + values);
            for (int64_t channel = 0; channel < channels; ++channel) history[channel * job.taps + tap] = from[channel * stride];
        }
    }
}

}  // namespace

void run(const Kernel& kernel, const FloatJob& job, int threads) {
    const int64_t step = 4 * std::max<int64_t>(1, kMatrixBytes / 4 / (job.k * size_of(job.dtype)));
#pragma omp parallel for num_threads(team(threads, job.rows * job.k * job.n)) schedule(guided)
    for (int64_t first = 0; first < job.n; first += step) kernel.dots(job, first, std::min(first + step, job.n));
}

void run_norm(const Kernel& kernel, const Norm& norm, const float* x, int64_t rows, int64_t width, float* out, int threads) {
#pragma omp parallel for num_threads(team(threads, rows * width)) schedule(static)
    for (int64_t row = 0; row < rows; ++row) kernel.normalise(norm, x + row * width, width, out + row * width);
}

void run(const Kernel& kernel, const RotateJob& job, int threads) {
    const Heads& h = job.heads;
    const int64_t rows = h.sequences * h.tokens;
#pragma omp parallel for num_threads(team(threads, rows * h.queries * h.width, 1 << 14)) schedule(static)
    for (int64_t row = 0; row < rows; ++row) kernel.rotate(job, row / h.tokens, row % h.tokens);
}

void run(const Kernel& kernel, const AttendJob& job, int threads) {
    const Heads& h = job.heads;
    const bool is_prompt = h.tokens >= kPromptTokens;
    const auto attend = is_prompt ? kernel.attend_prompt : kernel.attend;
    const int64_t step = is_prompt ? kPromptRows : kQueryRows;
    const int64_t rows = h.tokens * (h.queries / h.shared), blocks = ceil_div(rows, step), heads = h.sequences * h.shared;
#pragma omp parallel for num_threads(team(threads, heads * rows * h.length * h.width)) schedule(dynamic)
    for (int64_t item = 0; item < heads * blocks; ++item) {
        // The last tokens see the most keys, so they go first.
        const int64_t head = item / blocks, first = (blocks - 1 - item % blocks) * step;
        attend(job, head / h.shared, head % h.shared, first, std::min(step, rows - first), attention_scratch(h.width));
    }
}

void run(const Kernel& kernel, const DeltaJob& job, int threads) {
    const int64_t heads = job.sequences * job.heads;
    const int64_t floats = (2 * job.key_width + job.value_width) * (2 * job.taps + 1) + job.value_width;
#pragma omp parallel for num_threads(team(threads, heads * job.tokens * job.key_width * job.value_width)) schedule(dynamic)
    for (int64_t head = 0; head < heads; ++head)
        kernel.delta_rule(job, head / job.heads, head % job.heads, static_cast<float*>(buffer(Buffer::kScratch, floats * 4)));
    update_history(job);
}

void run(const Kernel& kernel, const PagedJob& job, int threads) {
    std::vector<std::array<int64_t, 4>> items;
    for (int64_t sequence = 0; sequence < job.sequences; ++sequence) {
        const int64_t rows = (job.starts[sequence + 1] - job.starts[sequence]) * (job.heads / job.shared);
        for (int64_t shared = 0; shared < job.shared; ++shared)
            for (int64_t end = rows; end > 0; end -= kQueryRows)
                items.push_back({sequence, shared, end - std::min(end, kQueryRows), std::min(end, kQueryRows)});
    }
#pragma omp parallel for num_threads(usable_threads(threads)) schedule(dynamic)
    for (size_t i = 0; i < items.size(); ++i)
        kernel.attend_pages(job, items[i][0], items[i][1], items[i][2], items[i][3], attention_scratch(job.width));
}

void run(const Kernel& kernel, const RoundJob& job, int threads) {
    const int64_t size = job.groups * job.group_size;
    threads = job.search ? team(threads, size) : team(threads, size, kThreadedRounding);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t group = 0; group < job.groups; ++group) kernel.round_group(job, group);
}

void run(const Kernel& kernel, const SolveJob& job, int threads) {
#pragma omp parallel for num_threads(usable_threads(threads)) schedule(static)
    for (int64_t strip = 0; strip < ceil_div(job.n, kStripRows); ++strip) kernel.solve_strip(job, strip);
}

}  // namespace octavo

// Shares a product among threads. OpenMP resolves to the runtime that torch loaded, so both use one pool.
#include <algorithm>
#include <vector>

#include "kernel.h"

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_thread_num() { return 0; }
#endif

namespace octavo {
namespace {

struct alignas(64) Line {
    char bytes[64];
};

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Below this many multiplications, waking other threads costs more than they save.
constexpr int64_t kThreadedWork = 1 << 16;
// Between small weights, such as experts, idle threads would spin on the cores that read and write files.
constexpr int64_t kThreadedRounding = 1 << 22;

}  // namespace

void run(const Product& product, Job job, int threads) {
    const int64_t rows = job.rows, segments = job.groups * job.parts, panels = ceil_div(job.n, product.panel);
    if (rows * job.k * job.n < kThreadedWork) threads = 1;

    // Rows go through in batches, which bounds the buffers however many there are.
    const int64_t batch = std::min(rows, kBatchRows);
    const int64_t word_lines = ceil_div(segments * batch * job.steps * 4, 64);
    const int64_t scale_lines = ceil_div(segments * batch * 4, 64), sum_lines = ceil_div(batch * 8, 64);
    const int64_t scratch_lines = ceil_div((kBatchRows * 8 + job.steps * 4) * product.panel, 64);
    // Kept between calls: fresh pages would cost more than a small product.
    static thread_local std::vector<Line> buffer;
    buffer.resize(std::max<size_t>(buffer.size(), word_lines + scale_lines + sum_lines + threads * scratch_lines));
    job.words = reinterpret_cast<uint32_t*>(buffer.data());
    job.row_scales = reinterpret_cast<float*>(buffer.data() + word_lines);
    job.row_sums = reinterpret_cast<int64_t*>(buffer.data() + word_lines + scale_lines);
    Line* scratch = buffer.data() + word_lines + scale_lines + sum_lines;

#pragma omp parallel num_threads(threads) firstprivate(job)
    for (int64_t left = rows; left > 0; left -= job.rows) {
        job.rows = std::min(left, batch);
#pragma omp for schedule(static)
        for (int64_t row = 0; row < job.rows; ++row) product.prepare(job, row);
#pragma omp for schedule(guided)
        for (int64_t panel = 0; panel < panels; ++panel)
            product.multiply(job, panel, scratch + omp_get_thread_num() * scratch_lines);
        job.x += job.rows * job.k;
        if (job.sums)
            job.sums += job.rows * job.n;
        else
            job.out += job.rows * job.n;
    }
}

void run(const Kernel& kernel, const HalfJob& job, int threads) {
    if (job.rows * job.k * job.n < kThreadedWork) threads = 1;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < job.n; ++column) kernel.half(job, column);
}

void run(const Kernel& kernel, const RoundJob& job, int threads) {
    if (job.groups * job.group_size < (job.search ? kThreadedWork : kThreadedRounding)) threads = 1;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t group = 0; group < job.groups; ++group) kernel.round_group(job, group);
}

void run(const Kernel& kernel, const SolveJob& job, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t strip = 0; strip < ceil_div(job.n, kStripRows); ++strip) kernel.solve_strip(job, strip);
}

}  // namespace octavo

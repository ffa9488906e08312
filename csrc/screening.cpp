#include "screening.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

namespace octavo {

std::vector<int64_t> screen(const ScreenJob& job) {
    // Nearly all runs of this many tokens hold no candidate, and a vectorised comparison shows that.
    constexpr int64_t kRun = 64;
    std::vector<int64_t> chosen;
    for (int64_t row = 0; row < job.rows; ++row) {
        const float *logits = job.logits + row * job.tokens, *errors = job.errors, *x = job.x + row * job.width;
        const float norm = float(std::sqrt(std::inner_product(x, x + job.width, x, 0.0)));
        // The highest lower bounds so far. Once there are `keep`, no token below the least of them can be kept.
        std::priority_queue<float, std::vector<float>, std::greater<>> best;
        float threshold = -INFINITY;
        const auto may_be_kept = [&](int64_t i) { return logits[i] + errors[i] * norm >= threshold; };
        std::vector<int64_t> passed;
        for (int64_t start = 0; start < job.tokens; start += kRun) {
            const int64_t end = std::min(start + kRun, job.tokens);
            int any = 0;
            for (int64_t i = start; i < end; ++i) any |= may_be_kept(i);
            for (int64_t i = start; any && i < end; ++i) {
                if (!may_be_kept(i)) continue;
                passed.push_back(i);
                if (job.lowered[i]) continue;
                best.push(logits[i] - errors[i] * norm);
                if (int64_t(best.size()) > job.keep) best.pop();
                if (int64_t(best.size()) == job.keep) threshold = best.top();
            }
        }
        std::copy_if(passed.begin(), passed.end(), std::back_inserter(chosen), may_be_kept);
    }
    std::sort(chosen.begin(), chosen.end());
    chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
    return chosen;
}

}  // namespace octavo

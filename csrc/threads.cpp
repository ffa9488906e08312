#include "threads.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <memory>

#ifdef _OPENMP
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#endif

namespace octavo {

static std::atomic<int> limit = INT_MAX;

void limit_threads(int most) { limit = std::max(most, 1); }

#ifdef _OPENMP
namespace {

// A forked child has none of the pool's threads, and GNU OpenMP would wait for them for ever. So the pool is released
// before a fork, and both processes start another. A runtime too old for that leaves the child one thread.
const auto release_pool = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
constexpr int kSoftPause = 1;
thread_local bool released;

[[maybe_unused]] const int registered = pthread_atfork(
    [] { released = release_pool && release_pool(kSoftPause) == 0; }, nullptr, [] { if (!released) limit = 1; });

}  // namespace

// Unlike the caller's own affinity, OpenMP's count is still right when it has bound each thread to one core.
int usable_threads(int wanted) { return wanted <= 1 ? 1 : std::min({wanted, limit.load(), omp_get_num_procs()}); }
void set_own_threads(int count) { omp_set_num_threads(std::max(count, 1)); }
#else
int usable_threads(int) { return 1; }
void set_own_threads(int) {}
#endif

void* buffer(Buffer kind, int64_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    static thread_local struct {
        std::unique_ptr<Line[]> lines;
        int64_t bytes = 0;
    } kept[int(Buffer::kCount)];
    auto& one = kept[int(kind)];
    if (one.bytes < bytes) one.lines.reset(new Line[ceil_div(bytes, 64)]), one.bytes = bytes;
    return one.lines.get();
}

}  // namespace octavo

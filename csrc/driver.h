// Choosing a kernel, and sharing its work among threads. Nothing here checks a shape.
#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace octavo {

// The kernels that this CPU can run, fastest first.
std::vector<std::pair<std::string, Kernel>> detect();

// Weights that read the same input, and whose outputs are concatenated.
using Layer = std::vector<Weight>;
int64_t width_of(const Layer&);

struct Input {
    const void* data;
    Dtype dtype;
    int64_t rows;
};

// down(activation(gate) * up), where `first` is the fused gate and up projection. If that is only as wide as the input
// of `down`, it is down(activation(up)).
struct Mlp {
    Layer first, down;
};

// Top-k routing: `each` is k, `choices` are the expert ids and `shares` their weights. A negative id is skipped.
struct Routing {
    const int64_t* choices;
    const float* shares;
    int64_t each;
};

void run_linear(const Kernel&, const Layer&, Input x, void* out, Output, int threads);
void run_mlp(const Kernel&, const Mlp&, Activation, Input x, void* out, Output, int threads);
void run_experts(const Kernel&, const std::vector<Mlp>&, Activation, Input x, Routing, float* out, int threads);
void run_norm(const Kernel&, const Norm&, const float* x, int64_t rows, int64_t width, float* out, int threads);
void run(const Kernel&, const FloatJob&, int threads);
void run(const Kernel&, const RotateJob&, int threads);
void run(const Kernel&, const AttendJob&, int threads);
void run(const Kernel&, const DeltaJob&, int threads);
void run(const Kernel&, const PagedJob&, int threads);
void run(const Kernel&, const RoundJob&, int threads);
void run(const Kernel&, const SolveJob&, int threads);

}  // namespace octavo

// A complete Kernel: the three matmuls and all other operations, for the instruction set of the including file.
#pragma once

#include "attention.h"
#include "delta_net.h"
#include "gptq.h"
#include "prompt_attention.h"
#include "tiles.h"

namespace octavo {
namespace {

template <class W8A8, class W8A16, class Fp8, class Asymmetric = W8A8>
constexpr Kernel kernel_of() {
    return {product<W8A8>(), product<Asymmetric>(), product<W8A16>(), product<Fp8>(), dots, widen, gate, add_share,
            normalise, add_and_normalise, rotate, attend, attend_prompt, attend_pages, delta_rule, round_group, solve_strip};
}

}  // namespace
}  // namespace octavo

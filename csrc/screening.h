// Choosing the tokens whose logits must be computed exactly, from logits that are known to within a bound.
#pragma once

#include <cstdint>
#include <vector>

namespace octavo {

// A logit is wrong by at most its token's error times the norm of its row of `x` (Cauchy-Schwarz).
struct ScreenJob {
    const float* logits;  // [row][token]
    const float* errors;  // [token]
    const float* x;       // [row][width]
    const bool* lowered;  // [token]: a penalty may lower its logit later, so it cannot rule other tokens out
    int64_t rows, tokens, width, keep;
};

// In ascending order, every token that can be among the `keep` highest of some row.
std::vector<int64_t> screen(const ScreenJob&);

}  // namespace octavo

// Keeping W8A8 exact where its products are summed in 16 bits.
//
// vpmaddubsw multiplies a weight plus 128 by an activation, and adds two such products in a 16-bit lane. It saturates
// unless the two activations' positive values add up to at most 128, and their negative ones too. A run of steps is
// then summed in the same lanes. It starts from -128 times its activations, which cancels the weights' offset, so its
// sum fits if their magnitudes add up to at most 255.
//
// A token's scale is set by its largest value, so most codes are small and both conditions usually hold. Codes that
// would break one spill: they are replaced by zeros, and multiplied on their own after the runs.
#pragma once

#include "vectors.h"

namespace octavo {
namespace {

// What one row needs besides its words, for one segment.
template <class P, bool = (P::kRun > 0)>
struct Runs {};
template <class P>
struct Runs<P, true> {
    static constexpr int kSteps = P::kSpan / 4;
    uint32_t starts[kSteps / P::kRun];  // two lanes each
    uint32_t count;
    struct Spill {
        uint32_t word, step;
    } spills[2 * kSteps + 1];  // a word spills at most twice
};

// For each of a word's two lanes: the sum of its positive codes, and the magnitude of the sum of its negative ones.
struct Magnitudes {
    uint32_t positive, negative;

    explicit Magnitudes(uint32_t word) {
        const uint32_t signs = word >> 7 & 0x01010101, negatives = (signs << 8) - signs;
        const auto in_lanes = [](uint32_t bytes) { return (bytes & 0x00ff00ff) + (bytes >> 8 & 0x00ff00ff); };
        positive = in_lanes(word & ~negatives), negative = in_lanes((~word & negatives) + signs);
    }

    bool saturate() const { return ((positive + 0x007f007f) | (negative + 0x007f007f)) & 0xff00ff00; }
};

// One code of each lane. Neither half of a word can saturate.
constexpr uint32_t kHalfOfWord = 0xff00ff00;

// Returns the sum of the codes that stay in the runs. Which codes spill is as good as random, so no loop branches on
// it. The compiler vectorises the first.
template <class P>
int32_t make_runs(uint32_t* __restrict words, int64_t steps, Runs<P>& __restrict runs) {
    uint32_t spilled[Runs<P>::kSteps];
    int32_t kept = 0;
    for (int64_t run = 0; run < steps / P::kRun; ++run) {
        uint32_t positive = 0, negative = 0;
#pragma GCC unroll 8
        for (int i = 0; i < P::kRun; ++i) {
            const uint32_t word = words[run * P::kRun + i];
            const uint32_t safe = Magnitudes(word).saturate() ? word & kHalfOfWord : word;
            const Magnitudes own(safe);
            const uint32_t stays = (positive + negative + own.positive + own.negative) & 0xff00ff00 ? 0 : ~0u;
            positive += own.positive & stays, negative += own.negative & stays;
            words[run * P::kRun + i] = safe & stays, spilled[run * P::kRun + i] = word - (safe & stays);
        }
        const int32_t low = int32_t(positive & 0xffff) - int32_t(negative & 0xffff);
        const int32_t high = int32_t(positive >> 16) - int32_t(negative >> 16);
        runs.starts[run] = (uint32_t(-128 * low) & 0xffff) | uint32_t(-128 * high) << 16;
        kept += low + high;
    }
    auto* end = runs.spills;
    for (uint32_t step = 0; step < steps; ++step) *end = {spilled[step], step}, end += spilled[step] != 0;
    for (auto *spill = runs.spills, *last = end; spill != last; ++spill) {
        const uint32_t half = spill->word & kHalfOfWord & -uint32_t(Magnitudes(spill->word).saturate());
        spill->word -= half, *end = {half, spill->step}, end += half != 0;
    }
    runs.count = uint32_t(end - runs.spills);
    return kept;
}

template <class P>
Runs<P>* runs_of(const Job& job, int64_t segment, int64_t row) {
    return static_cast<Runs<P>*>(job.runs) + segment * job.rows + row;
}

}  // namespace
}  // namespace octavo

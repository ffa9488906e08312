// AVX2 with FMA and F16C: Haswell, Zen and later.
#include "whole.h"
#include "x86.h"

const octavo::Kernel octavo::avx2 = kernel_of<BytesInRuns, Widened<Int16>, Fp8, Widened<Int8>>();

// AVX-512: Skylake, Zen 4 and later.
#include "whole.h"
#include "x86.h"

const octavo::Kernel octavo::avx512bw = kernel_of<BytesInRuns, Widened<Int16>, Fp8, Widened<Int8>>();

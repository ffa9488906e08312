// AVX-512: Skylake, Zen 4 and later.
#include "whole.h"
#include "x86.h"

const octavo::Kernel octavo::avx512bw = kernel_of<Widened<Int8>, Widened<Int16>, Fp8>();

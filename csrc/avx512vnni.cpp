// AVX-512 with VNNI: Cascade Lake, Zen 4 and later.
#include "vnni.h"

const octavo::Product octavo::avx512vnni_w8a8 = product<W8A8>(), octavo::avx512vnni_w8a16 = product<W8A16>();

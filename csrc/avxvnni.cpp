// VNNI without AVX-512: Alder Lake and later.
#include "vnni.h"

const octavo::Product octavo::avxvnni_w8a8 = product<W8A8>(), octavo::avxvnni_w8a16 = product<W8A16>();

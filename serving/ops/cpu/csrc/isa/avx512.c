#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma")
#endif

#include "avx512.h"

#define FEEDS_L1 1 /* Intel's processors run this build */

#include "../kernels/attention.h"
#include "../kernels/elementwise.h"
#include "../kernels/linear.h"
#include "../kernels/recurrent.h"

const FloatKernels avx512_floats = {LANES, linear, lookup, attention, recurrent, elementwise};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif

// The current back end's kernels for a depthwise filter of a few taps.
#pragma once

#ifdef __CUDACC__
#include "cuda/short_filter.cuh"
#else
#include "cpu/short_filter.h"
#endif

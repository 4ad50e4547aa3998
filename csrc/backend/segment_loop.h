// The current back end's reduce_segments and dot_segments.
#pragma once

#ifdef __CUDACC__
#include "cuda/segment_loop.cuh"
#else
#include "cpu/segment_loop.h"
#endif

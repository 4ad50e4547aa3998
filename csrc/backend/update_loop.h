// The current back end's update_segments.
#pragma once

#ifdef __CUDACC__
#include "cuda/segment_loop.cuh"
#else
#include "cpu/update_loop.h"
#endif

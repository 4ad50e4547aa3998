// The current back end's update_with_sums.
#pragma once

#ifdef __CUDACC__
#include "cuda/update_loop.cuh"
#else
#include "cpu/update_loop.h"
#endif

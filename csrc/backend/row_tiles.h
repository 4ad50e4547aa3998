// The current back end's for_tiles, and what the functors that it runs need of a device.
#pragma once

#ifdef __CUDACC__
#include "cuda/row_tiles.cuh"
#else
#include "cpu/row_tiles.h"
#endif

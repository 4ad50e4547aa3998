// The current back end's move_rows.
#pragma once

#ifdef __CUDACC__
#include "cuda/move_rows.cuh"
#else
#include "cpu/move_rows.h"
#endif

// The current back end's fold_columns.
#pragma once

#ifdef __CUDACC__
#include "cuda/fold.cuh"
#else
#include "cpu/fold.h"
#endif

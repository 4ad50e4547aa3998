// The current back end's choice of kernels.
#pragma once

#ifdef __CUDACC__
#include "cuda/choose.h"
#else
#include "cpu/choose.h"
#endif

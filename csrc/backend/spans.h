// The current back end's for_spans.
#pragma once

#ifdef __CUDACC__
#include "cuda/spans.cuh"
#else
#include "cpu/spans.h"
#endif

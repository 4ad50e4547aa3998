// Reductions over segments, and their transpose, compiled for CUDA.
#include "ops/segment_expand.h"
#include "ops/segment_reduce.h"

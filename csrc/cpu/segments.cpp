// Reductions over segments, and their transpose, compiled for the CPU.
#include "ops/segment_expand.h"
#include "ops/segment_reduce.h"

// Softmax over segments, compiled for CUDA.
#include "ops/segment_softmax.h"

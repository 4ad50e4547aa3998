// The sparse linear layer, compiled for CUDA.
#include "ops/sparse_linear.h"

// The operators on indices, compiled for CUDA.
#include "ops/indexing.h"

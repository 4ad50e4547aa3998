// Messages with edge features, compiled for CUDA.
#include "ops/aggregate.h"

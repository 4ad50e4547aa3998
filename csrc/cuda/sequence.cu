// Context projection and position encoding, compiled for CUDA.
#include "ops/context_projection.h"
#include "ops/position_encoding.h"

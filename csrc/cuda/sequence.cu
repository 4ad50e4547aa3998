// The sequence operators, compiled for CUDA.
#include "ops/context_projection.h"
#include "ops/position_encoding.h"
#include "ops/rearrange.h"
#include "ops/row_conv.h"

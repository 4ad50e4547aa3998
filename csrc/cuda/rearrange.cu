// The operators that only move or number rows, compiled for CUDA.
#include "ops/conv_layouts.h"
#include "ops/numbering.h"
#include "ops/rearrange.h"

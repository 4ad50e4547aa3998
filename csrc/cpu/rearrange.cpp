// The operators that only move or number rows, compiled for the CPU.
#include "ops/rearrange.h"

#include "ops/conv_layouts.h"
#include "ops/numbering.h"

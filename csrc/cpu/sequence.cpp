// The sequence operators, compiled for the CPU.
#include "ops/context_projection.h"
#include "ops/position_encoding.h"
#include "ops/rearrange.h"
#include "ops/row_conv.h"

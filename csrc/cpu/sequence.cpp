// Context projection and position encoding, compiled for the CPU.
#include "ops/context_projection.h"
#include "ops/position_encoding.h"

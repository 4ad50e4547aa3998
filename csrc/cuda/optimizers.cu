// The optimizer steps, compiled for CUDA.
#include "ops/update_rows.h"

// The bags of many tables, compiled for CUDA.
#include "ops/features.h"

// The sparse linear layer, compiled for the CPU.
#include "ops/sparse_linear.h"

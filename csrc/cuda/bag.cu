// Embedding bags, compiled for CUDA.
#include "ops/bag.h"

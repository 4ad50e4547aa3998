// Sparse and sampled products, compiled for CUDA.
#include "ops/products.h"

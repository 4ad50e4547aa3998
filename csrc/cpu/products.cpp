// Sparse and sampled products, compiled for the CPU.
#include "ops/products.h"

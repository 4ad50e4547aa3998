// The depthwise convolution, compiled for CUDA.
#include "ops/row_conv.h"

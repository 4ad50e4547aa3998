// The depthwise convolution, compiled for the CPU.
#include "ops/row_conv.h"

// Softmax over segments, compiled for the CPU.
#include "ops/segment_softmax.h"

// The operators on indices, compiled for the CPU.
#include "ops/indexing.h"

// Messages with edge features, compiled for the CPU.
#include "ops/aggregate.h"

// Embedding bags, compiled for the CPU.
#include "ops/bag.h"

// The bags of many tables, compiled for the CPU.
#include "ops/features.h"

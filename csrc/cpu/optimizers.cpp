// The optimizer steps, compiled for the CPU.
#include "ops/update_rows.h"

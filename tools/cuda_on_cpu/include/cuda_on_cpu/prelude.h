// Included ahead of every source, as nvcc includes cuda_runtime.h.
#pragma once

#define CUDA_ON_CPU 1
#define __CUDACC__ 1  // __CUDA_ARCH__ stays undefined: host and device code share one pass.
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define CUDART_VERSION 13000
#define CUDA_VERSION 13000

#define __global__ __attribute__((noipa))  // Keeps the one address that cudaFuncSetAttribute sees.
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_assume(...) ((void)0)

#include <assert.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "arithmetic.h"
#include "collectives.h"
#include "half.h"
#include "launch.h"
#include "memory.h"
#include "torch.h"
#include "vectors.h"

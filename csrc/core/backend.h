// The loops that each back end supplies to the operators in ops/.
#pragma once

#include "core/call.h"
#include "core/sort.h"

#ifdef __CUDACC__
#include "cuda/segment_loop.cuh"
#include "cuda/spans.cuh"
#define PADDLE_OPS_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(paddle_ops, CUDA, library)
#else
#include "cpu/segment_loop.h"
#include "cpu/spans.h"
#include "cpu/update_loop.h"
#define PADDLE_OPS_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(paddle_ops, CPU, library)
#endif

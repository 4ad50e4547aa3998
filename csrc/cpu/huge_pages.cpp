// Lets Python ask for huge pages under a fresh tensor, as every operator's result gets them.
#include "core/backend.h"

namespace paddle_ops {
namespace {

void prefer_huge_pages(const Tensor& out) { Call(out).result("out", out); }

}  // namespace

PADDLE_OPS_KERNELS(library) { library.impl("prefer_huge_pages", TORCH_BOX(&prefer_huge_pages)); }

}  // namespace paddle_ops

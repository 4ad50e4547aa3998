// Lets Python ask for huge pages under a fresh tensor, as every operator's result gets them.
#include "backend/call.h"

namespace paddle_ops {
namespace {

void prefer_huge_pages(const Tensor& out) { Call(out).result({out}, sizes_of(out)); }

}  // namespace

PADDLE_OPS_ENTRIES(huge_pages) {
  entries.add<&prefer_huge_pages>("prefer_huge_pages", "(Tensor(a!) out) -> ()");
}

}  // namespace paddle_ops

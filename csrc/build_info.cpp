// Reports how the package was built. It does not link torch, so it loads under any version.
#include <pybind11/pybind11.h>

PYBIND11_MODULE(_build_info, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("torch_version") = PADDLE_OPS_TORCH_VERSION;
  module.attr("cpu_libraries") = PADDLE_OPS_CPU_LIBRARIES;
  module.attr("cuda_architectures") = PADDLE_OPS_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = PADDLE_OPS_CUDA_VERSION;
  module.attr("cuda_left_out") = PADDLE_OPS_CUDA_LEFT_OUT;
}

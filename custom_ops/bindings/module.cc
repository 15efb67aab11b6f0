// What Python may ask the library: what it was built for, and which kernels a call gets.
#include <pybind11/pybind11.h>

#include <utility>

#include "bindings/inference.h"
#include "bindings/peers.h"
#include "kernels/cpu/blas.h"
#include "kernels/gating.h"
#include "kernels/gemm.h"

PYBIND11_MODULE(_native, module) {
  using namespace paddle_moe;
  module.attr("built_for") = PADDLE_MOE_BUILT_FOR;
  module.attr("max_experts") = kMaxExperts;
  module.attr("max_width") = kMaxWidth;
  module.attr("max_expert_groups") = kMaxExpertGroups;
  module.def("bytes_sent", [] { return Peers::bytes_sent.load(); });
  module.def("load_blas", cpu::LoadBlas);
  module.def("take_inference_error", [] { return std::exchange(inference_error, ""); });
#ifdef PADDLE_MOE_WITH_CUDA
  module.def("uses_wgmma", [](int device, bool is_16_bit, int32_t d_model, int32_t d_hidden) {
    return UsesWgmma(device, is_16_bit ? DType::kBfloat16 : DType::kFloat32, {d_model, d_hidden});
  });
#endif
}

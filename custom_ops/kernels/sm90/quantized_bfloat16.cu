#include "kernels/sm90/quantized_gemm.cuh"

template void paddle_moe::cuda::RunHopperQuantizedGemm(const ForwardProduct<__nv_bfloat16>&,
                                                       const Gpu&);

#include "kernels/sm90/quantized/gemm.cuh"

template void paddle_moe::cuda::RunHopperQuantizedGemm(const SwappedProduct<__nv_bfloat16>&,
                                                       const Gpu&);

#include "kernels/sm90/quantized/gemm.cuh"

template void paddle_moe::cuda::RunHopperQuantizedGemm(const SwappedProduct<__half>&, const Gpu&);

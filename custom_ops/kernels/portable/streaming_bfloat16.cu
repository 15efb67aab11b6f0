#include "kernels/portable/streaming.cuh"

template void paddle_moe::cuda::RunStreamingGemm(const SwappedProduct<__nv_bfloat16>&, bool,
                                                 const Gpu&);

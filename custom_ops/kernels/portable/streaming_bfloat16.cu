#include "kernels/portable/streaming.cuh"

template void paddle_moe::cuda::RunStreamingGemm(const ForwardProduct<__nv_bfloat16>&,
                                                 const Weights&, const Gpu&);

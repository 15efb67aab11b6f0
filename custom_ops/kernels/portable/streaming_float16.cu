#include "kernels/portable/streaming.cuh"

template void paddle_moe::cuda::RunStreamingGemm(const ForwardProduct<__half>&, const Weights&,
                                                 const Gpu&);

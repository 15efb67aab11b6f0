#include "kernels/portable/streaming.cuh"

template void paddle_moe::cuda::RunStreamingGemm(const SwappedProduct<__half>&, bool, const Gpu&);

#include "kernels/portable/gemm.cuh"

MOE_INSTANTIATE_GEMM(paddle_moe::cuda::PortableGemm, __half);

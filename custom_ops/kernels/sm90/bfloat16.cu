#include "kernels/sm90/gemm.cuh"

MOE_INSTANTIATE_GEMM(paddle_moe::cuda::HopperGemm, __nv_bfloat16);

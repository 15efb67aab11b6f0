// LoRA's products, in which one width is only the rank. They wait for memory, and would leave most
// of a general tile empty. Hopper has a kernel for them; elsewhere they are the tasks they extend.
#pragma once

#include "kernels/gemm.h"

namespace paddle_moe {

// Without a bias, a low-rank term or a wide output.
struct NarrowProject : Project {};

// It neither adds nor sums rows.
struct NarrowWeightGradient : WeightGradient {};

void Run(const NarrowProject&, const Gpu&);
void Run(const NarrowWeightGradient&, const Gpu&);

}  // namespace paddle_moe

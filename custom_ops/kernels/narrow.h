// LoRA's products, in which one width is only the rank. They wait for memory, and would leave most
// of a general tile empty. Hopper has a kernel for them; elsewhere they are the tasks they extend.
#pragma once

#include "kernels/gemm.h"

namespace paddle_moe {

// Without a bias, a low-rank term or a wide output.
struct NarrowProject : Project {};

// It neither adds nor sums rows.
struct NarrowWeightGradient : WeightGradient {};

// Both products that B's factor has with the output's gradients, in one reading of those.
struct BackpropFactor {
  NarrowProject narrowed_grads;  // output_grads @ B^T
  NarrowWeightGradient b_grads;  // narrowed^T @ output_grads, with output_grads as its `tokens`
};

// output = score * row
struct ScoreRows {
  DType dtype;
  Groups groups;
  Rows rows;               // Takes no index.
  const void* row_scores;  // [rows], wide
  void* output;
};

void Run(const BackpropFactor&, Cpu);
void Run(const ScoreRows&, Cpu);

void Run(const BackpropFactor&, const Gpu&);
void Run(const ScoreRows&, const Gpu&);
void Run(const NarrowProject&, const Gpu&);
void Run(const NarrowWeightGradient&, const Gpu&);

}  // namespace paddle_moe

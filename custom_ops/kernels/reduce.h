// Sums over rows, always in one fixed order. Scores and their gradients are wide (see gating.h).
#pragma once

#include "kernels/routing.h"
#include "kernels/task.h"

namespace paddle_moe {

// output[token] = addend[token] + the sum of score * row over the token's slots.
struct Combine {
  DType dtype;
  int32_t num_tokens;
  int32_t top_k;
  int32_t width;
  const void* rows;              // [T * K, width]
  const int32_t* slot_rows;      // [T, K], -1 where dropped
  const void* scores;            // [T, K]; null means 1
  const void* addend = nullptr;  // [T, width]; optional
  void* output;                  // [T, width]
  // [T]; optional. The token that each row of the output sums, among any number of them.
  const int32_t* tokens = nullptr;
};

// output[group] = sum of score * row over the group.
struct BiasGradient {
  DType dtype;
  Groups groups;
  Rows rows;
  const void* row_scores;  // [rows]; null means 1
  void* output;            // [groups, width]
};

// score_grads[slot] = the sum of its row's parts + <output_grads[token], bias[expert]>
struct ScoreGradient {
  DType dtype;
  Slots slots;
  int32_t top_k;
  const int32_t* slot_rows;  // [T, K], -1 where dropped
  const void* parts;         // [T * K, num_parts]
  int32_t num_parts;
  Rows output_grads;  // Takes no index.
  const void* bias;   // [E, width]; optional
  void* score_grads;  // [T, K]
};

void Run(const Combine&, Cpu);
void Run(const BiasGradient&, Cpu);
void Run(const ScoreGradient&, Cpu);

void Run(const Combine&, const Gpu&);
void Run(const BiasGradient&, const Gpu&);
void Run(const ScoreGradient&, const Gpu&);

}  // namespace paddle_moe

// Grouped matrix products: each group of rows meets its own weight matrix.
#pragma once

#include <initializer_list>

#include "kernels/activation.h"
#include "kernels/quantized.h"
#include "kernels/reduce.h"
#include "kernels/task.h"

namespace paddle_moe {

// One [input width, width] matrix for each group, or its transpose.
struct Weights {
  const void* data;
  int32_t width;
  bool transposed = false;
  WeightFormat format = WeightFormat::kPlain;  // Any other needs the groups' offsets.

  MOE_HOST_DEVICE bool IsQuantized() const { return format != WeightFormat::kPlain; }
  // Quantised ones, for an input of this width.
  MOE_HOST_DEVICE QuantizedMatrices Matrices(int32_t depth) const {
    return {data, format, transposed ? width : depth, transposed ? depth : width};
  }
};

// Adds rows @ weights to a product, as further steps of its reduction. This is how LoRA's update
// joins the frozen weights' product without passing through memory.
struct LowRankTerm {
  Rows rows = {nullptr, 0};  // [rows, rank]; takes no index. Rank 0 adds nothing.
  Weights weights = {};      // As wide as the product's own, and transposed if those are.

  MOE_HOST_DEVICE int32_t rank() const { return rows.width; }
};

struct ProjectAndActivate;

// output = input @ weights + bias. At most one of: a bias, transposed weights, a wide output.
struct Project {
  DType dtype;
  Groups groups;
  Rows input;
  Weights weights;
  LowRankTerm low_rank = {};   // Not with a wide output.
  const void* bias = nullptr;  // [groups, width]
  void* output;                // [rows, width]
  bool wide_output = false;    // float32 from 16-bit operands.
  // An earlier task of this stream, since whose launch nothing has written this one's offsets or
  // weights. A kernel may then read those sooner. Optional.
  const ProjectAndActivate* follows = nullptr;
};

// pre_activation = input @ weights + bias;  activated = activation(pre_activation)
struct ProjectAndActivate {
  DType dtype;
  Groups groups;
  Rows input;
  Weights weights;
  LowRankTerm low_rank;
  const void* bias;  // [groups, parts * N]; optional
  Activation activation;
  void* pre_activation;  // [rows, parts * N]; optional
  void* activated;       // [rows, N]
};

// A score's gradient comes in parts, one for each this many columns, which spares atomics.
constexpr int kScorePartWidth = 128;

// With g = output_grads @ weights and a = activation(pre_activation), gives all that follows from
// g while it is at hand. A score's gradient is <g, a>, so the experts' outputs need not be kept.
struct BackpropActivation {
  DType dtype;
  Groups groups;
  Rows output_grads;
  Weights weights;  // Transposed.
  LowRankTerm low_rank;
  Activation activation;
  const void* pre_activation;  // [rows, parts * N]
  const void* row_scores;      // [rows], wide
  void* pre_activation_grads;  // [rows, parts * N]
  void* scored_activated;      // [rows, N]: score * a
  void* score_grad_parts;      // [rows, ceil(N / kScorePartWidth)], wide
};

// output[group] = tokens[group]^T @ rows[group], or its transpose; zero for an empty group.
struct WeightGradient {
  DType dtype;
  Groups groups;
  Rows tokens;  // An index of -1 gives a row of zeros.
  Rows rows;    // Takes no index.
  void* output;
  bool transposed = false;
  bool adds = false;         // To what the output holds, which is then wide, and may be unaligned.
  void* row_sums = nullptr;  // [groups, width of rows]; optional. Needs offsets, and no transpose.

  BiasGradient RowSumsAlone() const { return {dtype, groups, rows, nullptr, row_sums}; }
};

void Run(const Project&, Cpu);
void Run(const ProjectAndActivate&, Cpu);
void Run(const BackpropActivation&, Cpu);
void Run(const WeightGradient&, Cpu);

void Run(const Project&, const Gpu&);
void Run(const ProjectAndActivate&, const Gpu&);
void Run(const BackpropActivation&, const Gpu&);
void Run(const WeightGradient&, const Gpu&);

// Whether products of this type and these widths get the Hopper kernels on the given GPU.
bool UsesWgmma(int device, DType dtype, std::initializer_list<int32_t> widths);

}  // namespace paddle_moe

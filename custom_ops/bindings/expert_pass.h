// The experts' forward and backward passes, as sequences of kernels.
#pragma once

#include <functional>

#include "bindings/device.h"
#include "kernels/activation.h"

namespace paddle_moe {

// What the experts are differentiable in. Biases may be missing.
struct ExpertInputs {
  Tensor x;            // [..., D]
  Tensor scores;       // [..., K]
  Tensor up_weight;    // [E, D, parts * N]
  Tensor down_weight;  // [E, N, D]
  Tensor up_bias;      // [E, parts * N]
  Tensor down_bias;    // [E, D]
};

struct ExpertGrads : ExpertInputs {
  bool adds_to_weights = false;  // The two weights' gradients are wide, and are added to.
};

// From the scores' gradients to what x's gradient gets by way of the scores.
using ThroughScores = std::function<Tensor(const Tensor&)>;

class ExpertPass {
 public:
  // Sorts the slots, of which at most `num_rows` are not dropped.
  ExpertPass(const Device& device, const ExpertInputs& inputs, const Tensor& ids,
             Activation activation, int32_t num_rows);

  // Takes up the layout that an earlier pass found.
  ExpertPass(const Device& device, const ExpertInputs& inputs, const Tensor& ids,
             Activation activation, const Tensor& layout);

  // The results of SortSlots. They share one tensor, since each output costs Paddle microseconds.
  const Tensor& layout() const { return layout_; }

  // Room for the pre-activation, the one large tensor that is kept for the backward pass.
  Tensor NewPreActivation(bool needed) const;

  // Fills `pre_activation` if that has elements.
  Tensor Forward(const Tensor& pre_activation) const;

  // Fills each of `grads` that has elements, and skips the work that only the others need.
  void Backward(const Tensor& y_grad, Tensor pre_activation, const ExpertGrads& grads,
                const ThroughScores& through_scores) const;

 private:
  ExpertPass(const Device&, const ExpertInputs&, const Tensor& ids, Activation);

  Tensor ProjectUp(const Tensor& pre_activation) const;
  Tensor BackpropDown(Rows y_grads, const Tensor& pre_activation, const ExpertGrads& grads) const;
  void BackpropUp(Rows pre_activation_grads, const Tensor& x_grad_so_far,
                  const ExpertGrads& grads) const;
  void SumOverSlots(const Tensor& rows, const void* scores, const void* addend,
                    const Tensor& output) const;

  int64_t score_words() const { return dtype_ == DType::kFloat64 ? 2 : 1; }
  void* row_scores() const { return Data(layout_); }
  int32_t* row_tokens() const { return Data<int32_t>(layout_) + score_words() * num_rows_; }
  int32_t* slot_rows() const { return row_tokens() + num_rows_; }
  int32_t* offsets() const { return slot_rows() + num_slots_; }

  Tensor NewRows(int32_t width) const { return device_.Empty({num_rows_, width}, in_.x.dtype()); }
  Groups groups() const { return {offsets(), num_experts_, num_rows_}; }
  Rows ByToken(const Tensor& tokens) const { return {Data(tokens), d_model_, row_tokens()}; }

  const Device& device_;
  ExpertInputs in_;
  Tensor ids_;
  Activation activation_;
  DType dtype_;
  int32_t num_experts_, d_hidden_, d_model_, d_up_, top_k_, num_slots_;
  int32_t num_rows_ = 0;
  Tensor layout_;
};

}  // namespace paddle_moe

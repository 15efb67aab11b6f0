// The experts' forward and backward passes, as sequences of kernels.
#pragma once

#include <functional>

#include "bindings/fp8.h"
#include "bindings/lora_pass.h"
#include "bindings/weights.h"

namespace paddle_moe {

// Tokens, and the experts that they chose.
struct Batch {
  const void* x;  // [T, D]
  Integers ids;   // [T, K]
  void* scores;   // [T, K]
  int32_t top_k, num_slots;
  int32_t num_rows;     // No more slots than this are in use.
  bool is_fp8 = false;  // x and y's gradient come as `CastTokens` leaves them.
};

// What the forward pass keeps for the backward one.
struct Kept {
  void* pre_activation;        // [rows, parts * N]. If null, the backward pass works it out again.
  int32_t* layout;             // The results of SortSlots, in `LayoutWords`.
  void* narrowed_x = nullptr;  // [rows, rank]: x @ lora_a. Null likewise, and without an adapter.
  void* narrowed_activated = nullptr;  // The same for the down product.
};

int64_t LayoutWords(const ExpertWeights& weights, int32_t num_slots, int32_t num_rows);
int32_t RowsInLayout(const ExpertWeights& weights, int32_t num_slots, int64_t words);

// Null for each that is not wanted.
struct ExpertGrads {
  ProductGrads up, down;
  void* x;
  void* scores;
};

// Called once the scores have their gradients. Returns what x's gradient gets by way of those.
using ThroughScores = std::function<Tensor()>;

// What passes from one product of the forward pass to the next, and from that to the combine.
struct ForwardRows {
  Tensor room;
  void* activated;  // [rows, N]. In FP8, the scales too fit into this room.
  void* outputs;    // [rows, D]
};

// What the backward pass of the down product leaves for those that follow.
struct BackwardRows {
  Tensor recomputed;            // The pre-activation, unless it was kept.
  Tensor pre_activation_grads;  // [rows, parts * N]
  Tensor room;                  // Of the next two.
  void* scored_activated;       // [rows, N]
  void* score_grad_parts;
  Tensor fp8_pre_activation_grads;
};

class ExpertPass {
 public:
  ExpertPass(const Device& device, const ExpertWeights& weights, const Batch& batch,
             const Kept& kept)
      : device_(device),
        weights_(weights),
        batch_(batch),
        kept_(kept),
        dtype_(device.LayerType(weights.dtype)),
        groups_{offsets(), weights.num_experts, batch.num_rows} {}

  // Fills what is kept, and returns y.
  Tensor Forward(const Shape& shape) const;

  // Skips the work that no wanted gradient needs.
  void Backward(const void* y_grad, const ExpertGrads& grads,
                const ThroughScores& through_scores = {}) const;

  // The stages of those two follow, for a caller that takes the experts a few at a time.

  const ExpertWeights& weights() const { return weights_; }
  Groups groups() const { return groups_; }
  // The same pass over some of the groups: `offsets` leaves the others empty.
  ExpertPass Only(const int32_t* offsets) const;
  // One serves all the stages of its product, which then share its work.
  LoraPass Lora(const ProductOperands& operands) const {
    return {device_, weights_.dtype, groups_, operands};
  }
  Tensor NewRows(int32_t width) const {
    return device_.Empty({batch_.num_rows, width}, weights_.dtype);
  }
  Combine SumOverSlots(const void* rows, bool is_scored, void* output) const;

  SortSlots Sorting() const;
  void Sort() const { device_.Launch(Sorting()); }
  void ForwardOnceSorted(void* y) const;
  ForwardRows NewForwardRows() const;
  void RunExperts(const ForwardRows& rows) const;

  BackwardRows NewBackwardRows() const;
  void BackpropDown(const void* y_grad, const BackwardRows& rows, LoraPass& lora) const;
  void BackpropUp(const BackwardRows& rows, LoraPass& lora, void* x_grad_rows) const;
  void ScoreGradients(const void* y_grad, const BackwardRows& rows, void* score_grads) const;
  void DownGradients(const void* y_grad, const BackwardRows& rows, LoraPass& lora,
                     const ProductGrads& grads) const;
  void UpGradients(const BackwardRows& rows, LoraPass& lora, const ProductGrads& grads) const;

 private:
  // Returns the task that it has launched.
  ProjectAndActivate ProjectUp(void* pre_activation, void* activated) const;
  void SumOverRows(const WeightGradient& task) const;

  // Tokens or their gradients in the form that a kernel needs, and the room if that took a cast.
  template <typename Form>
  struct Tokens {
    Form form;
    Tensor room;
  };
  Tokens<Fp8Matrix> InFp8Form(const void* tokens) const;
  Tokens<const void*> InLayerType(const void* tokens) const;

  Fp8Weights fp8_weights() const { return {weights_, weights_.fp8}; }
  Fp8Matrix Fp8Rows(void* memory, int32_t width) const {
    return Fp8RowsAt(memory, batch_.num_rows, width);
  }

  int32_t num_tokens() const { return batch_.num_slots / batch_.top_k; }
  void* row_scores() const { return kept_.layout; }
  int32_t* row_tokens() const;
  int32_t* slot_rows() const { return row_tokens() + batch_.num_rows; }
  int32_t* offsets() const { return slot_rows() + batch_.num_slots; }

  int64_t RowsBytes(int64_t width) const {
    return batch_.num_rows * width * phi::SizeOf(weights_.dtype);
  }
  Slots slots() const { return {batch_.ids, batch_.num_slots, weights_.num_experts}; }
  int32_t NumScoreParts() const { return CeilDiv(weights_.d_hidden, kScorePartWidth); }
  Rows ByToken(const void* tokens) const { return {tokens, weights_.d_model, row_tokens()}; }

  const Device& device_;
  ExpertWeights weights_;
  Batch batch_;
  Kept kept_;
  DType dtype_;
  Groups groups_;
};

}  // namespace paddle_moe

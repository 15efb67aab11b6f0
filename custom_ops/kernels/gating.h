// From logits to choices, and back. Logits, scores and losses are "wide": float64 when the layer
// is, otherwise float32. A token whose ids are -1 is padding, and counts nowhere.
#pragma once

#include "kernels/task.h"

namespace paddle_moe {

constexpr int kMaxExpertGroups = 256;

// How a logit becomes an affinity, by which experts are chosen and weighted.
enum class Scoring { kSoftmax, kSigmoid, kLogits };

struct Gating {
  DType dtype;  // The layer's.
  int32_t num_tokens;
  int32_t num_experts;
  int32_t top_k;
  Scoring scoring;
  bool renormalize;  // A token's scores sum to `scale`.
  float scale;
  int32_t num_groups;  // Of neighbouring experts, ranked by the sum of their best two.
  int32_t top_groups;
  float balance_weight;
  float z_weight;
  int32_t run_length;  // The balance loss evens out each run of this many tokens.

  MOE_HOST_DEVICE int32_t NumSlots() const { return num_tokens * top_k; }
  MOE_HOST_DEVICE int32_t NumRuns() const { return num_tokens > 0 ? num_tokens / run_length : 0; }
  MOE_HOST_DEVICE bool HasLoss() const { return balance_weight != 0 || z_weight != 0; }
  MOE_HOST_DEVICE bool BackwardNeedsLogits() const {
    return HasLoss() || scoring == Scoring::kSigmoid ||
           (scoring == Scoring::kSoftmax && !renormalize);
  }
  // Each run's count of each expert, and last the number of real tokens.
  MOE_HOST_DEVICE int64_t NumCounts() const { return int64_t{NumRuns()} * num_experts + 1; }
};

// Best first. Ties go to the lower expert, and NaN beats every number, so that it spreads.
struct ChooseExperts {
  Gating gating;
  void* logits;                 // [T, E]
  const void* logit_bias;       // [E], in the layer's type; optional; added to `logits` in place
  const float* selection_bias;  // [E]; optional
  const bool* mask;             // [T], false for padding; optional
  void* keys;                   // [T, E + groups] of scratch, for a selection bias or groups
  int64_t* ids;                 // [T, K]
  void* scores;                 // [T, K]
  // Both are set to 0, which spares two launches.
  void* loss;
  int32_t* counts;  // Optional.
};

// Running sums: each expert's slots, then these.
enum TallyField { kTallyTokens, kTallyEntropy, kNumTallyFields };

// What the mean loss is made of.
enum LossField { kLossTokens, kLossSum, kNumLossFields };

struct RouterStatistics {
  Gating gating;
  const void* logits;  // [T, E]
  const int64_t* ids;  // [T, K]
  int32_t* counts;     // Must hold zeros.
  void* loss;          // A scalar.
  double* tally;       // Optional.
  double* loss_parts;  // Optional: gets the LossFields.
};

// The two steps. Between them, ranks that each route a part of a batch may sum their counts.
struct CountChoices : RouterStatistics {};
struct SumTokenTerms : RouterStatistics {};

// Once such ranks have summed their `loss_parts`: records the whole batch's loss and its tokens.
struct RecordLoss : RouterStatistics {};

struct LogitGradient {
  Gating gating;
  const void* logits;       // [T, E], if the gating needs them
  const int32_t* counts;    // If it has a loss.
  const int64_t* ids;       // [T, K]
  const void* scores;       // [T, K]
  const void* score_grads;  // [T, K]; optional
  Reals loss_grad;          // A scalar; optional
  void* logit_grads;        // [T, E], in the layer's type
  int32_t* real_tokens;     // [T]: each token's own number, or -1 for padding
};

void Run(const ChooseExperts&, Cpu);
void Run(const CountChoices&, Cpu);
void Run(const SumTokenTerms&, Cpu);
void Run(const RecordLoss&, Cpu);
void Run(const LogitGradient&, Cpu);

void Run(const ChooseExperts&, const Gpu&);
void Run(const CountChoices&, const Gpu&);
void Run(const SumTokenTerms&, const Gpu&);
void Run(const RecordLoss&, const Gpu&);
void Run(const LogitGradient&, const Gpu&);

}  // namespace paddle_moe

// The gating of one token, for host and device. A `ThreadGroup` shares the work: one thread, or a
// warp.
//   Real, kSize, Lane(), Sync()
//   Sum(value), Max(value)             over the group, in every lane
//   Rank(keys, size, count, take)      calls take(k, index of the k-th best) in lane k % kSize
#pragma once

#include <cmath>

#include "kernels/gating.h"

namespace paddle_moe {

template <typename Real>
MOE_HOST_DEVICE bool Beats(Real a, Real b) {
  return a > b || (a != a && b == b);
}

template <typename ThreadGroup>
class TokenGating {
  using Real = typename ThreadGroup::Real;

 public:
  // A token's part in the sums over all tokens.
  struct Terms {
    Real real = 0;
    Real loss = 0;
    Real entropy = 0;
  };

  MOE_HOST_DEVICE TokenGating(const Gating& gating, int64_t token)
      : gating_(gating), token_(token), num_experts_(gating.num_experts), top_k_(gating.top_k) {}

  template <typename Element>
  MOE_HOST_DEVICE void Choose(const ChooseExperts& task) const {
    Real* logits = Row<Real>(task.logits, num_experts_);
    Real* scores = Row<Real>(task.scores, top_k_);
    int64_t* ids = Row<int64_t>(task.ids, top_k_);
    if (task.mask && !task.mask[token_]) {
      return ForEach(top_k_, [&](int k) { ids[k] = -1, scores[k] = 0; });
    }
    if (const auto* bias = static_cast<const Element*>(task.logit_bias)) {
      ForEach(num_experts_, [&](int e) { logits[e] += static_cast<Real>(bias[e]); });
      ThreadGroup::Sync();
    }

    const bool among_chosen = gating_.scoring == Scoring::kSoftmax && gating_.renormalize;
    const bool among_all = gating_.scoring == Scoring::kSoftmax && (task.keys || !among_chosen);
    const Softmax softmax = among_all ? SoftmaxOf(logits, num_experts_) : Softmax{};
    const Real* keys = task.keys ? FillKeys(task, logits, softmax) : logits;
    ThreadGroup::Rank(keys, num_experts_, top_k_,
                      [&](int k, int e) { ids[k] = e, scores[k] = logits[e]; });

    const Softmax scoring = among_chosen ? SoftmaxOf(scores, top_k_) : softmax;
    Real factor = gating_.scale;
    if (gating_.renormalize && !among_chosen) factor /= SigmoidSum(scores, top_k_);
    ForEach(top_k_, [&](int k) { scores[k] = factor * Affinity(scores[k], scoring); });
  }

  MOE_HOST_DEVICE Terms TermsOf(const RouterStatistics& task) const {
    if (*Row<const int64_t>(task.ids, top_k_) < 0) return {};
    const Shares shares = SharesOf(task.logits);
    Terms terms{1};
    if (gating_.balance_weight != 0) {
      const Balance balance = BalanceOf(shares, task.counts);
      terms.loss += balance.factor * balance.mean_count;
    }
    if (gating_.z_weight != 0) {
      terms.loss += gating_.z_weight * shares.softmax.LogSum() * shares.softmax.LogSum();
    }
    if (task.tally) {
      terms.entropy = Sum(num_experts_, [&](int e) {
        const Real share = shares(e);
        return share == 0 ? 0 : -share * std::log(share);
      });
    }
    return terms;
  }

  template <typename Element>
  MOE_HOST_DEVICE void Backprop(const LogitGradient& task) const {
    Element* grads = Row<Element>(task.logit_grads, num_experts_);
    const int64_t* ids = Row<const int64_t>(task.ids, top_k_);
    ForEach(1, [&](int) { task.real_tokens[token_] = ids[0] < 0 ? -1 : token_; });
    if (ids[0] < 0) return ForEach(num_experts_, [&](int e) { grads[e] = Element(Real{0}); });

    const int32_t top_k = task.score_grads ? top_k_ : 0;
    const Real* scores = Row<const Real>(task.scores, top_k_);
    const Real* score_grads = Row<const Real>(task.score_grads, top_k);
    const Real score_sum_grad = Sum(top_k, [&](int k) { return scores[k] * score_grads[k]; });
    const Shares shares = task.logits ? SharesOf(task.logits) : Shares{};

    const bool has_loss = gating_.HasLoss() && task.loss_grad.data;
    const Real loss_grad = has_loss ? task.loss_grad[0] / task.counts[gating_.NumCounts() - 1] : 0;
    const bool balances = gating_.balance_weight != 0 && loss_grad != 0;
    const Balance balance = balances ? BalanceOf(shares, task.counts) : Balance{};
    // The gradient of the logarithm of the softmax's denominator.
    Real log_sum_grad = 0;
    if (gating_.scoring == Scoring::kSoftmax && !gating_.renormalize)
      log_sum_grad -= score_sum_grad;
    if (gating_.z_weight != 0) {
      log_sum_grad += 2 * loss_grad * gating_.z_weight * shares.softmax.LogSum();
    }

    // What every logit gets; a chosen one is then overwritten with its own share added.
    const auto common = [&](int64_t e) {
      const Real grad = log_sum_grad != 0 ? log_sum_grad * shares.softmax(shares.logits[e]) : 0;
      if (!balances) return grad;
      const Real excess = balance.counts[e] - balance.mean_count;
      return grad + loss_grad * balance.factor * shares(e) * shares.LogSlope(e) * excess;
    };
    ForEach(num_experts_, [&](int e) { grads[e] = Element(common(e)); });
    ThreadGroup::Sync();
    const Real baseline = gating_.renormalize ? score_sum_grad / gating_.scale : 0;
    ForEach(top_k, [&](int k) {
      const Real slope = gating_.scoring == Scoring::kLogits ? Real{gating_.scale}
                                                             : scores[k] * shares.LogSlope(ids[k]);
      grads[ids[k]] = Element(common(ids[k]) + slope * (score_grads[k] - baseline));
    });
  }

 private:
  struct Softmax {
    Real largest = 0;
    Real sum = 1;

    MOE_HOST_DEVICE Real operator()(Real logit) const { return std::exp(logit - largest) / sum; }
    MOE_HOST_DEVICE Real LogSum() const { return largest + std::log(sum); }
  };

  // The token's preferences, scaled to sum to 1 over all experts.
  struct Shares {
    const Real* logits = nullptr;
    Softmax softmax = {};
    Real sigmoid_sum = 0;  // 0 unless the scoring is by sigmoid.

    MOE_HOST_DEVICE Real operator()(int64_t e) const {
      return sigmoid_sum != 0 ? Sigmoid(logits[e]) / sigmoid_sum : softmax(logits[e]);
    }
    // The derivative of the logarithm of the numerator.
    MOE_HOST_DEVICE Real LogSlope(int64_t e) const {
      return sigmoid_sum != 0 ? Sigmoid(-logits[e]) : 1;
    }
  };

  // The token's balance loss is factor * mean_count.
  struct Balance {
    const int32_t* counts = nullptr;  // Of the token's run.
    Real factor = 0;
    Real mean_count = 0;
  };

  template <typename T, typename Void>
  MOE_HOST_DEVICE T* Row(Void* matrix, int32_t width) const {
    return static_cast<T*>(matrix) + token_ * width;
  }

  template <typename Body>
  MOE_HOST_DEVICE static void ForEach(int32_t size, Body body) {
    for (int32_t i = ThreadGroup::Lane(); i < size; i += ThreadGroup::kSize) body(i);
  }

  template <typename Term>
  MOE_HOST_DEVICE static Real Sum(int32_t size, Term term) {
    typename ThreadGroup::Total sum = 0;
    ForEach(size, [&](int i) { sum += term(i); });
    return ThreadGroup::Sum(sum);
  }

  MOE_HOST_DEVICE static Real Sigmoid(Real logit) { return 1 / (1 + std::exp(-logit)); }

  // Never 0, so that it can divide.
  MOE_HOST_DEVICE static Real SigmoidSum(const Real* logits, int32_t size) {
    return Sum(size, [&](int i) { return Sigmoid(logits[i]); }) + Real(1e-20);
  }

  MOE_HOST_DEVICE static Softmax SoftmaxOf(const Real* logits, int32_t size) {
    Real largest = -INFINITY;
    ForEach(size, [&](int i) { largest = std::fmax(largest, logits[i]); });
    largest = ThreadGroup::Max(largest);
    return {largest, Sum(size, [&](int i) { return std::exp(logits[i] - largest); })};
  }

  MOE_HOST_DEVICE Real Affinity(Real logit, const Softmax& softmax) const {
    if (gating_.scoring == Scoring::kLogits) return logit;
    return gating_.scoring == Scoring::kSigmoid ? Sigmoid(logit) : softmax(logit);
  }

  MOE_HOST_DEVICE Shares SharesOf(const void* all_logits) const {
    Shares shares{Row<const Real>(all_logits, num_experts_)};
    const bool by_sigmoid = gating_.scoring == Scoring::kSigmoid;
    if (by_sigmoid) shares.sigmoid_sum = SigmoidSum(shares.logits, num_experts_);
    if (!by_sigmoid || gating_.z_weight != 0) {
      shares.softmax = SoftmaxOf(shares.logits, num_experts_);
    }
    return shares;
  }

  MOE_HOST_DEVICE Balance BalanceOf(const Shares& shares, const int32_t* all_counts) const {
    const int32_t* counts = all_counts + token_ / gating_.run_length * num_experts_;
    const Real slots = Sum(num_experts_, [&](int e) { return Real(counts[e]); });
    return {counts, Real{gating_.balance_weight} * num_experts_ / slots,
            Sum(num_experts_, [&](int e) { return shares(e) * counts[e]; })};
  }

  // What the experts are ranked by, where that is not in the order of their logits.
  MOE_HOST_DEVICE const Real* FillKeys(const ChooseExperts& task, const Real* logits,
                                       const Softmax& softmax) const {
    Real* keys = Row<Real>(task.keys, num_experts_ + gating_.num_groups);
    ForEach(num_experts_, [&](int e) {
      keys[e] = Affinity(logits[e], softmax) + (task.selection_bias ? task.selection_bias[e] : 0);
    });
    ThreadGroup::Sync();
    if (gating_.top_groups < gating_.num_groups) ExcludeGroups(keys, keys + num_experts_);
    return keys;
  }

  MOE_HOST_DEVICE void ExcludeGroups(Real* keys, Real* group_keys) const {
    const int32_t num_groups = gating_.num_groups, size = num_experts_ / num_groups;
    ForEach(num_groups, [&](int group) {
      Real best = -INFINITY, second = -INFINITY;
      for (const Real* key = keys + group * size; key < keys + (group + 1) * size; ++key) {
        if (Beats(*key, second)) second = Beats(*key, best) ? best : *key;
        if (Beats(*key, best)) best = *key;
      }
      group_keys[group] = size > 1 ? best + second : best;
    });
    ThreadGroup::Sync();
    ForEach(num_groups, [&](int group) {
      int ahead = 0;
      for (int other = 0; other < num_groups; ++other) {
        ahead += other < group ? !Beats(group_keys[group], group_keys[other])
                               : Beats(group_keys[other], group_keys[group]);
      }
      if (ahead < gating_.top_groups) return;
      for (int i = 0; i < size; ++i) keys[group * size + i] = -INFINITY;
    });
    ThreadGroup::Sync();
  }

  const Gating& gating_;
  int64_t token_;
  int32_t num_experts_, top_k_;
};

template <typename Real>
MOE_HOST_DEVICE void RecordMean(const RouterStatistics& task, double tokens, double loss) {
  task.counts[task.gating.NumCounts() - 1] = static_cast<int32_t>(tokens);
  *static_cast<Real*>(task.loss) = tokens > 0 ? loss / tokens : 0;
}

// Records the sums of every token's terms.
template <typename Real>
MOE_HOST_DEVICE void RecordTotals(const RouterStatistics& task, double tokens, double loss,
                                  double entropy) {
  RecordMean<Real>(task, tokens, loss);
  if (task.loss_parts) task.loss_parts[kLossTokens] = tokens, task.loss_parts[kLossSum] = loss;
  if (!task.tally) return;
  task.tally[task.gating.num_experts + kTallyTokens] += tokens;
  task.tally[task.gating.num_experts + kTallyEntropy] += entropy;
}

}  // namespace paddle_moe

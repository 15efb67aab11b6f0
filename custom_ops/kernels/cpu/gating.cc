#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/cpu/real.h"
#include "kernels/token_gating.h"

namespace paddle_moe {
namespace {

template <typename RealType>
struct OneThread {
  using Real = RealType;
  using Total = double;
  static constexpr int kSize = 1;

  static int Lane() { return 0; }
  static void Sync() {}
  static Real Sum(Total value) { return value; }
  static Real Max(Real value) { return value; }

  template <typename Take>
  static void Rank(const Real* keys, int32_t size, int32_t count, Take take) {
    std::vector<int32_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int32_t a, int32_t b) {
      return a < b ? !Beats(keys[b], keys[a]) : Beats(keys[a], keys[b]);
    });
    for (int32_t k = 0; k < count; ++k) take(k, order[k]);
  }
};

template <typename Real>
using Token = TokenGating<OneThread<Real>>;

}  // namespace

void Run(const ChooseExperts& task, Cpu) {
  if (task.counts) std::fill_n(task.counts, task.gating.NumCounts(), 0);
  cpu::WithElement(task.gating.dtype, [&](auto element) {
    using Real = cpu::RealOf<decltype(element)>;
    *static_cast<Real*>(task.loss) = 0;
    for (int32_t token = 0; token < task.gating.num_tokens; ++token) {
      Token<Real>(task.gating, token).template Choose<decltype(element)>(task);
    }
  });
}

void Run(const CountChoices& task, Cpu) {
  const Gating& gating = task.gating;
  for (int64_t slot = 0; slot < int64_t{gating.num_tokens} * gating.top_k; ++slot) {
    const int64_t expert = task.ids[slot], run = slot / gating.top_k / gating.run_length;
    if (expert < 0) continue;
    ++task.counts[run * gating.num_experts + expert];
    if (task.tally) ++task.tally[expert];
  }
}

void Run(const SumTokenTerms& task, Cpu) {
  cpu::WithElement(task.gating.dtype, [&](auto element) {
    using Real = cpu::RealOf<decltype(element)>;
    double tokens = 0, loss = 0, entropy = 0;
    for (int32_t token = 0; token < task.gating.num_tokens; ++token) {
      const auto terms = Token<Real>(task.gating, token).TermsOf(task);
      tokens += terms.real, loss += terms.loss, entropy += terms.entropy;
    }
    RecordTotals<Real>(task, tokens, loss, entropy);
  });
}

void Run(const RecordLoss& task, Cpu) {
  cpu::WithElement(task.gating.dtype, [&](auto element) {
    using Real = cpu::RealOf<decltype(element)>;
    RecordMean<Real>(task, task.loss_parts[kLossTokens], task.loss_parts[kLossSum]);
  });
}

void Run(const LogitGradient& task, Cpu) {
  cpu::WithElement(task.gating.dtype, [&](auto element) {
    using Real = cpu::RealOf<decltype(element)>;
    for (int32_t token = 0; token < task.gating.num_tokens; ++token) {
      Token<Real>(task.gating, token).template Backprop<decltype(element)>(task);
    }
  });
}

}  // namespace paddle_moe

#include "bindings/router_peers.h"

#include "comm/transport.h"

namespace paddle_moe {
namespace {

constexpr int kNoGroup = 0;

Connection Connect(int group, const Tensor& tensor) { return {group - 1, "x", tensor}; }

void SumInPlace(int group, const Tensor& values) {
  if (group == kNoGroup || values.numel() == 0) return;
  Connect(group, values).transport().AllReduce(values, values);
}

}  // namespace

void RouterPeers::Forward(const RouterPass& pass, const Decision& decision,
                          const Tensor& counts) const {
  const bool is_alone = settings_.tensor_group == kNoGroup && settings_.context_group == kNoGroup;
  if (is_alone || !pass.gating().HasLoss()) return pass.Forward(decision);

  const Tensor loss_parts = device_.Zeros({kNumLossFields}, DataType::FLOAT64);
  RouterStatistics statistics = pass.StatisticsOf(decision);
  statistics.loss_parts = Data<double>(loss_parts);
  pass.Choose(decision);
  device_.Launch(CountChoices{statistics});
  if (pass.gating().balance_weight != 0) SumCounts(pass.gating(), counts);
  device_.Launch(SumTokenTerms{statistics});
  SumInPlace(settings_.tensor_group, loss_parts);
  SumInPlace(settings_.context_group, loss_parts);
  device_.Launch(RecordLoss{statistics});
}

float RouterPeers::LossFactorInBackward() const {
  const bool has_loss = settings_.balance_loss != 0 || settings_.z_loss != 0;
  if (!settings_.averages_context || !has_loss) return 1;
  return Connect(settings_.context_group, call_.tensor(kRouter.weight)).transport().size();
}

void RouterPeers::SumParameterGradients(const Gradients& grads) const {
  const Names& names = call_.differentiated();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] != "X") SumInPlace(settings_.tensor_group, grads.tensors()[i]);
  }
}

void RouterPeers::SumCounts(const Gating& gating, const Tensor& counts) const {
  const Shape x = call_.shape("X");
  const bool has_sequences = settings_.balance_by_sequence && x.size() > 2;
  const int64_t num_runs = has_sequences ? NumElements({x.begin(), x.end() - 2}) : 1;
  // A rank without tokens keeps no counts, but its peers wait for them.
  const Tensor own = gating.num_tokens > 0
                         ? counts
                         : device_.Zeros({num_runs * gating.num_experts + 1}, DataType::INT32);
  if (!has_sequences) SumInPlace(settings_.tensor_group, own);  // Else each has whole ones.
  SumInPlace(settings_.context_group, own);
}

}  // namespace paddle_moe

#include "bindings/spread_pass.h"

namespace paddle_moe {
namespace {

std::unique_ptr<StartedPipeline> TakeOverTransfers(const Call& call) {
  auto started = TakeStartedPipeline(ReadIntegers(call.tensor("Transfers")).front());
  Require(started != nullptr, "the experts have had this dispatch's tokens already");
  return started;
}

}  // namespace

SpreadPass::SpreadPass(const Device& device, const Call& call)
    : device_(device),
      call_(call),
      itinerary_(Itinerary::Decode(call.tensor("Itinerary"))),
      layout_{device.Input("what the forward pass kept", call.tensor("Layout"))},
      stream_(device, layout_.tensor, itinerary_.facts.group_id),
      top_k_(call.shape("Scores").back()),
      started_(call.Has("Y@GRAD") ? nullptr : TakeOverTransfers(call)) {}

Batch SpreadPass::Arrivals() const {
  const Tensor* ids = started_ ? &started_->ids : call_.optional("RowIds");
  Require(ids || !call_.Has(kDown.bias), "down_bias needs the arriving tokens' ids");
  return {.x = device_.Read("x", call_.tensor("Rows")),
          .ids = {device_.Read("ids", ids)},
          .scores = started_ ? Data(started_->scores) : nullptr,
          .top_k = top_k_,
          .num_slots = static_cast<int32_t>(call_.shape("Rows").front() * top_k_),
          .num_rows = static_cast<int32_t>(itinerary_.facts.num_slots),
          .is_fp8 = AreRowsFp8()};
}

Tensor SpreadPass::Forward(const ExpertPass& experts, const Shape& shape) {
  Departure& tokens = started_->tokens;
  device_.Launch(AwaitEvent{started_->choices_arrived});
  experts.Sort();
  const ForwardRows rows = experts.NewForwardRows();
  Homecoming home(device_, stream_, itinerary_, tokens, experts.weights().dtype,
                  experts.SumOverSlots(rows.outputs, /*is_scored=*/true, nullptr));
  RunStages(EachPhase(itinerary_.facts.num_phases), experts, tokens, &home,
            [&](const ExpertPass& part) { part.RunExperts(rows); });
  const Tensor stamps = QueueStamps(tokens.loan, /*is_backward=*/false);
  const Event all_home = stream_.TransferAheadOfKernels();
  home.SumOwnTokens();
  const Tensor y = device_.Empty(shape, experts.weights().dtype);
  device_.Launch(AwaitEvent{all_home});
  home.Finish(layout_, Data(y));
  CheckStamps(stamps, Data(y), Bytes(y));
  return y;
}

void SpreadPass::Backward(const ExpertPass& experts, const void* y_grad, const ExpertGrads& grads) {
  const ExpertWeights& weights = experts.weights();
  const DataType wide = Widened(weights.dtype);
  Departure y_grads;
  // The weights' gradients hide a long way home, so the products need fewer launches.
  const auto stages = SendGradients(y_grad, grads.up.weight != nullptr, y_grads)
                          ? LeadingPhasesAndRest(itinerary_.facts.num_phases)
                          : EachPhase(itinerary_.facts.num_phases);
  const void* arrived = Data(y_grads.at_experts);
  const BackwardRows rows = experts.NewBackwardRows();
  Tensor x_grad_rows;
  std::optional<Homecoming> home;
  if (itinerary_.facts.wants_x_gradient) {
    x_grad_rows = experts.NewRows(weights.d_model);
    home.emplace(device_, stream_, itinerary_, y_grads, weights.dtype,
                 experts.SumOverSlots(Data(x_grad_rows), /*is_scored=*/false, nullptr));
  }
  RunStages(stages, experts, y_grads, home ? &*home : nullptr, [&](const ExpertPass& part) {
    LoraPass down_lora = part.Lora(weights.down), up_lora = part.Lora(weights.up);
    part.BackpropDown(arrived, rows, down_lora);
    if (home) part.BackpropUp(rows, up_lora, Data(x_grad_rows));
  });

  // A score's gradient is 0 on all of its token's ranks but one, so those too can be summed.
  const auto new_scores = [&](const Cells& cells) {
    return y_grads.loan.Add(device_.Empty({cells.total(), top_k_}, wide));
  };
  const Tensor scores_here = new_scores(itinerary_.received), at_home = new_scores(itinerary_.sent);
  experts.ScoreGradients(arrived, rows, Data(scores_here));
  QueueRows(stream_.transport(), itinerary_.received, scores_here, itinerary_.sent, at_home);
  const Tensor stamps = QueueStamps(y_grads.loan, /*is_backward=*/true);
  const Event all_home = stream_.TransferAheadOfKernels();
  if (grads.x) home->SumOwnTokens();

  LoraPass down_lora = experts.Lora(weights.down), up_lora = experts.Lora(weights.up);
  experts.DownGradients(arrived, rows, down_lora, grads.down);
  experts.UpGradients(rows, up_lora, grads.up);

  device_.Launch(AwaitEvent{all_home});
  const int32_t num_tokens = layout_.num_slots() / top_k_;
  if (grads.x) {
    home->Finish(layout_, grads.x);
    CheckStamps(stamps, grads.x, num_tokens * RowBytes(x_grad_rows));
  }
  if (grads.scores) {
    device_.Launch(Combine{.dtype = device_.LayerType(wide),
                           .num_tokens = num_tokens,
                           .top_k = top_k_,
                           .width = top_k_,
                           .rows = Data(at_home),
                           .slot_rows = layout_.slot_rows(),
                           .scores = nullptr,
                           .output = grads.scores});
    CheckStamps(stamps, grads.scores, num_tokens * RowBytes(at_home));
  }
}

// The last stage's results are left in the transport's queue.
void SpreadPass::RunStages(const std::vector<Phases>& stages, const ExpertPass& experts,
                           const Departure& departure, Homecoming* home,
                           const std::function<void(const ExpertPass&)>& multiply) const {
  const Itinerary::Facts& facts = itinerary_.facts;
  const bool is_split = stages.size() > 1;
  const Tensor offsets = is_split ? OffsetsByStage(stages, experts.groups()) : Tensor();
  const int32_t* of_stage = is_split ? Data<int32_t>(offsets) : experts.groups().offsets;
  for (const auto [begin, end] : stages) {
    device_.Launch(AwaitEvent{departure.phases_arrived[end - 1]});
    if (facts.first_experts[begin] < facts.first_experts[end]) multiply(experts.Only(of_stage));
    of_stage += experts.groups().count + 1;
    const bool is_last = end == facts.num_phases;
    if (!home || (end < kLeadingPhases && !is_last)) continue;  // Rows are still on their way out.
    home->QueueUpTo(end);
    if (!is_last) stream_.TransferAheadOfKernels();
  }
}

Tensor SpreadPass::OffsetsByStage(const std::vector<Phases>& stages, Groups groups) const {
  const Shape shape{static_cast<int64_t>(stages.size()), groups.count + 1};
  const Tensor offsets = device_.Empty(shape, DataType::INT32);
  SplitGroups split{groups, {}, Data<int32_t>(offsets), static_cast<int32_t>(offsets.numel())};
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    split.first_groups[stage + 1] = itinerary_.facts.first_experts[stages[stage].end];
  }
  device_.Launch(split);
  return offsets;
}

// Paddle orders a backward pass by the shape of each rank's own graph, so ranks may differ there.
// The rows are laid out while the host waits to know. Returns whether any rank trains its weights.
bool SpreadPass::SendGradients(const void* y_grad, bool trains_weights,
                               Departure& departure) const {
  const Tensor& rows = call_.tensor("Rows");
  const auto new_rows = [&](const Cells& cells) {
    return departure.loan.Add(device_.Empty({cells.total(), rows.shape().back()}, rows.dtype()));
  };
  departure.at_home = new_rows(itinerary_.sent),
  departure.at_experts = new_rows(itinerary_.received);
  std::optional<Handshake> handshake;
  if (!itinerary_.facts.is_fixed) {
    Header header("the backward pass");
    header.layer = itinerary_.facts.layer, header.call = itinerary_.facts.call;
    header.wants_gradient = trains_weights;
    const std::vector<Header> headers(2 * stream_.transport().size(), header);
    handshake.emplace(stream_.transport(), departure.loan.Add(device_.Upload(headers)));
    stream_.Follow();
    handshake->Start();
  }
  const Tensor cast = AreRowsFp8()
                          ? CastTokens(device_, call_.dtype("X"), y_grad,
                                       layout_.num_slots() / top_k_, call_.shape("X").back())
                          : Tensor();
  ScatterRows scatter = layout_.Scatter(AreRowsFp8() ? Data(cast) : y_grad, RowBytes(rows), top_k_);
  scatter.others = Data(departure.at_home);
  device_.Launch(scatter);
  const bool any_trains = handshake && handshake->Finish().Most(&Header::wants_gradient);
  departure.Start(stream_, itinerary_);
  scatter.others = nullptr, scatter.own = departure.OwnRowsAtExperts(itinerary_);
  device_.Launch(scatter);
  return any_trains;
}

// The fixed-size exchange has no handshake. Instead, each rank sends home a stamp of its call.
Tensor SpreadPass::QueueStamps(Loan& loan, bool is_backward) const {
  if (!itinerary_.facts.is_fixed) return {};
  Transport& transport = stream_.transport();
  const Tensor stamps = loan.Add(device_.Empty({transport.size(), 1}, DataType::INT32));
  const uint32_t stamp =
      (itinerary_.facts.layer * 1000003 + itinerary_.facts.call) * 2 + is_backward;
  device_.Launch(FillWords{Data<int32_t>(stamps), static_cast<int32_t>(stamp), transport.size()});
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    transport.SendRows(peer, stamps, transport.rank(), 1);
    transport.ReceiveRows(peer, stamps, peer, 1);
  }
  return stamps;
}

void SpreadPass::CheckStamps(const Tensor& stamps, void* result, int64_t bytes) const {
  if (!stamps.defined()) return;
  device_.Launch(SpoilUnlessAlike{Data<int32_t>(stamps), static_cast<int32_t>(stamps.numel()),
                                  static_cast<uint16_t*>(result), bytes / 2});
}

}  // namespace paddle_moe

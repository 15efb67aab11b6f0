#include "comm/pipeline.h"

namespace paddle_moe {
namespace {

void QueuePair(Transport& transport, int peer, const Tensor& from, Span sent, const Tensor& to,
               Span received) {
  transport.SendRows(peer, from, sent.first, sent.count);
  transport.ReceiveRows(peer, to, received.first, received.count);
}

}  // namespace

std::vector<Phases> EachPhase(int num_phases) {
  std::vector<Phases> stages;
  for (int phase = 0; phase < num_phases; ++phase) stages.push_back({phase, phase + 1});
  return stages;
}

std::vector<Phases> LeadingPhasesAndRest(int num_phases) {
  std::vector<Phases> stages = EachPhase(std::min(num_phases, kLeadingPhases + 1));
  stages.back().end = num_phases;
  return stages;
}

void Departure::Start(const ExchangeStream& stream, const Itinerary& itinerary) {
  Transport& transport = stream.transport();
  stream.Follow();
  for (const Phases phases : LeadingPhasesAndRest(itinerary.facts.num_phases)) {
    for (int peer = 0; peer < transport.size(); ++peer) {
      if (peer == transport.rank()) continue;
      QueuePair(transport, peer, at_home, itinerary.sent.Outward(peer, phases), at_experts,
                itinerary.received.Outward(peer, phases));
    }
    phases_arrived.resize(phases.end, stream.Transfer());
  }
}

void* Departure::OwnRowsAtExperts(const Itinerary& itinerary) const {
  const int64_t first = itinerary.received.Outward(itinerary.facts.rank).first;
  return Data<char>(at_experts) + first * RowBytes(at_experts);
}

void QueueRows(Transport& transport, const Cells& leaving, const Tensor& from,
               const Cells& arriving, const Tensor& to) {
  for (int peer = 0; peer < transport.size(); ++peer) {
    QueuePair(transport, peer, from, leaving.Outward(peer), to, arriving.Outward(peer));
  }
}

Homecoming::Homecoming(const Device& device, const ExchangeStream& stream,
                       const Itinerary& itinerary, Departure& departure, DataType dtype,
                       const Combine& sums)
    : device_(device),
      transport_(stream.transport()),
      itinerary_(itinerary),
      sums_(sums),
      at_home_(departure.at_home.dtype() == dtype
                   ? departure.at_home
                   : departure.loan.Add(device.Empty({itinerary.sent.total(), sums.width}, dtype))),
      leaving_(departure.loan.Add(
          device.Empty({itinerary.received.HomewardOwn().first, sums.width}, at_home_.dtype()))),
      tokens_(device.Empty({itinerary.received.total()}, DataType::INT32)) {
  itinerary.received.ToOutward(device, tokens_);
}

void Homecoming::QueueUpTo(int end) {
  const Span tokens = itinerary_.received.HomewardToAll({next_phase_, end});
  Sum(tokens, leaving_, tokens.first);
  for (; next_phase_ < end; ++next_phase_) {
    for (int peer = 0; peer < transport_.size(); ++peer) {
      if (peer == transport_.rank()) continue;
      QueuePair(transport_, peer, leaving_, itinerary_.received.Homeward(peer, next_phase_),
                at_home_, itinerary_.sent.Homeward(peer, next_phase_));
    }
  }
}

void Homecoming::SumOwnTokens() const {
  Sum(itinerary_.received.HomewardOwn(), at_home_, itinerary_.sent.HomewardOwn().first);
}

void Homecoming::Finish(const OutwardLayout& layout, void* output) const {
  const Tensor slot_rows = device_.Empty({layout.num_slots()}, DataType::INT32);
  itinerary_.sent.ToHomeward(device_, layout.slot_rows(), slot_rows);
  device_.Launch(Combine{.dtype = sums_.dtype,
                         .num_tokens = layout.num_slots() / sums_.top_k,
                         .top_k = sums_.top_k,
                         .width = sums_.width,
                         .rows = Data(at_home_),
                         .slot_rows = Data<int32_t>(slot_rows),
                         .scores = nullptr,
                         .output = output});
}

void Homecoming::Sum(Span tokens, const Tensor& output, int64_t first_row) const {
  Combine some = sums_;
  some.num_tokens = tokens.count, some.tokens = Data<int32_t>(tokens_) + tokens.first;
  some.output = Data<char>(output) + first_row * RowBytes(output);
  device_.Launch(some);
}

}  // namespace paddle_moe

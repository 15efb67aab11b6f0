// One trip of the pipelined exchange: rows go out to the experts phase by phase, and each token's
// sum comes home after its last phase. Tokens make that trip forward, and their gradients backward.
#pragma once

#include "comm/exchange_stream.h"
#include "comm/itinerary.h"

namespace paddle_moe {

// On the device: each slot's row on the way out, and then the rank's own rows.
struct OutwardLayout {
  Tensor tensor;

  static constexpr int kOwnWords = sizeof(OwnRows) / sizeof(int32_t);
  static Shape ShapeFor(int64_t num_slots) { return {num_slots + kOwnWords}; }
  int32_t num_slots() const { return tensor.numel() - kOwnWords; }
  int32_t* slot_rows() const { return Data<int32_t>(tensor); }
  OwnRows* own_rows() const { return reinterpret_cast<OwnRows*>(slot_rows() + num_slots()); }

  // With no destination yet.
  ScatterRows Scatter(const void* tokens, int64_t row_bytes, int32_t top_k) const {
    return {tokens, num_slots() / top_k, static_cast<int32_t>(row_bytes),
            top_k,  slot_rows(),         own_rows()};
  }
};

// The first phases' rows leave one phase at a time. Their products then hide all the others'.
constexpr int kLeadingPhases = 3;

// The leading phases one by one, and then the rest together.
std::vector<Phases> LeadingPhasesAndRest(int num_phases);
std::vector<Phases> EachPhase(int num_phases);

// Rows on their way to the experts.
struct Departure {
  Loan loan;
  Tensor at_home;     // What leaves. What comes home takes its place, if it has the same type.
  Tensor at_experts;  // What arrives.
  std::vector<Event> phases_arrived;

  // Starts all the phases' transfers. The rank's own rows take none.
  void Start(const ExchangeStream& stream, const Itinerary& itinerary);
  void* OwnRowsAtExperts(const Itinerary& itinerary) const;
};

// Queues a row for each token, the rank's own included, in the outward order and not in phases.
void QueueRows(Transport& transport, const Cells& leaving, const Tensor& from,
               const Cells& arriving, const Tensor& to);

// The way home.
class Homecoming {
 public:
  // `sums` would add up the experts' rows for all the tokens here, in the outward order.
  Homecoming(const Device& device, const ExchangeStream& stream, const Itinerary& itinerary,
             Departure& departure, DataType dtype, const Combine& sums);

  // Adds up and queues the peers' tokens whose last phase is before `end`, unless they have left.
  void QueueUpTo(int end);
  // Adds up the rank's own tokens, where the peers' sums arrive. Call it after the last phase.
  void SumOwnTokens() const;
  // Once all has arrived, adds up each token's rows.
  void Finish(const OutwardLayout& layout, void* output) const;

 private:
  void Sum(Span tokens, const Tensor& output, int64_t first_row) const;

  const Device& device_;
  Transport& transport_;
  const Itinerary& itinerary_;
  Combine sums_;
  Tensor at_home_, leaving_;
  Tensor tokens_;  // For each row on the way home, its token here.
  int next_phase_ = 0;
};

}  // namespace paddle_moe

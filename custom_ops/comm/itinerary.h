// What the host knows of one call's pipelined exchange. The backward pass follows it again.
#pragma once

#include "comm/handshake.h"

namespace paddle_moe {

// Consecutive rows.
struct Span {
  int64_t first, count;
};

// Consecutive phases, without `end`.
struct Phases {
  int begin, end;
};

// The tokens that one rank sends, or those that it gets. They lie in two orders, such that a phase
// has one message for each peer in both directions:
//   on the way out:   by peer, first phase, last phase;
//   on the way home:  by last phase, peer, first phase; and then the rank's own.
class Cells {
 public:
  // `sizes` is in the first order.
  Cells(Numbers sizes, int num_phases, int own_rank);

  const Numbers& sizes() const { return sizes_; }
  int64_t total() const { return outward_.back(); }

  Span Outward(int peer) const;
  Span Outward(int peer, Phases phases) const;
  Span Homeward(int peer, int phase) const;
  Span HomewardToAll(Phases phases) const;
  Span HomewardOwn() const;

  // From one order to the other. `rows` as for RenumberRows.
  void ToHomeward(const Device& device, const int32_t* rows, const Tensor& renumbered) const;
  void ToOutward(const Device& device, const Tensor& renumbered) const;

 private:
  int Cell(int peer, int first, int last) const {
    return (peer * num_phases_ + first) * num_phases_ + last;
  }

  Numbers sizes_;
  int num_phases_, own_rank_;
  Numbers outward_, homeward_;     // Where each cell starts. The first ends with the total.
  std::vector<int> going_home_;    // The cells, in the second order.
  Numbers homeward_phase_starts_;  // And where the last ends.
};

struct Itinerary {
  struct Facts {
    int64_t group_id, rank, layer, call;
    int64_t is_fixed;          // Its sizes are set beforehand, so it has no handshake.
    int64_t num_slots;         // No more of the arriving ones name an expert here.
    int64_t wants_x_gradient;  // Any rank does.
    int64_t num_phases;
    int64_t first_experts[kMaxPhases + 1];  // Of each phase, among this rank's.
  };

  Itinerary(const Facts& given, Numbers sent_sizes, Numbers received_sizes)
      : facts(given),
        sent(std::move(sent_sizes), facts.num_phases, facts.rank),
        received(std::move(received_sizes), facts.num_phases, facts.rank) {}

  // As a tensor on the host, which Paddle can keep for the backward pass.
  Tensor Encode() const;
  static Itinerary Decode(const Tensor& tensor);

  Facts facts;
  Cells sent, received;
};

}  // namespace paddle_moe

// Preparing tokens for an all-to-all. A token is sent once to each rank that holds any of its
// experts: its row of x, all its scores, and the ids of that rank's experts.
#pragma once

#include "kernels/routing.h"

namespace paddle_moe {

// Where each expert lives.
struct PlacementTable {
  const int32_t* ranks;      // [E]
  const int32_t* local_ids;  // [E]: its number among that rank's experts
};

// Where each slot goes. Both are -1 for a dropped slot.
struct Destinations {
  int32_t* ranks;      // [slots]
  int32_t* local_ids;  // [slots]
};

struct LookUpDestinations {
  Slots slots;
  int32_t top_k;
  PlacementTable placement;
  Destinations destinations;
  // [slots]. A token's first slot for a rank stands for the sending; its others get -1.
  int32_t* send_ranks;
  int32_t size;

  MOE_HOST_DEVICE int32_t RankOf(int64_t slot) const {
    const int32_t expert = slots.Expert(slot);
    return expert < 0 ? -1 : placement.ranks[expert];
  }

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    int32_t rank = destinations.ranks[slot] = RankOf(slot);
    destinations.local_ids[slot] = rank < 0 ? -1 : placement.local_ids[slots.Expert(slot)];
    for (int64_t earlier = slot - slot % top_k; earlier < slot && rank >= 0; ++earlier) {
      if (RankOf(earlier) == rank) rank = -1;
    }
    send_ranks[slot] = rank;
  }
};

// What one rank sends to another.
struct Traffic {
  int32_t tokens;
  int32_t slots;
};

// Writes the traffic for each rank into the message for it.
struct RecordTraffic {
  const int32_t* token_offsets;  // [size + 1]
  const int32_t* slot_counts;    // [size]
  Traffic* first;
  int32_t message_bytes;
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t rank) const {
    *reinterpret_cast<Traffic*>(reinterpret_cast<char*>(first) + rank * message_bytes) = {
        token_offsets[rank + 1] - token_offsets[rank], slot_counts[rank]};
  }
};

// Writes each sent token's ids, numbered within its rank and -1 for other ranks' experts.
struct LabelSentTokens {
  Destinations destinations;
  int32_t top_k;
  const int32_t* slot_rows;  // [size]: among the sent tokens, or -1 where the slot stands for none
  int32_t* ids;              // [sent tokens, K]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    if (slot_rows[slot] < 0) return;
    int32_t* labels = ids + int64_t{slot_rows[slot]} * top_k;
    const int64_t first = slot - slot % top_k;
    for (int32_t k = 0; k < top_k; ++k) {
      const bool goes_along = destinations.ranks[first + k] == destinations.ranks[slot];
      labels[k] = goes_along ? destinations.local_ids[first + k] : -1;
    }
  }
};

void Run(const LookUpDestinations&, Cpu);
void Run(const RecordTraffic&, Cpu);
void Run(const LabelSentTokens&, Cpu);

void Run(const LookUpDestinations&, const Gpu&);
void Run(const RecordTraffic&, const Gpu&);
void Run(const LabelSentTokens&, const Gpu&);

}  // namespace paddle_moe

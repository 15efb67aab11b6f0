// Preparing tokens for the ranks that hold their experts. A token goes once to each such rank, as
// a parcel: its row of x, with all its scores and with the ids of that rank's experts.
#pragma once

#include "kernels/routing.h"

namespace paddle_moe {

struct Owners {
  Slots slots;
  int32_t top_k;
  int32_t experts_per_rank;

  // The rank that holds the slot's expert, or -1.
  MOE_HOST_DEVICE int32_t Of(int64_t slot) const {
    const int32_t expert = slots.Expert(slot);
    return expert < 0 ? -1 : expert / experts_per_rank;
  }
};

// A token's first slot for each rank stands for the parcel; its other slots get -1.
struct AddressParcels {
  Owners owners;
  int32_t* destinations;  // [size]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    int32_t rank = owners.Of(slot);
    for (int64_t earlier = slot - slot % owners.top_k; earlier < slot && rank >= 0; ++earlier) {
      if (owners.Of(earlier) == rank) rank = -1;
    }
    destinations[slot] = rank;
  }
};

// Writes each parcel's ids, numbered within its rank and -1 for other ranks' experts.
struct LabelParcels {
  Owners owners;
  const int32_t* slot_parcels;  // [size], -1 where the slot stands for none
  int32_t* parcel_ids;          // [parcels, K]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    if (slot_parcels[slot] < 0) return;
    int32_t* ids = parcel_ids + int64_t{slot_parcels[slot]} * owners.top_k;
    const int64_t first = slot - slot % owners.top_k;
    for (int32_t k = 0; k < owners.top_k; ++k) {
      const bool here = owners.Of(first + k) == owners.Of(slot);
      ids[k] = here ? owners.slots.Expert(first + k) % owners.experts_per_rank : -1;
    }
  }
};

// To the device, from it or from the host.
struct CopyBytes {
  const void* from;
  void* to;
  int64_t size;
};

void Run(const AddressParcels&, Cpu);
void Run(const LabelParcels&, Cpu);
void Run(const CopyBytes&, Cpu);

void Run(const AddressParcels&, const Gpu&);
void Run(const LabelParcels&, const Gpu&);
void Run(const CopyBytes&, const Gpu&);

}  // namespace paddle_moe

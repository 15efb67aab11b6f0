// Experts that move between ranks, and may have several copies. All ranks' copies are numbered in
// one run, rank by rank.
#pragma once

#include "kernels/routing.h"

namespace paddle_moe {

// Turns each slot's expert into one of that expert's copies. A dropped slot gets -1.
struct ChooseCopies {
  Slots slots;
  int32_t top_k;
  const int32_t* table;  // [E, table_width]: how many copies an expert has, and then their numbers
  int32_t table_width;
  int32_t rank;     // So that the ranks' first tokens go to different copies.
  int32_t* copies;  // [size]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    const int32_t expert = slots.Expert(slot);
    copies[slot] = expert < 0 ? -1 : Choose(table + int64_t{expert} * table_width, slot);
  }

  // Multiples of the golden ratio cover the unit interval evenly at any stride. Taking turns would
  // send all of an expert's tokens to one copy if it gets every other one.
  MOE_HOST_DEVICE int32_t Choose(const int32_t* entry, int64_t slot) const {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9;
    const uint32_t fraction = (static_cast<uint32_t>(slot) / top_k + rank) * kGoldenRatio;
    return entry[1 + (uint64_t{fraction} * entry[0] >> 32)];
  }
};

struct AddToLoad {
  const int32_t* counts;  // [size]
  int64_t* load;          // [size]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t expert) const { load[expert] += counts[expert]; }
};

// Adds arrays up in their order and rounds once, so every rank that does it gets the same bits.
struct AddUp {
  DType dtype;
  const void* parts;  // [num_parts, size]
  int32_t num_parts;
  void* sum;  // [size]
  int64_t size;

  template <typename Element, typename Real>
  MOE_HOST_DEVICE void At(int64_t i) const {
    Real total = 0;
    for (int32_t part = 0; part < num_parts; ++part) {
      total += static_cast<Real>(static_cast<const Element*>(parts)[part * size + i]);
    }
    static_cast<Element*>(sum)[i] = static_cast<Element>(total);
  }
};

void Run(const ChooseCopies&, Cpu);
void Run(const AddToLoad&, Cpu);
void Run(const AddUp&, Cpu);

void Run(const ChooseCopies&, const Gpu&);
void Run(const AddToLoad&, const Gpu&);
void Run(const AddUp&, const Gpu&);

}  // namespace paddle_moe

// From tokens to their sorted choices. As one task, a few tokens need fewer and shorter kernels.
#pragma once

#include "kernels/gating.h"
#include "kernels/gemm.h"
#include "kernels/routing.h"

namespace paddle_moe {

struct RouteTokens {
  Project product;  // Gives the logits.
  ChooseExperts choice;
  const SortSlots* sort;  // Of those choices, with every output; optional.

  template <typename Device>
  void RunOneByOne(const Device& device) const {
    Run(product, device);
    Run(choice, device);
    if (sort) Run(*sort, device);
  }
};

inline void Run(const RouteTokens& task, Cpu cpu) { task.RunOneByOne(cpu); }
void Run(const RouteTokens&, const Gpu&);

}  // namespace paddle_moe

// Stands in for the FP8 kernels in a build without Hopper's. The bindings refuse such a GPU first.
#ifndef PADDLE_MOE_WITH_SM90
#include <stdexcept>

#include "kernels/fp8.h"

namespace paddle_moe {

static void Refuse() { throw std::logic_error("FP8 needs the Hopper kernels"); }

void Run(const CastRows&, const Gpu&) { Refuse(); }
void Run(const ExpandRows&, const Gpu&) { Refuse(); }
void Run(const CastWeights&, const Gpu&) { Refuse(); }
void Run(const InFp8<Project>&, const Gpu&) { Refuse(); }
void Run(const InFp8<ProjectAndActivate>&, const Gpu&) { Refuse(); }
void Run(const InFp8<BackpropActivation>&, const Gpu&) { Refuse(); }
void Run(const Fp8WeightGradient&, const Gpu&) { Refuse(); }

}  // namespace paddle_moe
#endif

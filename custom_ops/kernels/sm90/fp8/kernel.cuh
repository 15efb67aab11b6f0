// The Hopper kernel for FP8. Its loaders see two values as one 16-bit element, so a step is 128
// deep, and the schedulers, the ring and the producer are the 16-bit kernel's.
#pragma once

#include "kernels/sm90/fp8/consumer.cuh"
#include "kernels/sm90/gemm.cuh"

namespace paddle_moe::sm90 {

// What an epilogue reads is brought into L2 this many steps before the end of its tile's loads.
constexpr int kPrefetchSteps = 4;

// `Scales` copies a step's scales beside its stage, and has a `Reader` for the consumers.
template <typename G, typename ScalesType>
struct WithScales : G {
  using Scales = ScalesType;
  static constexpr bool kHasScales = true;
  static constexpr int kReleasingLanes = kWarpSize;  // Every lane reads scales.
  static constexpr int kProducerRegisters = kFp8ProducerRegisters;
  static constexpr int kConsumerRegisters = ConsumerRegisters(kProducerRegisters);
  static constexpr int kSharedBytes = G::kSharedBytes + G::kStages * Scales::kStageBytes;
  static_assert(kSharedBytes <= kMaxSharedBytes);

  Scales scales;

  // They lie behind the kernel's other shared memory.
  MOE_INLINE static uint32_t ScalesOf(const PipelineState<WithScales>& state) {
    return state.base + G::kSharedBytes + state.stage * Scales::kStageBytes;
  }

  // What the producer does beside loading a step's operands.
  MOE_INLINE void LoadBeside(const Work& work, int step, int warp, int32_t source,
                             const PipelineState<WithScales>& state) const {
    scales.template Copy<G::kGathers>(work, step, warp, source, ScalesOf(state));
    if constexpr (G::kGathers) {
      if constexpr (decltype(G::epilogue)::kReadsByRow) {
        const bool is_due = step == max(0, work.tile.steps - kPrefetchSteps);
        if (is_due && ElectOneLane()) this->epilogue.Prefetch(work.tile, warp);
      }
    }
  }
};

template <typename G, typename Scales>
MOE_INLINE void Consume(const WithScales<G, Scales>& gemm, uint32_t base, int warp) {
  ConsumeFp8(gemm, base, warp);
}

}  // namespace paddle_moe::sm90

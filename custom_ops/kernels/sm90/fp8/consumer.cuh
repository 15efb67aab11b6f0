// A consumer warpgroup of an FP8 product. The tensor cores sum only one step of one stripe, which
// is then scaled and added to the tile's float32 sums. The other consumer multiplies meanwhile.
#pragma once

#include "kernels/sm90/fp8/cast.cuh"
#include "kernels/sm90/fp8/scales.cuh"
#include "kernels/sm90/tma_store_drain.cuh"

namespace paddle_moe::sm90 {

constexpr int kStripeSums = kStripeColumns / 2;

template <typename G>
MOE_INLINE void StartFp8Wgmmas(float (&partial)[kStripeSums], const PipelineState<G>& state,
                               int consumer, int stripe, bool never) {
  const uint32_t left = state.Left() + consumer * kBoxBytes;
  const uint32_t right = state.Right() + stripe * kStripeColumns * kBoxRowBytes;
  WgmmaFence();
#pragma unroll
  for (int slice = 0; slice < kTileK / kMmaK; ++slice) {
    WgmmaFp8(partial, Descriptor<true>(left, slice), Descriptor<true>(right, slice),
             slice > 0 || never);
  }
  WgmmaCommit();
}

template <bool kAdds>
MOE_INLINE void Promote(float (&partial)[kStripeSums], float2 scales, float* sums) {
  FenceAccumulators(partial);
#pragma unroll
  for (int i = 0; i < kStripeSums; ++i) {
    const float scale = i % 4 < 2 ? scales.x : scales.y;
    sums[i] = kAdds ? fmaf(partial[i], scale, sums[i]) : partial[i] * scale;
    asm volatile("" : "+f"(sums[i]));  // Before the next products overwrite `partial`.
  }
}

// Of the drains, only TMA's outlasts `Accept`. It holds a stripe for half a step, in the registers
// that the next tile's second stripe does not need yet.
template <typename Drain>
constexpr bool kHoldsStripe = std::is_same_v<Drain, TmaStoreDrain<TmaRowOutput<Bfloat16>, false>>;

template <typename Drain>
MOE_INLINE void SendHeldStripe(Drain& drain) {
  if constexpr (kHoldsStripe<Drain>) {
#pragma unroll 1
    while (drain.IsBusy()) drain.Advance();
  }
}

template <typename G>
MOE_INLINE void ConsumeFp8(const G& gemm, uint32_t base, int warp) {
  constexpr int kFirstAddingStep = kHoldsStripe<typename G::Drain>;
  const int consumer = warp / kWarpgroupWarps;
  typename G::Drain drain(gemm.epilogue, gemm.destination, base + kRingBytes, warp);
  PipelineState<G> state{base};
  const int partner = Uniform(ClusterRank() ^ 1);
  // If the assembler saw that each step overwrites the partial sums, it would give the two stripes
  // different registers, and spill.
  const bool never = gemm.problem.columns == 0;
  const auto release = [&] {
    __syncwarp();  // Every lane has read the stage's scales.
    ArriveInBothIf(Lane() == 0, state.Empty(), partner);
    state.Advance();
  };

  while (true) {
    state.WaitFull();
    const Tile tile = state.ReadTile();
    if (tile.steps == 0) break;
    if (tile.rows <= consumer * kWarpgroupWarps * tile.warp_rows) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step) state.WaitFull(), release();
      continue;
    }

    float sums[kStripes * kStripeSums] = {}, partial[kStripeSums];
#pragma unroll
    for (int i = 0; i < kStripeSums; ++i)
      asm volatile("" : "=f"(partial[i]));  // Any value will do.
    StepScales scales;
    const auto multiply = [&](int step, auto adding) {
      constexpr bool kAdds = decltype(adding)::value;
      StartFp8Wgmmas(partial, state, consumer, 0, never);
      scales.Advance(step, warp, state);
      const float2 first = scales.Of(0);
      WgmmaWait<0>();
      Promote<kAdds>(partial, first, sums);
      StartFp8Wgmmas(partial, state, consumer, 1, never);
      if (!kAdds) SendHeldStripe(drain);
      const float2 second = scales.Of(1);
      WgmmaWait<0>();
      release();
      Promote<kAdds>(partial, second, sums + kStripeSums);
    };
    if constexpr (kFirstAddingStep > 0) multiply(0, std::false_type{});
#pragma unroll 1
    for (int step = kFirstAddingStep; step < tile.steps; ++step) {
      state.WaitFull();
      multiply(step, std::true_type{});
    }
    drain.Accept(sums, tile);
  }
  SendHeldStripe(drain);
}

}  // namespace paddle_moe::sm90

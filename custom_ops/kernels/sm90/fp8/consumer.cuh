// A consumer warpgroup of an FP8 product. The tensor cores sum only one step of one stripe, which
// is then scaled and added to the tile's float32 sums. The other consumer multiplies meanwhile.
#pragma once

#include "kernels/sm90/fp8/cast.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

constexpr int kStripes = kWideTileN / kStripeColumns;
constexpr int kStripeSums = kStripeColumns / 2;
static_assert(kStripeColumns == kFp8Block && kBoxRowBytes == kFp8Block,
              "one step of one stripe is one block");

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

template <bool kAdds, typename Scales>
MOE_INLINE void Promote(float (&partial)[kStripeSums], const Scales& scales, float* sums) {
  FenceAccumulators(partial);
#pragma unroll
  for (int i = 0; i < kStripeSums; ++i) {
    const float term = scales.ByColumn(partial[i], i), scale = scales.rows[i / 2 % 2];
    sums[i] = kAdds ? fmaf(term, scale, sums[i]) : term * scale;
    asm volatile("" : "+f"(sums[i]));  // Before the next products overwrite `partial`.
  }
}

// Of the drains, only TMA's outlast `Accept`. They hold a stripe for half a step, in the registers
// that the next tile's second stripe does not need yet.
template <typename Drain>
constexpr bool kHoldsStripe = Drain::kRounds > 0;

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
    Arrive(state.Empty());
    ArriveInBlockIf(Lane() == 0, state.Empty(), partner);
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

    drain.Expect(tile);
    float sums[kStripes * kStripeSums] = {}, partial[kStripeSums];
#pragma unroll
    for (int i = 0; i < kStripeSums; ++i)
      asm volatile("" : "=f"(partial[i]));  // Any value will do.
    typename G::Scales::Reader scales;
    const auto multiply = [&](int step, auto adding) {
      constexpr bool kAdds = decltype(adding)::value;
      StartFp8Wgmmas(partial, state, consumer, 0, never);
      scales.Advance(step, warp, G::ScalesOf(state));
      const auto first = scales.Of(0, G::ScalesOf(state));
      WgmmaWait<0>();
      Promote<kAdds>(partial, first, sums);
      StartFp8Wgmmas(partial, state, consumer, 1, never);
      if (!kAdds) SendHeldStripe(drain);
      const auto second = scales.Of(1, G::ScalesOf(state));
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

// A consumer warpgroup, which multiplies 64 rows of each tile while it drains the tile before.
#pragma once

#include "kernels/sm90/column_sums.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

template <typename G, int kCount>
MOE_INLINE void StartWgmmas(float (&sums)[kCount], const PipelineState<G>& state, int consumer,
                            bool adds) {
  WgmmaFence();
#pragma unroll
  for (int slice = 0; slice < kTileK / kMmaK; ++slice) {
    Wgmma<typename G::T, G::kLeftKMajor, G::kRightKMajor>(
        sums, Descriptor<G::kLeftKMajor>(state.Left() + consumer * kBoxBytes, slice),
        Descriptor<G::kRightKMajor>(state.Right(), slice), adds || slice > 0);
  }
  WgmmaCommit();
}

template <typename G>
MOE_INLINE void Consume(const G& gemm, uint32_t base, int warp) {
  constexpr unsigned kRounds = G::Drain::kRounds;
  const int consumer = warp / kWarpgroupWarps;
  typename G::Drain drain(gemm.epilogue, gemm.destination, base + kRingBytes, warp);
  PipelineState<G> state{base};
  const int partner = Uniform(ClusterRank() ^ 1);  // Or each step would read a special register.
  const auto release = [&](bool wanted, uint32_t empty) {
    ArriveIf(wanted && Lane() == 0, empty);
    ArriveInBlockIf(wanted && Lane() == 0, empty, partner);
  };

  float sums[G::Drain::kTileN / 2] = {};
  while (true) {
    state.WaitFull();
    Tile tile = state.ReadTile();
    if (tile.steps == 0) break;
    if constexpr (G::kHasLowRank) tile.steps += gemm.low_rank.steps;
    const bool has_rows = tile.rows > consumer * kWarpgroupWarps * tile.warp_rows;
    drain.Expect(tile);
    ColumnSums<typename G::T> column_sums(G::kMaySumColumns && gemm.column_sums, tile, warp);
    uint32_t in_use = 0;
    const auto multiply = [&](int step) {
      state.WaitFull();
      if (has_rows) StartWgmmas(sums, state, consumer, step > 0);
      WgmmaWait<1>();
      release(step > 0, in_use);
      column_sums.Add(state.Right());
      in_use = state.Empty();
      state.Advance();
    };

    // The last tile's rounds are spread evenly over this one's steps, and its traffic with them.
    // Idle warps go through them too: a warpgroup must reach each MMA along one path.
#pragma unroll 1
    for (int round = 1, step = 0; round <= kRounds; ++round) {
      const int end = (round * tile.steps + kRounds - 1) / kRounds;
      const auto inputs = drain.FetchNext();
      if (step < end) multiply(step++);
      if (drain.IsBusy()) drain.Advance();
#pragma unroll 1
      while (step < end) multiply(step++);
      drain.Keep(inputs);
    }
    WgmmaWait<0>();
    FenceAccumulators(sums);
    release(true, in_use);
    drain.Accept(sums, tile);
    column_sums.Store(gemm.column_sums, gemm.destination.columns, tile);
  }
#pragma unroll 1
  while (drain.IsBusy()) {
    const auto inputs = drain.FetchNext();
    drain.Advance();
    drain.Keep(inputs);
  }
}

}  // namespace paddle_moe::sm90

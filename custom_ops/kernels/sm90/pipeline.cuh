// The ring of stages between the producer and the consumers. G is a `Gemm`, from kernel.cuh.
#pragma once

#include "kernels/sm90/ptx.cuh"
#include "kernels/sm90/tile.cuh"

namespace paddle_moe::sm90 {

// A place in the ring.
template <typename G>
struct PipelineState {
  using Shared = typename G::Shared;
  uint32_t base;  // The address of Shared.
  int stage = 0;
  int phase = 0;

  MOE_INLINE uint32_t Left() const { return base + stage * G::kStageBytes; }
  MOE_INLINE uint32_t Right() const { return Left() + G::kLeftBytes; }
  MOE_INLINE uint32_t Full() const {
    return base + offsetof(Shared, full) + stage * sizeof(uint64_t);
  }
  MOE_INLINE uint32_t Empty() const { return Full() + sizeof(Shared::full); }
  MOE_INLINE void WaitFull() const { WaitBarrier(Full(), phase); }
  // Returns at once on the first lap.
  MOE_INLINE void WaitEmpty() const { WaitBarrier(Empty(), phase ^ 1); }
  // Through lane 0, which is also the lane that hands the stage back.
  MOE_INLINE Tile ReadTile() const {
    const uint32_t at = base + offsetof(Shared, tiles) + stage * sizeof(Tile);
    const uint4 a = LoadSharedIf(Lane() == 0, at);
    const uint4 b = LoadSharedIf(Lane() == 0, at + sizeof(uint4));
    Tile tile{Uniform(a.x), Uniform(a.y), Uniform(a.z), Uniform(a.w), Uniform(b.x)};
    if (G::kGathers && G::kLeftKMajor) tile.warp_rows = Uniform(b.y);
    if (G::kMaySumColumns) tile.sums_columns = Uniform(b.z);
    return tile;
  }
  MOE_INLINE void Advance() {
    if (++stage == G::kStages) stage = 0, phase ^= 1;
  }
};

}  // namespace paddle_moe::sm90

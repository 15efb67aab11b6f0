// How a consumer warp takes its sums to the epilogue.
#pragma once

#include "kernels/sm90/quantized/ring.cuh"

namespace paddle_moe::sm90::quantized {

// What follows from this is worked out where it is used, and holds no registers meanwhile.
MOE_INLINE unsigned LaneHere() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Where one of the four packs of a row lies in the staging, free of bank conflicts.
MOE_INLINE uint32_t Staged(uint32_t row, uint32_t pack) {
  return row * kStagedRowBytes + (pack ^ row / 2 % 4) * kChunkBytes;
}

// The sums have a row of the output in each column, so they are transposed on their way.
template <typename T>
MOE_INLINE void StageBatch(const Sums& sums, int batch, uint32_t staging) {
  const unsigned lane = LaneHere();
  __syncwarp();
#pragma unroll
  for (int run = 0; run < kMostRightRows / 8; ++run) {  // Registers can only be named by constants.
    if (run / (kBatchRows / 8) != batch) continue;
    uint32_t pairs[4];
#pragma unroll
    for (int pack = 0; pack < 4; ++pack) {
      const float* two = &sums[pack / 2][4 * run + pack % 2 * 2];
      pairs[pack] = RoundPair<T>(two[0], two[1]);
    }
    Stmatrix<true>(staging + Staged(run * 8 % kBatchRows + lane % 8, lane / 8), pairs);
  }
  __syncwarp();
}

template <typename T, typename Epilogue>
MOE_INLINE void FinishBatch(const SwappedProduct<T>& product, const RowTile& tile, int batch,
                            uint32_t staging, int warp, const Epilogue& epilogue) {
  constexpr int kParts = Epilogue::kParts, kLanesPerRow = 4 / kParts;
  constexpr int kRowsPerPass = kWarpSize / kLanesPerRow;
  // The activations are long, and there are several.
  constexpr int kUnrolled = std::is_same_v<Epilogue, ActivateEpilogue<T, false>> ? 1 : 4;
  const unsigned lane = LaneHere();
  const int pack = lane % kLanesPerRow;
  const int column =
      tile.column_tile * TileColumns(product) + (warp * kLanesPerRow + pack) * kPackSize;
#pragma unroll kUnrolled
  for (int pass = 0; pass < kBatchRows / kRowsPerPass; ++pass) {
    const int staged = pass * kRowsPerPass + lane / kLanesPerRow;
    const int row = batch * kBatchRows + staged;
    const bool inside = row < tile.rows && column < product.PartWidth();
    const Site<true> site{{inside}, tile.group, tile.row + row, column};
    const auto inputs = epilogue.Fetch(site);
    Pack<T> products[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      products[part] = {LoadShared(staging + Staged(staged, part * kLanesPerRow + pack))};
    }
    epilogue.Finish(site, inputs, products);
  }
}

}  // namespace paddle_moe::sm90::quantized

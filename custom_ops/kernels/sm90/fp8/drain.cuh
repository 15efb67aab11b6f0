// The drain for FP8 products that have an epilogue. The partial sums leave no registers in which a
// tile could wait, so it finishes the tile at once.
#pragma once

#include "kernels/sm90/drain.cuh"
#include "kernels/sm90/fp8/epilogues.cuh"

namespace paddle_moe::sm90 {

// A warp stages eight whole rows at a time. Sixteen lanes then read one row of a stripe, which is
// one block of the cast. With two parts, the stripes are the gate and the up half.
template <typename Epilogue>
class ImmediateDrain {
  static constexpr int kParts = Epilogue::kParts, kBatchPacks = Epilogue::kBatchPacks;
  static constexpr int kStagedRows = kWarpRows / 2, kStagedRowBytes = kWideTileN * kElementBytes;
  static constexpr int kStagedPairs = kWideTileN / 8;
  static constexpr int kRowsPerPack = kWarpSize / kLanesPerBlock;
  static constexpr int kPacksPerRow = 2 / kParts;
  static constexpr int kBatchRows = kBatchPacks / kPacksPerRow * kRowsPerPack;
  static_assert(kStagedRows * kStagedRowBytes == kWarpStagingBytes);
  static_assert(kStagedRows % kBatchRows == 0);
  using Inputs = InputsOf<Epilogue>;

 public:
  static constexpr int kTileN = kWideTileN;
  static constexpr int kRounds = 0;

  MOE_INLINE ImmediateDrain(const Epilogue& epilogue, const Destination& destination,
                            uint32_t staging, int warp)
      : epilogue_(epilogue),
        destination_(destination),
        staging_(staging + warp * kWarpStagingBytes),
        warp_(warp) {}

  MOE_INLINE void Expect(const Tile&) const {}

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) const {
    uint32_t upper[kStagedPairs], lower[kStagedPairs];
#pragma unroll
    for (int i = 0; i < kStagedPairs; ++i) {
      upper[i] = RoundPair<Bfloat16>(sums[4 * i], sums[4 * i + 1]);
      lower[i] = RoundPair<Bfloat16>(sums[4 * i + 2], sums[4 * i + 3]);
    }
    Stage(upper);
    Inputs upcoming[kBatchPacks];
    Fetch(tile, 0, upcoming);
#pragma unroll 1
    for (int row = 0; row < RowsOf(tile); row += kBatchRows) {
      if (row == kStagedRows) Stage(lower);
      PackBatch<typename Epilogue::Base, kBatchPacks> batch;
#pragma unroll
      for (int i = 0; i < kBatchPacks; ++i) {
        batch.sites[i] = SiteOf(tile, row, i);
        batch.inputs[i] = upcoming[i];
      }
      ReadBack(row % kStagedRows, batch.products);
      if (Epilogue::kReadsByRow) Fetch(tile, row + kBatchRows, upcoming);
      epilogue_.FinishBatch(batch);
    }
  }

 private:
  MOE_INLINE int RowsOf(const Tile& tile) const {
    return min(tile.warp_rows, tile.rows - warp_ * tile.warp_rows);
  }
  MOE_INLINE static int RowOf(int pack) {
    return pack / kPacksPerRow * kRowsPerPack + Lane() / kLanesPerBlock;
  }
  MOE_INLINE static int ChunkOf(int stripe) {
    return stripe * kLanesPerBlock + Lane() % kLanesPerBlock;
  }
  MOE_INLINE uint32_t Staged(int row, int chunk) const {
    return staging_ + row * kStagedRowBytes + Swizzle(row, chunk);
  }

  MOE_INLINE Site<true> SiteOf(const Tile& tile, int first, int pack) const {
    const int row = first + RowOf(pack);
    const int column = tile.column + ChunkOf(pack % kPacksPerRow) * kPackSize;
    const bool inside = row < RowsOf(tile) && column < destination_.columns;
    return {{inside}, tile.group, tile.row + warp_ * tile.warp_rows + row, column};
  }

  MOE_INLINE void Fetch(const Tile& tile, int first, Inputs (&inputs)[kBatchPacks]) const {
#pragma unroll
    for (int i = 0; i < kBatchPacks; ++i) {
      const bool is_new = Epilogue::kReadsByRow || i < kPacksPerRow;
      inputs[i] = is_new ? epilogue_.Fetch(SiteOf(tile, first, i)) : inputs[i % kPacksPerRow];
    }
  }

  MOE_INLINE void Stage(const uint32_t (&pairs)[kStagedPairs]) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStagedPairs; i += 4) {
      Stmatrix<false>(Staged(Lane() % 8, i % 8 + Lane() / 8) + i / 8 * kBoxRowBytes, pairs + i);
    }
    __syncwarp();
  }

  MOE_INLINE void ReadBack(int first, Pack<Bfloat16> (&products)[kBatchPacks][kParts]) const {
#pragma unroll
    for (int i = 0; i < kBatchPacks; ++i) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int stripe = i % kPacksPerRow + part;
        products[i][part] = {LoadShared(Staged(first + RowOf(i), ChunkOf(0)) +
                                        stripe * kStripeColumns * kElementBytes)};
      }
    }
  }

  const Epilogue& epilogue_;
  const Destination& destination_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
};

}  // namespace paddle_moe::sm90

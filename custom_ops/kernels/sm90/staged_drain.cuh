// The drain for 16-bit rows that have an epilogue. It reads the staging back in packs.
#pragma once

#include "kernels/sm90/drain.cuh"

namespace paddle_moe::sm90 {

template <typename Epilogue>
class StagedDrain {
  using T = typename Epilogue::Value;
  static constexpr int kParts = Epilogue::kParts, kPacks = Epilogue::kPacksPerRound;
  static constexpr int kPartWidth = kStripeColumns / kParts;
  static constexpr int kStagedRowBytes = kStripeColumns * kElementBytes;
  static constexpr int kLanesPerRow = kStagedRowBytes / kChunkBytes / kParts;
  static constexpr int kRowsPerPack = kWarpSize / kLanesPerRow, kBatchRows = kPacks * kRowsPerPack;
  static_assert(kWarpRows % kBatchRows == 0, "a batch stays within the staging");
  using PackInputs = decltype(std::declval<Epilogue>().Fetch(Site<true>{}));
  // An epilogue that reads anything starts with a round that only fetches.
  static constexpr bool kReads = !std::is_empty_v<PackInputs>;

 public:
  static constexpr int kTileN = kWideTileN;
  static constexpr int kRounds = 2 * kWarpRows / kBatchRows + kReads;

  struct Inputs {
    PackInputs of[kPacks];
  };

  MOE_INLINE StagedDrain(const Epilogue& epilogue, const Destination& destination, uint32_t staging,
                         int warp)
      : epilogue_(epilogue),
        destination_(destination),
        staging_(staging + warp * kWarpStagingBytes),
        warp_(warp) {}

  MOE_INLINE void Expect(const Tile&) const {}
  MOE_INLINE bool IsBusy() const { return batch_.stripe < stripes_; }

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) {
    const int first = warp_ * tile.warp_rows;
    group_ = tile.group;
    row_ = tile.row + first, rows_ = min(tile.warp_rows, tile.rows - first);
    column_ = tile.column, columns_ = destination_.columns - tile.column;
    stripes_ = rows_ <= 0 ? 0 : columns_ > kPartWidth ? 2 : 1;
    batch_ = {0, kReads ? -kBatchRows : 0};
    held_.Round(sums);
    if (IsBusy()) Stage();
    held_.Round(sums + held_.kSums);
  }

  MOE_INLINE Inputs FetchNext() const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) inputs.of[i] = epilogue_.Fetch(SiteOf(Next(), i));
    return inputs;
  }

  MOE_INLINE void Advance() {
    if (!kReads || batch_.row >= 0) FinishBatch();
    batch_ = Next();
    if (batch_.row == 0 && batch_.stripe == 1 && IsBusy()) Stage();
  }

  MOE_INLINE void Keep(const Inputs& inputs) { inputs_ = inputs; }

 private:
  struct Batch {
    int stripe;
    int row;  // Its first, in the staging.
  };

  MOE_INLINE Batch Next() const {
    const int row = batch_.row + kBatchRows;
    return row < rows_ ? Batch{batch_.stripe, row} : Batch{batch_.stripe + 1, 0};
  }

  MOE_INLINE static int StagedRow(Batch batch, int pack) {
    return batch.row + pack * kRowsPerPack + Lane() / kLanesPerRow;
  }

  MOE_INLINE Site<true> SiteOf(Batch batch, int pack) const {
    const int row = StagedRow(batch, pack);
    const int column = batch.stripe * kPartWidth + Lane() % kLanesPerRow * kPackSize;
    const bool inside = batch.stripe < stripes_ && row < rows_ && column < columns_;
    return {{inside}, group_, row_ + row, column_ + column};
  }

  MOE_INLINE void FinishBatch() {
    Pack<T> products[kPacks][kParts];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int row = StagedRow(batch_, i), chunk = part * kLanesPerRow + Lane() % kLanesPerRow;
        products[i][part] = {LoadShared(staging_ + row * kStagedRowBytes + Swizzle(row, chunk))};
      }
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      epilogue_.Finish(SiteOf(batch_, i), inputs_.of[i], products[i]);
  }

  MOE_INLINE void Stage() const {
    // The swizzle is an exclusive or, so every square's address follows from the first.
    const int row = Lane() % kWarpRows;
    const uint32_t first = staging_ + row * kStagedRowBytes + Swizzle(row, Lane() / kWarpRows);
    __syncwarp();
    held_.template Store<false>([&](int square) {
      return (first ^ square % 4 * 2 * kChunkBytes) + square / 4 * kBoxRowBytes;
    });
    __syncwarp();
  }

  const Epilogue& epilogue_;
  const Destination& destination_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
  HeldStripe<T> held_;
  Inputs inputs_ = {};
  Batch batch_ = {};
  int stripes_ = 0;
  // This warp's part of the output, from its first stripe on.
  int32_t group_ = 0, row_ = 0, rows_ = 0, column_ = 0, columns_ = 0;
};

}  // namespace paddle_moe::sm90

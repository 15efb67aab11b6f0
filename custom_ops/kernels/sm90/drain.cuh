// How a finished tile leaves a consumer's registers.
//
// A drain accepts a tile at once, which frees the accumulators. It then feeds the tile to the
// epilogue in batches, while the tensor cores work on the next one. Each round of
//   inputs = FetchNext();  Advance();  Keep(inputs);
// finishes one batch, under cover of the reads for the one after.
#pragma once

#include "kernels/cuda/epilogues.cuh"
#include "kernels/sm90/schedule.cuh"

namespace paddle_moe::sm90 {

constexpr int kWarpRows = 16;
constexpr int kWarpsPerConsumer = kBox / kWarpRows;
constexpr int kWarpStagingBytes = kWarpRows * kStripeColumns * 2;

struct Destination {
  int32_t columns;         // Of one part, before any transposition.
  int32_t rows_per_group;  // In the output; 0 where a tile's rows are already the output's.
};

// For 16-bit results. Of a tile's two stripes, one goes to shared memory, where it is regrouped
// into packs, and the other waits its turn in registers. A warp has 4 KiB to itself, unless the
// tile is transposed: then the warpgroup shares its 16 KiB, to write whole 128-byte lines.
template <typename Epilogue, bool kTransposed>
class StagedDrain {
  using T = typename Epilogue::Value;
  static constexpr int kParts = Epilogue::kParts, kPacks = Epilogue::kPacksPerRound;
  static constexpr int kPartWidth = kStripeColumns / kParts;
  static constexpr int kStagedRowBytes = (kTransposed ? kBox : kStripeColumns) * 2;
  static constexpr int kStagedRows = kWarpStagingBytes / kStagedRowBytes;
  static constexpr int kLanesPerRow = kStagedRowBytes / kChunkBytes / kParts;
  static constexpr int kRowsPerPack = kWarpSize / kLanesPerRow, kBatchRows = kPacks * kRowsPerPack;
  static constexpr int kStripePairs = kStripeColumns / 4;
  using PackInputs = decltype(std::declval<Epilogue>().Fetch(Site<true>{}));
  // An epilogue that reads anything starts with a round that only fetches.
  static constexpr bool kReads = !std::is_empty_v<PackInputs>;

 public:
  static constexpr int kTileColumns = 2 * kStripeColumns;
  static constexpr int kRounds = 2 * kStagedRows / kBatchRows + kReads;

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

  MOE_INLINE void Accept(const float (&sums)[kTileColumns / 2], const Tile& tile) {
    const int first = kTransposed ? warp_ / kWarpsPerConsumer * kBox : warp_ * kWarpRows;
    const int group_row = tile.group * destination_.rows_per_group;
    const int columns = destination_.columns - tile.column;
    group_ = tile.group;
    if constexpr (kTransposed) {
      const int mine = warp_ % kWarpsPerConsumer * kStagedRows;
      row_ = group_row + tile.column + mine, rows_ = columns - mine;
      column_ = tile.row + first, columns_ = tile.rows - first;
    } else {
      row_ = group_row + tile.row + first, rows_ = tile.rows - first;
      column_ = tile.column, columns_ = columns;
    }
    stripes_ = first >= tile.rows ? 0 : columns > kPartWidth ? 2 : 1;
    batch_ = {0, kReads ? -kBatchRows : 0};
    RoundStripe(sums);
    if (IsBusy()) Stage();
    RoundStripe(sums + 2 * kStripePairs);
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
    // Warps that share their staging must all reach its barriers in the same round.
    const int end = kTransposed ? kStagedRows : min(kStagedRows, rows_);
    const int row = batch_.row + kBatchRows;
    return row < end ? Batch{batch_.stripe, row} : Batch{batch_.stripe + 1, 0};
  }

  MOE_INLINE static int StagedRow(Batch batch, int pack) {
    return batch.row + pack * kRowsPerPack + Lane() / kLanesPerRow;
  }

  MOE_INLINE Site<true> SiteOf(Batch batch, int pack) const {
    const int shift = batch.stripe * kPartWidth;
    const int row = StagedRow(batch, pack) + (kTransposed ? shift : 0);
    const int column = Lane() % kLanesPerRow * kPackSize + (kTransposed ? 0 : shift);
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

  MOE_INLINE void RoundStripe(const float* sums) {
#pragma unroll
    for (int i = 0; i < kStripePairs; ++i) held_[i] = RoundPair<T>(sums[2 * i], sums[2 * i + 1]);
  }

  MOE_INLINE void Sync() const {
    kTransposed ? SyncWarpgroup(1 + warp_ / kWarpsPerConsumer) : __syncwarp();
  }

  // Moves the held stripe to shared memory, 16 columns at a time.
  MOE_INLINE void Stage() {
    const int lane = Lane(), member = warp_ % kWarpsPerConsumer;
    const uint32_t base = staging_ - (kTransposed ? member * kWarpStagingBytes : 0);
    Sync();
#pragma unroll
    for (int i = 0; i < kStripePairs / 4; ++i) {
      const int row = kTransposed ? 16 * i + lane / 16 * 8 + lane % 8 : lane % 16;
      const int chunk = kTransposed ? 2 * member + lane / 8 % 2 : 2 * i + lane / 16;
      StoreMatrices<kTransposed>(base + row * kStagedRowBytes + Swizzle(row, chunk), held_ + 4 * i);
    }
    Sync();
  }

  const Epilogue& epilogue_;
  const Destination& destination_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
  uint32_t held_[kStripePairs] = {};
  Inputs inputs_ = {};
  Batch batch_ = {};
  int stripes_ = 0;
  // This warp's part of the output, from its first stripe on.
  int32_t group_ = 0, row_ = 0, rows_ = 0, column_ = 0, columns_ = 0;
};

// For float32 results, which go straight from the registers. L2 does the adding for a running sum,
// so nothing waits for a read; each element gets one addend, so there is no order to vary.
template <typename Epilogue, bool kTransposed>
class DirectDrain {
  static constexpr bool kAdds = std::is_same_v<Epilogue, AddEpilogue>;
  static_assert(kAdds || !kTransposed);

 public:
  // What is only stored is the router's, and narrow.
  static constexpr int kTileColumns = (kAdds ? 2 : 1) * kStripeColumns;
  static constexpr int kRounds = 1;
  struct Inputs {};

  MOE_INLINE DirectDrain(const Epilogue& epilogue, const Destination& destination,
                         uint32_t /*staging*/, int warp)
      : output_(epilogue.output), destination_(destination), warp_(warp) {}

  // Fetches what will be added to into L2, in whole rows, while the tile is being made. For a long
  // tile that would be too early, and it would crowd out the operands.
  MOE_INLINE void Expect(const Tile& tile) const {
    constexpr int kMostSteps = 4;
    if (!kAdds || tile.steps > kMostSteps) return;
    const int columns = min(kTileColumns, destination_.columns - tile.column);
    const int line = warp_ * kWarpSize + Lane(), first = tile.group * destination_.rows_per_group;
    if (tile.rows == 0 || line >= (kTransposed ? columns : tile.rows)) return;
    kTransposed ? PrefetchBytes(output_.At(first + tile.column + line, tile.row), 4 * tile.rows)
                : PrefetchBytes(output_.At(first + tile.row + line, tile.column), 4 * columns);
  }

  MOE_INLINE bool IsBusy() const { return false; }
  MOE_INLINE Inputs FetchNext() const { return {}; }
  MOE_INLINE void Advance() {}
  MOE_INLINE void Keep(Inputs) {}

  MOE_INLINE void Accept(const float (&sums)[kTileColumns / 2], const Tile& tile) {
    const int group_row = tile.group * destination_.rows_per_group;
#pragma unroll
    for (int i = 0; i < kTileColumns / 4; ++i) {
      const int row = tile.row + warp_ * kWarpRows + i % 2 * 8 + Lane() / 4;
      const int column = tile.column + i / 2 * 8 + Lane() % 4 * 2;
      if (row - tile.row >= tile.rows || column >= destination_.columns) continue;
      const float2 pair{sums[2 * i], sums[2 * i + 1]};
      if constexpr (kTransposed) {
        AddToGlobal(output_.At(group_row + column, row), pair.x);
        AddToGlobal(output_.At(group_row + column + 1, row), pair.y);
      } else if constexpr (kAdds) {
        AddToGlobal(output_.At(group_row + row, column), pair);
      } else {
        *reinterpret_cast<float2*>(output_.At(group_row + row, column)) = pair;
      }
    }
  }

 private:
  const Matrix<float>& output_;
  const Destination& destination_;
  int warp_;
};

}  // namespace paddle_moe::sm90

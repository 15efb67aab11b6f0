// The drain for 16-bit results that need no epilogue, which TMA stores from the staging. Their
// tiles can be as short as one step, and then the stores are what takes the time.
#pragma once

#include "kernels/sm90/drain.cuh"
#include "kernels/sm90/tensor_map.cuh"

namespace paddle_moe::sm90 {

// A warp's staging holds two boxes, side by side in the output. If the tile is transposed, they lie
// one below the other, and each warp of the warpgroup has a quarter of their columns.
template <typename Output, bool kTransposed>
class TmaStoreDrain {
  using T = typename Output::Value;
  static constexpr bool kRagged = std::is_same_v<Output, TmaRowOutput<T>>;
  static_assert(!(kRagged && kTransposed));
  static_assert(kWarpStagingBytes == 2 * kWarpRows * kBoxRowBytes);

 public:
  static constexpr int kTileN = kWideTileN;
  // The held stripe goes in the second, when the staging is long free.
  static constexpr int kRounds = 2;
  struct Inputs {};

  MOE_INLINE TmaStoreDrain(const Output& output, const Destination& destination, uint32_t staging,
                           int warp)
      : output_(output),
        destination_(destination),
        staging_(staging + warp * kWarpStagingBytes),
        warp_(warp) {}

  // The staging must outlive the copies.
  MOE_INLINE ~TmaStoreDrain() { TmaStoreWait(); }

  MOE_INLINE void Expect(const Tile&) const {}
  MOE_INLINE bool IsBusy() const { return rounds_left_ > 0; }

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) {
    const int first = kTransposed ? warp_ / kWarpgroupWarps * kBox : warp_ * kWarpRows;
    at_ = kTransposed ? int3{tile.row + first, tile.column + Member() * 2 * kWarpRows, tile.group}
                      : int3{tile.column, tile.row + first, kRagged ? 0 : tile.group};
    rows_ = tile.rows - first;
    rounds_left_ = rows_ > 0 ? kRounds : 0;
    held_.Round(sums);
    if (IsBusy()) Send();
    held_.Round(sums + held_.kSums);
  }

  MOE_INLINE Inputs FetchNext() const { return {}; }
  MOE_INLINE void Advance() {
    if (--rounds_left_ == 0) Send();
  }
  MOE_INLINE void Keep(Inputs) {}

 private:
  MOE_INLINE int Member() const { return warp_ % kWarpgroupWarps; }

  MOE_INLINE void Sync() const {
    kTransposed ? SyncWarpgroup(1 + warp_ / kWarpgroupWarps) : __syncwarp();
  }

  MOE_INLINE uint32_t AddressOf(int square) const {
    constexpr int kSquaresPerBox = kBox / kWarpRows;
    const int lane = Lane();
    const int row = kTransposed ? kWarpRows * (square - 2 * Member()) + lane / 16 * 8 + lane % 8
                                : kWarpRows * (square / kSquaresPerBox) + lane % 16;
    const int chunk =
        kTransposed ? 2 * Member() + lane / 8 % 2 : 2 * (square % kSquaresPerBox) + lane / 16;
    return staging_ + row * kBoxRowBytes + Swizzle(lane, chunk);
  }

  // Where a group ends among this warp's rows, a box would overwrite the next group's.
  MOE_INLINE void StoreRows() const {
    const int box = Lane() / 8 % 2, chunk = Lane() % 8;
    const int column = at_.x + box * kBox + chunk * kPackSize;
#pragma unroll 1
    for (int first = 0; first < rows_; first += 2) {
      const int row = first + Lane() / 16;
      const Pack<T> pack{
          LoadShared(staging_ + (box * kWarpRows + row) * kBoxRowBytes + Swizzle(row, chunk))};
      const Extent<true> extent{row < rows_ && column < destination_.columns};
      extent.Store(output_.matrix.At(at_.y + row, column), pack);
    }
  }

  MOE_INLINE void Send() {
    TmaStoreWait();
    Sync();
    held_.template Store<kTransposed>([&](int square) { return AddressOf(square); });
    FenceAsyncProxy();
    Sync();
    if (kRagged && rows_ < kWarpRows) {
      if constexpr (kRagged) StoreRows();
    } else if (ElectOneLane()) {
      const int3 second{at_.x + (kTransposed ? 0 : kBox), at_.y + (kTransposed ? kWarpRows : 0),
                        at_.z};
      TmaStore(output_.map, at_, staging_);
      TmaStore(output_.map, second, staging_ + kWarpRows * kBoxRowBytes);
      TmaStoreCommit();
    }
    (kTransposed ? at_.y : at_.x) += kStripeColumns;
  }

  const Output& output_;
  const Destination& destination_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
  HeldStripe<T> held_;
  int rows_ = 0;  // From this warp's first to the tile's end.
  int rounds_left_ = 0;
  int3 at_ = {};  // Of this warp's first box of the next stripe.
};

}  // namespace paddle_moe::sm90

// The drain for 16-bit weight gradients, which TMA stores from the staging. Their tiles can be as
// short as one step, and then the stores are what takes the time.
#pragma once

#include "kernels/sm90/drain.cuh"
#include "kernels/sm90/tensor_map.cuh"

namespace paddle_moe::sm90 {

// A warp's staging holds two boxes, side by side in the output. If the tile is transposed, they lie
// one below the other, and each warp of the warpgroup has a quarter of their columns.
template <typename T, bool kTransposed>
class TmaStoreDrain {
  static_assert(kWarpStagingBytes == 2 * kWarpRows * kBoxRowBytes);

 public:
  static constexpr int kTileN = kWideTileN;
  // The held stripe goes in the second, when the staging is long free.
  static constexpr int kRounds = 2;
  struct Inputs {};

  MOE_INLINE TmaStoreDrain(const TmaOutput<T>& store, const Destination&, uint32_t staging,
                           int warp)
      : map_(store.map), staging_(staging + warp * kWarpStagingBytes), warp_(warp) {}

  // The staging must outlive the copies.
  MOE_INLINE ~TmaStoreDrain() { TmaStoreWait(); }

  MOE_INLINE void Expect(const Tile&) const {}
  MOE_INLINE bool IsBusy() const { return rounds_left_ > 0; }

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) {
    const int first = kTransposed ? warp_ / kWarpgroupWarps * kBox : warp_ * kWarpRows;
    at_ = kTransposed ? int3{tile.row + first, tile.column + Member() * 2 * kWarpRows, tile.group}
                      : int3{tile.column, tile.row + first, tile.group};
    rounds_left_ = first < tile.rows ? kRounds : 0;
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

  MOE_INLINE void Send() {
    TmaStoreWait();
    Sync();
    held_.template Store<kTransposed>([&](int square) { return AddressOf(square); });
    FenceAsyncProxy();
    Sync();
    if (ElectOneLane()) {
      const int3 second{at_.x + (kTransposed ? 0 : kBox), at_.y + (kTransposed ? kWarpRows : 0),
                        at_.z};
      TmaStore(map_, at_, staging_);
      TmaStore(map_, second, staging_ + kWarpRows * kBoxRowBytes);
      TmaStoreCommit();
    }
    (kTransposed ? at_.y : at_.x) += kStripeColumns;
  }

  const CUtensorMap& map_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
  HeldStripe<T> held_;
  int rounds_left_ = 0;
  int3 at_ = {};  // Of this warp's first box of the next stripe.
};

}  // namespace paddle_moe::sm90

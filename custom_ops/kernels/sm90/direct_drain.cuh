// The drain for the router's float32 results, which are few and go straight from the registers.
#pragma once

#include "kernels/sm90/drain.cuh"

namespace paddle_moe::sm90 {

class DirectDrain {
 public:
  static constexpr int kTileN = kNarrowTileN;
  static constexpr int kRounds = 1;
  struct Inputs {};

  MOE_INLINE DirectDrain(const StoreEpilogue<float>& epilogue, const Destination& destination,
                         uint32_t /*staging*/, int warp)
      : output_(epilogue.output), destination_(destination), warp_(warp) {}

  MOE_INLINE void Expect(const Tile&) const {}
  MOE_INLINE bool IsBusy() const { return false; }
  MOE_INLINE Inputs FetchNext() const { return {}; }
  MOE_INLINE void Advance() {}
  MOE_INLINE void Keep(Inputs) {}

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) {
    const int group_row = tile.group * destination_.rows_per_group;
#pragma unroll
    for (int i = 0; i < kTileN / 4; ++i) {
      const int row = tile.row + warp_ * kWarpRows + i % 2 * 8 + Lane() / 4;
      const int column = tile.column + i / 2 * 8 + Lane() % 4 * 2;
      if (row - tile.row >= tile.rows || column >= destination_.columns) continue;
      *reinterpret_cast<float2*>(output_.At(group_row + row, column)) = {sums[2 * i],
                                                                         sums[2 * i + 1]};
    }
  }

 private:
  const Matrix<float>& output_;
  const Destination& destination_;
  int warp_;
};

}  // namespace paddle_moe::sm90

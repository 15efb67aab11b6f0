// A bias's gradient is the sum of the rows that its weight's gradient multiplies. Adding them up
// while they are in shared memory spares reading them again.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

// Each consumer warp takes 32 of the right operand's columns, and a lane one pack of every 8th row.
template <typename T>
class ColumnSums {
  static_assert(kConsumerWarps * 4 * kPackSize == kWideTileN);

 public:
  MOE_INLINE ColumnSums(bool wanted, const Tile& tile, int warp)
      : is_wanted_(wanted && tile.sums_columns && tile.rows > 0), warp_(warp) {}

  // Before the stage is released.
  MOE_INLINE void Add(uint32_t boxes) {
    if (!is_wanted_) return;
    const int row = Lane() / 4 % 2 * 4 + Lane() / 8;  // Neighbours 4 apart, in other banks.
    boxes += warp_ / 2 * kBoxBytes + row * kBoxRowBytes + Swizzle(row, Chunk());
#pragma unroll 4
    for (int first = 0; first < kTileK; first += 8) {
      const Floats values = Widen(Pack<T>{LoadShared(boxes + first * kBoxRowBytes)});
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums_.at[i] += values.at[i];
    }
    __syncwarp();
  }

  MOE_INLINE void Store(void* output, int32_t width, const Tile& tile) {
    if (!is_wanted_) return;
#pragma unroll
    for (float& sum : sums_.at) {
#pragma unroll
      for (int step = 4; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
    const int column = tile.column + warp_ / 2 * kBox + Chunk() * kPackSize;
    const Extent<true> extent{Lane() < 4 && column < width};
    extent.Store(static_cast<T*>(output) + int64_t{tile.group} * width + column, Round<T>(sums_));
  }

 private:
  MOE_INLINE int Chunk() const { return warp_ % 2 * 4 + Lane() % 4; }

  bool is_wanted_;
  int warp_;
  Floats sums_ = {};
};

}  // namespace paddle_moe::sm90

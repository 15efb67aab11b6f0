// The drain for float32 results, which go straight from the registers. L2 does the adding for a
// running sum, so nothing waits for a read; each element gets one addend, so there is no order to
// vary.
#pragma once

#include "kernels/sm90/drain.cuh"

namespace paddle_moe::sm90 {

template <typename Epilogue, bool kTransposed>
class DirectDrain {
  static constexpr bool kAdds = std::is_same_v<Epilogue, AddEpilogue>;
  static_assert(kAdds || !kTransposed);

 public:
  // What is only stored is the router's, and narrow.
  static constexpr int kTileN = kAdds ? kWideTileN : kNarrowTileN;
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
    const int columns = min(kTileN, destination_.columns - tile.column);
    const int line = warp_ * kWarpSize + Lane(), first = tile.group * destination_.rows_per_group;
    if (tile.rows == 0 || line >= (kTransposed ? columns : tile.rows)) return;
    kTransposed ? PrefetchBytes(output_.At(first + tile.column + line, tile.row), 4 * tile.rows)
                : PrefetchBytes(output_.At(first + tile.row + line, tile.column), 4 * columns);
  }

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

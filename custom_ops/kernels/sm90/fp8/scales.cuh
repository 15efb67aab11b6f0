// How the scales reach the consumers. Every fourth step's stage brings a word for each of the
// tile's rows and for each of its two stripes, which holds their scales for four steps.
#pragma once

#include "kernels/fp8.h"
#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace paddle_moe::sm90 {

constexpr int kStripes = kWideTileN / kStripeColumns;
constexpr int kStageScaleBytes = (kTileM + kStripes) * kScalesPerWord;
static_assert(kStripeColumns == kFp8Block && kBoxRowBytes == kFp8Block,
              "one step of one stripe is one block of the weights");

// They lie behind the kernel's other shared memory.
template <typename G>
MOE_INLINE uint32_t ScaleWord(const PipelineState<G>& state, int word) {
  return state.base + sizeof(typename G::Shared) + state.stage * kStageScaleBytes +
         word * kScalesPerWord;
}

// The producer's side.
struct ScaleLoader {
  Matrix<const uint8_t> rows, weights;
  int32_t blocks_per_group;  // Along the product's width.
  int32_t stripe_distance;   // In blocks.

  ScaleLoader(const Fp8Matrix& input, const Fp8Matrix& weight_copy, int32_t width, int parts)
      : rows(input.scales, input.scale_pitch),
        weights(weight_copy.scales, weight_copy.scale_pitch),
        blocks_per_group(width / kFp8Block),
        stripe_distance(parts == 1 ? 1 : blocks_per_group / parts) {}

  // `source` is the gathered row that this lane has looked up.
  template <typename G>
  MOE_INLINE void Copy(const Work& work, int step, int warp, int32_t source,
                       const PipelineState<G>& state) const {
    if (step % kScalesPerWord != 0) return;
    const Tile& tile = work.tile;
    if constexpr (G::kGathers) {
      CpAsyncWord(ScaleWord(state, RowGatherer<true>::OwnRow(warp)), rows.At(source, step),
                  source >= 0);
    } else {
#pragma unroll
      for (int first = 0; first < kTileM; first += kWarpSize) {
        const int row = first + Lane();
        CpAsyncWord(ScaleWord(state, row), rows.At(tile.row + row, step), row < tile.rows);
      }
    }
    if (warp == 0 && Lane() < kStripes) {
      const int block = tile.column / kFp8Block + Lane() * stripe_distance;
      CpAsyncWord(ScaleWord(state, kTileM + Lane()),
                  weights.At(tile.group * blocks_per_group + block, step),
                  block < blocks_per_group);
    }
  }
};

// A consumer thread's side: the scales of its two rows and of the two stripes.
class StepScales {
 public:
  template <typename G>
  MOE_INLINE void Advance(int step, int warp, const PipelineState<G>& state) {
    const bool fresh = step % kScalesPerWord == 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_[i] >>= 8, stripes_[i] >>= 8;
      LoadSharedWordIf(fresh, ScaleWord(state, warp * kWarpRows + i * 8 + Lane() / 4), rows_[i]);
      LoadSharedWordIf(fresh, ScaleWord(state, kTileM + i), stripes_[i]);
    }
  }

  MOE_INLINE float2 Of(int stripe) const {
    const float weights = Lowest(stripes_[stripe]);
    return {Lowest(rows_[0]) * weights, Lowest(rows_[1]) * weights};
  }

 private:
  MOE_INLINE static float Lowest(uint32_t word) { return fabsf(__uint_as_float(word << 23)); }

  uint32_t rows_[2] = {}, stripes_[kStripes] = {};
};

}  // namespace paddle_moe::sm90

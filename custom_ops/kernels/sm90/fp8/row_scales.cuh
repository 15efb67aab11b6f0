// The scales of a product of rows and weights. Every fourth step's stage brings a word for each of
// the tile's rows and for each of its two stripes, which holds their scales for four steps.
#pragma once

#include "kernels/sm90/fp8/consumer.cuh"
#include "kernels/sm90/loaders.cuh"

namespace paddle_moe::sm90 {

struct RowScales {
  static constexpr int kStageBytes = (kTileM + kStripes) * kScalesPerWord;

  Matrix<const uint8_t> rows, weights;
  int32_t blocks_per_group;  // Along the product's width.
  int32_t stripe_distance;   // In blocks.

  RowScales(const Fp8Matrix& input, const Fp8Matrix& weight_copy, int32_t width, int parts)
      : rows(input.scales, input.scale_pitch),
        weights(weight_copy.scales, weight_copy.scale_pitch),
        blocks_per_group(width / kFp8Block),
        stripe_distance(parts == 1 ? 1 : blocks_per_group / parts) {}

  MOE_INLINE static uint32_t Word(uint32_t staged, int word) {
    return staged + word * kScalesPerWord;
  }

  // `source` is the gathered row that this lane has looked up.
  template <bool kGathers>
  MOE_INLINE void Copy(const Work& work, int step, int warp, int32_t source, uint32_t to) const {
    if (step % kScalesPerWord != 0) return;
    const Tile& tile = work.tile;
    if constexpr (kGathers) {
      CpAsyncWord(Word(to, RowGatherer<true>::OwnRow(warp)), rows.At(source, step), source >= 0);
    } else {
#pragma unroll
      for (int first = 0; first < kTileM; first += kWarpSize) {
        const int row = first + Lane();
        CpAsyncWord(Word(to, row), rows.At(tile.row + row, step), row < tile.rows);
      }
    }
    if (warp == 0 && Lane() < kStripes) {
      const int block = tile.column / kFp8Block + Lane() * stripe_distance;
      CpAsyncWord(Word(to, kTileM + Lane()),
                  weights.At(tile.group * blocks_per_group + block, step),
                  block < blocks_per_group);
    }
  }

  struct Stripe {
    float rows[2];  // They include the weights' scale, which all the columns share.

    MOE_INLINE static float ByColumn(float sum, int /*index*/) { return sum; }
  };

  class Reader {
   public:
    MOE_INLINE void Advance(int step, int warp, uint32_t staged) {
      const bool fresh = step % kScalesPerWord == 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows_[i] >>= 8, stripes_[i] >>= 8;
        LoadSharedWordIf(fresh, Word(staged, warp * kWarpRows + i * 8 + Lane() / 4), rows_[i]);
        LoadSharedWordIf(fresh, Word(staged, kTileM + i), stripes_[i]);
      }
    }

    MOE_INLINE Stripe Of(int stripe, uint32_t /*staged*/) const {
      const float weights = Lowest(stripes_[stripe]);
      return {{Lowest(rows_[0]) * weights, Lowest(rows_[1]) * weights}};
    }

   private:
    MOE_INLINE static float Lowest(uint32_t word) { return fabsf(__uint_as_float(word << 23)); }

    uint32_t rows_[2] = {}, stripes_[kStripes] = {};
  };
};

}  // namespace paddle_moe::sm90

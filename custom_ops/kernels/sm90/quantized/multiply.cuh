// How a consumer warp expands its codes, and multiplies the rows by them.
#pragma once

#include "kernels/portable/mma.cuh"
#include "kernels/sm90/quantized/ring.cuh"

namespace paddle_moe::sm90::quantized {

// Where a consumer warp's strips lie in a stage.
struct StripPlace {
  int tile;
  int strip;

  MOE_INLINE StripPlace(int warp, int which, bool gated)
      : tile(gated ? warp / kTileStrips * kWarpStrips + which : warp / 2),
        strip(gated ? warp % kTileStrips : warp % 2 * kWarpStrips + which) {}
};

// A consumer warp's codes of one step. Transposed, its 32 columns are half of each stored strip.
template <typename T, WeightFormat kFormat, bool kTransposed>
class WarpCodes {
  using Strip = CodeStrip<T, kFormat>;

 public:
  MOE_INLINE void Read(const Stage<kFormat>& stage, int warp, bool gated) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const StripPlace place(warp, kTransposed ? 0 : i, gated);
      const uint32_t tile = stage.Codes(place.tile);
      const int strip = kTransposed ? i : place.strip, half = warp % 2;
      strips_[i].scales = LoadSharedWord(tile + Strip::ScalesOffset(strip));
      if constexpr (!kTransposed) {
#pragma unroll
        for (int j = 0; j < Strip::kVectors; ++j) {
          strips_[i].codes[j] = LoadShared(tile + Strip::VectorOffset(strip, j));
        }
      } else if constexpr (Strip::kVectors == 2) {
        strips_[i].codes[0] = LoadShared(tile + Strip::VectorOffset(strip, half));
      } else {
        const uint2 words =
            LoadSharedPair(tile + Strip::VectorOffset(strip, 0) + half * sizeof(uint2));
        strips_[i].codes[0] = {words.x, words.y};
        if constexpr (kFormat == WeightFormat::kMxfp4) strips_[i].scales >>= 8 * half;
      }
    }
  }

  MOE_INLINE uint4 Fragment(int which, int slice) const {
    if constexpr (kTransposed) {
      const uint4 stored = strips_[slice].Fragment(which);
      return {Movmatrix(stored.x), Movmatrix(stored.z), Movmatrix(stored.y), Movmatrix(stored.w)};
    } else {
      return strips_[which].Fragment(slice);
    }
  }

 private:
  static constexpr int kStrips = kTransposed ? kTileStrips : kWarpStrips;
  Strip strips_[kStrips];
};

template <typename T, bool kTransposed, int kRows, WeightFormat kFormat>
MOE_INLINE void Multiply(Sums& sums, Stage<kFormat>& stage, int steps, int warp, bool gated) {
  WarpCodes<T, kFormat, kTransposed> codes;
  const auto read_codes = [&] {
    WaitBarrier(stage.Full(), stage.phase);
    codes.Read(stage, warp, gated);
  };
  read_codes();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint4 left[kTileSlices * kWarpStrips];
#pragma unroll
    for (int i = 0; i < kTileSlices * kWarpStrips; ++i) {
      uint4& v = left[i] = codes.Fragment(i % kWarpStrips, i / kWarpStrips);
      asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
    }
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kTileSlices * kWarpStrips; ++i) {
      const int slice = i / kWarpStrips;
      RegisterWgmma<T, kRows>(sums[i % kWarpStrips], left[i], Descriptor<true>(stage.Rows(), slice),
                              step > 0 || slice > 0);
    }
    WgmmaCommit();
    const uint32_t in_use = stage.Empty();
    stage.Advance();
    if (step + 1 < steps) read_codes();
    WgmmaWait<0>();
    Arrive(in_use);
  }
  FenceAccumulators(sums[0]);
  FenceAccumulators(sums[1]);
}

template <typename T, bool kTransposed, WeightFormat kFormat>
MOE_INLINE void AddLowRank(Sums& sums, Stage<kFormat>& stage, int rank, int warp, bool gated) {
#pragma unroll 1
  for (int first = 0; first < rank; first += kMmaK, stage.Advance()) {
    WaitBarrier(stage.Full(), stage.phase);
    uint4 left[kWarpStrips];
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const StripPlace place(warp, i, gated);
      const int column = place.strip * kStripOutputs + Lane() / 8 % 2 * 8, depth = Lane() / 16 * 8;
      const int line = Lane() % 8;
      const int element =
          kTransposed ? (column + line) * kMmaK + depth : (depth + line) * kCodeTile + column;
      left[i] = portable::Ldmatrix<!kTransposed>(
          __cvta_shared_to_generic(stage.Codes(place.tile) + element * kElementBytes));
    }
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      RegisterWgmma<T, kMostRightRows>(sums[i], left[i], Descriptor<true>(stage.Rows(), 0), true);
    }
    WgmmaCommit();
    WgmmaWait<0>();
    FenceAccumulators(sums[0]);
    FenceAccumulators(sums[1]);
    Arrive(stage.Empty());
  }
}

}  // namespace paddle_moe::sm90::quantized

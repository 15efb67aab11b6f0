// How a warp of the streaming GEMM gets its weights, 64 inputs at a time. `Start` copies a step
// into a `Stage` of shared memory, from which `Read` gives the tensor cores' left operands.
#pragma once

#include "kernels/cuda/code_strip.cuh"
#include "kernels/cuda/swapped_product.cuh"
#include "kernels/portable/mma.cuh"

namespace paddle_moe::portable {

template <typename T, WeightFormat kFormat>
class CodeStream {
  using Strip = CodeStrip<T, kFormat>;
  static constexpr int kVectors = TileBytes(kFormat) / sizeof(uint4);

 public:
  static constexpr int kStrips = kTileStrips;
  static constexpr bool kIsPlain = false;
  static constexpr int kRowPower = Strip::kRowPower, kSumPower = Strip::kBareSumPower;

  struct Stage {
    uint4 vectors[kVectors];
  };

  __device__ CodeStream(const SwappedProduct<T>& product, int group, int column)
      : tiles_(reinterpret_cast<const uint4*>(
            product.weights.Matrices(product.input.width).Tiles(group, column / kCodeTile))) {}

  // Each copy takes whole cache lines, also where the tiles do not start on one.
  __device__ __forceinline__ void Start(int step, Stage& stage) const {
    constexpr int kLineVectors = 8;
    constexpr bool kIsSkewed = kVectors % kLineVectors != 0;
    const uint4* tile = tiles_ + step * kVectors;
    const int skew =
        kIsSkewed ? reinterpret_cast<uintptr_t>(tile) / sizeof(uint4) % kLineVectors : 0;
    const int first = Lane() - skew;
    static_assert(!kIsSkewed || kVectors % kWarpSize + kLineVectors <= kWarpSize);
#pragma unroll
    for (int i = 0; i < kVectors; i += kWarpSize) {
      if ((i > 0 || first >= 0) && (i + kWarpSize <= kVectors || first < kVectors - i)) {
        CopyVector(&stage.vectors[first + i], tile + first + i, true);
      }
    }
  }

  __device__ __forceinline__ static Strip Read(const Stage& stage, int strip) {
    const char* tile = reinterpret_cast<const char*>(stage.vectors);
    Strip read;
    read.scales = reinterpret_cast<const uint32_t*>(tile + Strip::ScalesOffset(0))[strip];
#pragma unroll
    for (int i = 0; i < Strip::kVectors; ++i) {
      read.codes[i] = *reinterpret_cast<const uint4*>(tile + Strip::VectorOffset(strip, i));
    }
    return read;
  }

 private:
  const uint4* tiles_;
};

template <typename T, int kNumStrips>
class PlainStream {
  static constexpr int kLanesPerRow = kNumStrips * kStripOutputs / kPackSize;

 public:
  static constexpr int kStrips = kNumStrips;
  static constexpr bool kIsPlain = true;
  static constexpr int kRowPower = 0, kSumPower = 0;

  struct Stage {
    T rows[kCodeTile][kStrips * kStripOutputs + kPackSize];  // Padded against bank conflicts.
  };

  struct Strip {
    const T* line;

    __device__ __forceinline__ uint4 Fragment(int slice) const {
      return Ldmatrix<true>(line + slice * kSliceDepth * sizeof(*Stage::rows) / sizeof(T));
    }
  };

  // Columns past the width repeat the last ones, and are not stored.
  __device__ PlainStream(const SwappedProduct<T>& product, int group, int column)
      : matrix_(product.weights.data, product.weights.width), depth_(product.input.width) {
    const int width = product.weights.width;
    matrix_.data += int64_t{group} * depth_ * width + min(column + Column(), width - kPackSize);
  }

  __device__ __forceinline__ void Start(int step, Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < kCodeTile * kLanesPerRow / kWarpSize; ++pass) {
      const int row = pass * (kWarpSize / kLanesPerRow) + Lane() / kLanesPerRow;
      const int input = step * kCodeTile + row;
      CopyVector(&stage.rows[row][Column()], matrix_.At(input, 0), input < depth_);
    }
  }

  __device__ __forceinline__ static Strip Read(const Stage& stage, int strip) {
    return {&stage.rows[Lane() / 16 * 8 + Lane() % 8][strip * kStripOutputs + Lane() / 8 % 2 * 8]};
  }

 private:
  __device__ static int Column() { return Lane() % kLanesPerRow * kPackSize; }

  Matrix<const T> matrix_;
  int32_t depth_;
};

}  // namespace paddle_moe::portable

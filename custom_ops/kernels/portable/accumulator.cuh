// A block's 128 x 128 product: each of four warps owns a 64 x 64 quarter, in four strips of 16
// rows. `Add<kStrips>` leaves out the later strips, for a tile with few rows.
#pragma once

#include "kernels/portable/mma.cuh"

namespace paddle_moe::portable {

__device__ __forceinline__ int WarpTileRow() { return threadIdx.x / kWarpSize / 2 * kWarpTile; }
__device__ __forceinline__ int WarpTileColumn() { return threadIdx.x / kWarpSize % 2 * kWarpTile; }

template <typename T, typename Left, typename Right>
class TensorCoreAccumulator {
 public:
  template <int kStrips>
  __device__ __forceinline__ void Add(const Left& left, const Right& right) {
#pragma unroll
    for (int depth = 0; depth < kTileK<T>; depth += kMmaK<T>) {
      uint4 a[kNumStrips], b[kNumStrips];
#pragma unroll
      for (int i = 0; i < kNumStrips; ++i) {
        if (i < kStrips)
          a[i] = LoadFragment<Side::kLeft>(left, WarpTileRow() + i * kStripRows, depth);
        b[i] = LoadFragment<Side::kRight>(right, WarpTileColumn() + i * kStripRows, depth);
      }
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
#pragma unroll
        for (int j = 0; j < kNumStrips; ++j) {
          Mma<T>(sums_[i][2 * j], a[i], {b[j].x, b[j].y});
          Mma<T>(sums_[i][2 * j + 1], a[i], {b[j].z, b[j].w});
        }
      }
    }
  }

  __device__ __forceinline__ void StoreStrip(int strip, float* to) const {
    to += Lane() / 4 * kStripStride + Lane() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kWarpTile / 8; ++j) {
      const float4 sums = sums_[strip][j];
      *reinterpret_cast<float2*>(to + 8 * j) = {sums.x, sums.y};
      *reinterpret_cast<float2*>(to + 8 * j + 8 * kStripStride) = {sums.z, sums.w};
    }
  }

 private:
  float4 sums_[kNumStrips][kWarpTile / 8] = {};
};

// Plain float32 arithmetic.
template <typename T, typename Left, typename Right>
class ScalarAccumulator {
 public:
  template <int kStrips>
  __device__ __forceinline__ void Add(const Left& left, const Right& right) {
#pragma unroll 4
    for (int depth = 0; depth < kTileK<T>; ++depth) {
      float b[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        b[j] = float(*right.At(WarpTileColumn() + Column(j), depth));
#pragma unroll
      for (int i = 0; i < kStrips * kRowsPerStrip; ++i) {
        const float a = float(*left.At(WarpTileRow() + Row(i), depth));
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums_[i][j] += a * b[j];
      }
    }
  }

  __device__ __forceinline__ void StoreStrip(int strip, float* to) const {
#pragma unroll
    for (int i = 0; i < kRowsPerStrip; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        to[Row(i) * kStripStride + Column(j)] = sums_[strip * kRowsPerStrip + i][j];
      }
    }
  }

 private:
  static constexpr int kRowLanes = 4, kColumnLanes = kWarpSize / kRowLanes;
  static constexpr int kRows = kWarpTile / kRowLanes, kColumns = kWarpTile / kColumnLanes;
  static constexpr int kRowsPerStrip = kRows / kNumStrips;

  // A lane takes runs of four where those are neighbours in memory, for wider loads.
  template <typename Operand, int kLanes>
  __device__ static int Spread(int lane, int i) {
    return Operand::kIsKMajor ? i * kLanes + lane : (i / 4 * kLanes + lane) * 4 + i % 4;
  }
  __device__ static int Row(int i) { return Spread<Left, kRowLanes>(Lane() / kColumnLanes, i); }
  __device__ static int Column(int j) {
    return Spread<Right, kColumnLanes>(Lane() % kColumnLanes, j);
  }

  float sums_[kRows][kColumns] = {};
};

template <typename T, typename Left, typename Right>
using Accumulator = std::conditional_t<kUsesTensorCores<T>, TensorCoreAccumulator<T, Left, Right>,
                                       ScalarAccumulator<T, Left, Right>>;

}  // namespace paddle_moe::portable

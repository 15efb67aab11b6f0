// A block's 128 x 128 product: each of four warps owns a 64 x 64 quarter, in four strips of 16
// rows.
#pragma once

#include <mma.h>

#include "kernels/portable/tile.cuh"

namespace paddle_moe::portable {

constexpr int kQuarter = 64;
constexpr int kStripRows = 16;
constexpr int kNumStrips = kQuarter / kStripRows;
constexpr int kStripStride = kTileSize + 4;

__device__ __forceinline__ int QuarterRow() { return threadIdx.x / kWarpSize / 2 * kQuarter; }
__device__ __forceinline__ int QuarterColumn() { return threadIdx.x / kWarpSize % 2 * kQuarter; }

template <typename T, typename Left, typename Right>
class TensorCoreAccumulator {
 public:
  __device__ TensorCoreAccumulator() {
#pragma unroll
    for (auto& strip : sums_) {
#pragma unroll
      for (auto& sum : strip) nvcuda::wmma::fill_fragment(sum, 0.0f);
    }
  }

  __device__ __forceinline__ void Add(const Left& left, const Right& right) {
    using namespace nvcuda::wmma;
    using LeftOrder = std::conditional_t<Left::kIsDeep, row_major, col_major>;
    using RightOrder = std::conditional_t<Right::kIsDeep, col_major, row_major>;
#pragma unroll
    for (int depth = 0; depth < kTileDepth<T>; depth += kSize) {
      fragment<matrix_a, kSize, kSize, kSize, T, LeftOrder> a[kNumStrips];
      fragment<matrix_b, kSize, kSize, kSize, T, RightOrder> b[kNumStrips];
#pragma unroll
      for (int i = 0; i < kNumStrips; ++i) {
        load_matrix_sync(a[i], left.At(QuarterRow() + i * kSize, depth), Left::kStride);
        load_matrix_sync(b[i], right.At(QuarterColumn() + i * kSize, depth), Right::kStride);
      }
#pragma unroll
      for (int i = 0; i < kNumStrips; ++i) {
#pragma unroll
        for (int j = 0; j < kNumStrips; ++j) mma_sync(sums_[i][j], a[i], b[j], sums_[i][j]);
      }
    }
  }

  __device__ __forceinline__ void StoreStrip(int strip, float* to) const {
#pragma unroll
    for (int j = 0; j < kNumStrips; ++j) {
      store_matrix_sync(to + j * kSize, sums_[strip][j], kStripStride, nvcuda::wmma::mem_row_major);
    }
  }

 private:
  static constexpr int kSize = kStripRows;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kSize, kSize, kSize, float> sums_[kNumStrips]
                                                                                     [kNumStrips];
};

// Plain float32 arithmetic. The tensor cores' TF32 would keep only 10 bits of each operand.
template <typename T, typename Left, typename Right>
class ScalarAccumulator {
 public:
  __device__ __forceinline__ void Add(const Left& left, const Right& right) {
#pragma unroll 4
    for (int depth = 0; depth < kTileDepth<T>; ++depth) {
      float b[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        b[j] = float(*right.At(QuarterColumn() + Column(j), depth));
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float a = float(*left.At(QuarterRow() + Row(i), depth));
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums_[i][j] += a * b[j];
      }
    }
  }

  __device__ __forceinline__ void StoreStrip(int strip, float* to) const {
    constexpr int kRowsPerStrip = kRows / kNumStrips;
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
  static constexpr int kRows = kQuarter / kRowLanes, kColumns = kQuarter / kColumnLanes;

  // A lane takes runs of four where those are neighbours in memory, for wider loads.
  template <typename Operand, int kLanes>
  __device__ static int Spread(int lane, int i) {
    return Operand::kIsDeep ? i * kLanes + lane : (i / 4 * kLanes + lane) * 4 + i % 4;
  }
  __device__ static int Row(int i) { return Spread<Left, kRowLanes>(Lane() / kColumnLanes, i); }
  __device__ static int Column(int j) {
    return Spread<Right, kColumnLanes>(Lane() % kColumnLanes, j);
  }

  float sums_[kRows][kColumns] = {};
};

template <typename T>
#if __CUDA_ARCH__ >= 800
constexpr bool kHasTensorCores = sizeof(T) == 2;
#else
constexpr bool kHasTensorCores = std::is_same_v<T, __half>;
#endif

template <typename T, typename Left, typename Right>
using Accumulator = std::conditional_t<kHasTensorCores<T>, TensorCoreAccumulator<T, Left, Right>,
                                       ScalarAccumulator<T, Left, Right>>;

}  // namespace paddle_moe::portable

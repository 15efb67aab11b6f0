// A block's 128 x 128 product: each of four warps owns a 64 x 64 quarter, in four strips of 16
// rows.
#pragma once

#include "kernels/portable/tile.cuh"

namespace paddle_moe::portable {

constexpr int kQuarter = 64;
constexpr int kStripRows = 16;
constexpr int kNumStrips = kQuarter / kStripRows;
constexpr int kStripStride = kTileSize + 4;

__device__ __forceinline__ int QuarterRow() { return threadIdx.x / kWarpSize / 2 * kQuarter; }
__device__ __forceinline__ int QuarterColumn() { return threadIdx.x / kWarpSize % 2 * kQuarter; }

// A 16 x 16 block, as four 8 x 8 matrices: both halves of `outer` at the first depth, then the
// next.
template <typename Operand>
__device__ __forceinline__ uint4 LoadBlock(const Operand& operand, int outer, int depth) {
  const int row = Lane() % 8;
  outer += Lane() / 8 % 2 * 8 + (Operand::kIsDeep ? row : 0);
  depth += Lane() / 16 * 8 + (Operand::kIsDeep ? 0 : row);
  const uint32_t from = __cvta_generic_to_shared(operand.At(outer, depth));
  uint4 block;
#define MOE_LDMATRIX(suffix)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(block.x), "=r"(block.y), "=r"(block.z), "=r"(block.w)                 \
               : "r"(from)                                                                  \
               : "memory")
  if constexpr (Operand::kIsDeep) {
    MOE_LDMATRIX("");
  } else {
    MOE_LDMATRIX(".trans");
  }
#undef MOE_LDMATRIX
  return block;
}

// sums[16, 8] += a[16, 16] @ b[16, 8]
template <typename T>
__device__ __forceinline__ void Mma(float4& sums, uint4 a, uint2 b) {
#define MOE_MMA(shape, type, operands, ...)                                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " operands \
      ", {%0, %1, %2, %3};"                                                                      \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                   \
      : __VA_ARGS__)
#define MOE_MMA_16(type)                                                                          \
  MOE_MMA("m16n8k16", type, "{%4, %5, %6, %7}, {%8, %9}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), \
          "r"(b.x), "r"(b.y))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    MOE_MMA_16("f16");
  } else {
    MOE_MMA_16("bf16");
  }
#else
  MOE_MMA("m16n8k8", "f16", "{%4, %5}, {%6}", "r"(a.x), "r"(a.y), "r"(b.x));
  MOE_MMA("m16n8k8", "f16", "{%4, %5}, {%6}", "r"(a.z), "r"(a.w), "r"(b.y));
#endif
#undef MOE_MMA_16
#undef MOE_MMA
}

template <typename T, typename Left, typename Right>
class TensorCoreAccumulator {
 public:
  __device__ __forceinline__ void Add(const Left& left, const Right& right) {
#pragma unroll
    for (int depth = 0; depth < kTileDepth<T>; depth += kStripRows) {
      uint4 a[kNumStrips], b[kNumStrips];
#pragma unroll
      for (int i = 0; i < kNumStrips; ++i) {
        a[i] = LoadBlock(left, QuarterRow() + i * kStripRows, depth);
        b[i] = LoadBlock(right, QuarterColumn() + i * kStripRows, depth);
      }
#pragma unroll
      for (int i = 0; i < kNumStrips; ++i) {
#pragma unroll
        for (int j = 0; j < kNumStrips; ++j) {
          Mma<T>(sums_[i][2 * j], a[i], {b[j].x, b[j].z});
          Mma<T>(sums_[i][2 * j + 1], a[i], {b[j].y, b[j].w});
        }
      }
    }
  }

  __device__ __forceinline__ void StoreStrip(int strip, float* to) const {
    to += Lane() / 4 * kStripStride + Lane() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kQuarter / 8; ++j) {
      const float4 sums = sums_[strip][j];
      *reinterpret_cast<float2*>(to + 8 * j) = {sums.x, sums.y};
      *reinterpret_cast<float2*>(to + 8 * j + 8 * kStripStride) = {sums.z, sums.w};
    }
  }

 private:
  float4 sums_[kNumStrips][kQuarter / 8] = {};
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

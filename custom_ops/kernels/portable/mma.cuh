// The tensor core instructions that every GPU from sm_75 on has, for one warp.
#pragma once

#include "kernels/portable/tile.cuh"

namespace paddle_moe::portable {

// Four 8 x 8 matrices of shared memory; lane i gives the address of row i.
template <bool kTransposed>
__device__ __forceinline__ uint4 Ldmatrix(const void* line) {
  const uint32_t from = __cvta_generic_to_shared(line);
  uint4 block;
#define MOE_LDMATRIX(suffix)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(block.x), "=r"(block.y), "=r"(block.z), "=r"(block.w)                 \
               : "r"(from)                                                                  \
               : "memory")
  if constexpr (kTransposed) {
    MOE_LDMATRIX(".trans");
  } else {
    MOE_LDMATRIX("");
  }
#undef MOE_LDMATRIX
  return block;
}

enum class Side { kLeft, kRight };

// 16 of `outer` by kMmaK, in quarters. They come in the order of Mma's operands, which must lie
// in neighbouring registers: any other order costs more moves than there are products.
template <Side kSide, typename T, bool kKMajor>
__device__ __forceinline__ uint4 LoadFragment(const OperandTile<T, kKMajor>& tile, int outer,
                                              int depth) {
  const auto outer_of = [&](int quarter) {
    return outer + (kSide == Side::kLeft ? quarter % 2 : quarter / 2) * 8;
  };
  const auto depth_of = [&](int quarter) {
    return depth + (kSide == Side::kLeft ? quarter / 2 : quarter % 2) * (kMmaK<T> / 2);
  };
  if constexpr (std::is_same_v<T, float>) {
    const auto at = [&](int quarter) {
      return __float_as_uint(
          *tile.At(outer_of(quarter) + Lane() / 4, depth_of(quarter) + Lane() % 4));
    };
    return {at(0), at(1), at(2), at(3)};
  }
  const int quarter = Lane() / 8, row = Lane() % 8;
  const T* line =
      tile.At(outer_of(quarter) + (kKMajor ? row : 0), depth_of(quarter) + (kKMajor ? 0 : row));
  return Ldmatrix<!kKMajor>(line);
}

#define MOE_MMA(sums, shape, type, operands, ...)                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " operands \
      ", {%0, %1, %2, %3};"                                                                      \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                   \
      : __VA_ARGS__)
#define MOE_WHOLE_MMA(sums, shape, type, a, b)                                                     \
  MOE_MMA(sums, shape, type, "{%4, %5, %6, %7}, {%8, %9}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), \
          "r"(b.x), "r"(b.y))

// A float32 as two TF32 numbers, which together keep 22 of its 24 bits.
__device__ __forceinline__ uint32_t High(uint32_t bits) { return (bits + 0x1000) & 0xffffe000; }
__device__ __forceinline__ uint32_t Low(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(High(bits)));
}

// sums[16, 8] += a[16, kMmaK] @ b[kMmaK, 8]
template <typename T>
__device__ __forceinline__ void Mma(float4& sums, uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    MOE_WHOLE_MMA(sums, "m16n8k16", "f16", a, b);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    MOE_WHOLE_MMA(sums, "m16n8k16", "bf16", a, b);
  } else {
    const uint4 a_high{High(a.x), High(a.y), High(a.z), High(a.w)};
    const uint4 a_low{Low(a.x), Low(a.y), Low(a.z), Low(a.w)};
    const uint2 b_high{High(b.x), High(b.y)}, b_low{Low(b.x), Low(b.y)};
    // Tensor cores round toward zero, which would add up along the reduction; plain adds do not.
    float4 part = {};
    MOE_WHOLE_MMA(part, "m16n8k8", "tf32", a_low, b_high);
    MOE_WHOLE_MMA(part, "m16n8k8", "tf32", a_high, b_low);
    MOE_WHOLE_MMA(part, "m16n8k8", "tf32", a_high, b_high);
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
#else
  MOE_MMA(sums, "m16n8k8", "f16", "{%4, %5}, {%6}", "r"(a.x), "r"(a.y), "r"(b.x));
  MOE_MMA(sums, "m16n8k8", "f16", "{%4, %5}, {%6}", "r"(a.z), "r"(a.w), "r"(b.y));
#endif
}

#undef MOE_WHOLE_MMA
#undef MOE_MMA

// Three TF32 products outrun plain float32 only on the data-centre chips.
template <typename T>
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr bool kUsesTensorCores = true;
#elif __CUDA_ARCH__ >= 800
constexpr bool kUsesTensorCores = sizeof(T) == 2;
#else
constexpr bool kUsesTensorCores = std::is_same_v<T, __half>;
#endif

}  // namespace paddle_moe::portable

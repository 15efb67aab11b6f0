// Eight neighbouring elements of a row: the unit in which threads read, compute and write.
#pragma once

#include <type_traits>

#include "kernels/cuda/launch.cuh"

namespace paddle_moe::cuda {

constexpr int kPackSize = 8;

template <typename T>
struct Pack {
  static constexpr int kNumVectors = kPackSize * sizeof(T) / sizeof(uint4);
  static_assert(kPackSize * sizeof(T) % sizeof(uint4) == 0, "a pack is whole 16-byte vectors");
  uint4 vectors[kNumVectors];

  __device__ T* elements() { return reinterpret_cast<T*>(vectors); }
  __device__ const T* elements() const { return reinterpret_cast<const T*>(vectors); }
};

struct Floats {
  float at[kPackSize];
};

// Two floats as a pair of 16-bit numbers, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t RoundPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
__device__ __forceinline__ Pack<T> Round(const Floats& floats) {
  Pack<T> pack;
  auto* words = reinterpret_cast<uint32_t*>(pack.vectors);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(floats.at[i]);
    } else if (i % 2 == 0) {
      words[i / 2] = RoundPair<T>(floats.at[i], floats.at[i + 1]);
    }
  }
  return pack;
}

template <typename T>
__device__ __forceinline__ Floats Widen(const Pack<T>& pack) {
  Floats floats;
  const auto* words = reinterpret_cast<const uint32_t*>(pack.vectors);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      floats.at[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      floats.at[i] = __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
    } else {
      floats.at[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
  }
  return floats;
}

template <typename T>
__device__ __forceinline__ Pack<T> Add(Pack<T> sum, const Pack<T>& other) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    auto* pairs = reinterpret_cast<Pair*>(sum.vectors);
#pragma unroll
    for (int i = 0; i < kPackSize / 2; ++i) {
      pairs[i] = __hadd2(pairs[i], reinterpret_cast<const Pair*>(other.vectors)[i]);
    }
    return sum;
  }
#endif
  Floats floats = Widen(sum);
  const Floats others = Widen(other);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) floats.at[i] += others.at[i];
  return Round<T>(floats);
}

// Predicated by hand: the compiler would branch around each access and its address arithmetic.
__device__ __forceinline__ uint4 LoadVectorIf(bool wanted, const uint4* from) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(from), "r"(int{wanted}));
  return v;
}

__device__ __forceinline__ void StoreVectorIf(bool wanted, uint4* to, uint4 v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(
          v.x),
      "r"(v.y), "r"(v.z), "r"(v.w), "l"(to), "r"(int{wanted}));
}

// How much of a pack of global memory lies inside its matrix. The rest reads as zero and is not
// written. With `kAligned`, every width is a multiple of the pack's, so it is wholly in or out.
template <bool kAligned>
struct Extent {
  int count;  // May be negative, or more than a pack.

  __device__ __forceinline__ Extent If(bool wanted) const { return {wanted ? count : 0}; }

  template <typename T>
  __device__ __forceinline__ Pack<T> Load(const T* from) const {
    Pack<T> pack = {};
    if (IsVectors(from)) {
#pragma unroll
      for (int i = 0; i < pack.kNumVectors; ++i) {
        pack.vectors[i] = LoadVectorIf(count > 0, reinterpret_cast<const uint4*>(from) + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (i < count) pack.elements()[i] = from[i];
      }
    }
    return pack;
  }

  template <typename T>
  __device__ __forceinline__ void Store(T* to, const Pack<T>& pack) const {
    if (IsVectors(to)) {
#pragma unroll
      for (int i = 0; i < pack.kNumVectors; ++i) {
        StoreVectorIf(count > 0, reinterpret_cast<uint4*>(to) + i, pack.vectors[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (i < count) to[i] = pack.elements()[i];
      }
    }
  }

  __device__ __forceinline__ bool IsVectors(const void* address) const {
    return kAligned || count <= 0 ||
           (count >= kPackSize && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0);
  }
};

// A row-major matrix in global memory. Unsigned 32-bit factors make an address two instructions.
template <typename T>
struct Matrix {
  T* data = nullptr;
  uint32_t row_bytes = 0;

  Matrix() = default;
  MOE_HOST_DEVICE Matrix(std::conditional_t<std::is_const_v<T>, const void*, void*> start,
                         int32_t width)
      : data(static_cast<T*>(start)), row_bytes(width * sizeof(T)) {}

  __device__ __forceinline__ T* At(uint32_t row, uint32_t column) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data + column) +
                                uint64_t{row} * row_bytes);
  }
};

// Calls `body` with std::true_type if rows of this width hold whole packs, else std::false_type.
template <typename Body>
void WithAlignment(int32_t width, Body body) {
  width % kPackSize == 0 ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace paddle_moe::cuda

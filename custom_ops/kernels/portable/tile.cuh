// An operand's tile in shared memory, and how a block fills it.
#pragma once

#include "kernels/portable/config.cuh"

namespace paddle_moe::portable {

__device__ __forceinline__ void CpAsyncCommit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
__device__ __forceinline__ void CpAsyncWait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// 16 bytes into shared memory, or zeros.
__device__ __forceinline__ void CopyVector(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

template <typename T>
__device__ __noinline__ void CopyElements(T* to, const T* from, int count) {
#pragma unroll
  for (int i = 0; i < int{sizeof(uint4) / sizeof(T)}; ++i) to[i] = i < count ? from[i] : T(0.0f);
}

// A tile keeps the layout that its operand has in memory. It is K-major if the reduction runs along
// its rows, and otherwise MN-major.
template <typename T, bool kKMajor>
struct OperandTile {
  static constexpr bool kIsKMajor = kKMajor;
  static constexpr int kVector = sizeof(uint4) / sizeof(T);
  static constexpr int kRows = kKMajor ? kTileSize : kTileK<T>;
  static constexpr int kColumns = kKMajor ? kTileK<T> : kTileSize;
  static constexpr int kPadding = kKMajor ? kVector : 8;  // It avoids bank conflicts.
  static constexpr int kStride = kColumns + kPadding;
  static constexpr int kLanesPerRow = kColumns / kVector;
  static constexpr int kPasses = kRows * kLanesPerRow / kThreads;
  static_assert(kThreads % kLanesPerRow == 0, "a thread keeps its column in every pass");
  static_assert(kRows * kLanesPerRow % kThreads == 0, "the passes cover the tile exactly");
  static_assert(kStride % kVector == 0, "cp.async and ldmatrix need rows aligned to 16 bytes");

  alignas(32) T data[kRows * kStride];

  static int BytesIn(Pipeline pipeline) {
    const int depth = pipeline.depth_bytes / sizeof(T);
    return sizeof(T) * (kKMajor ? kTileSize * (depth + kPadding) : depth * (kTileSize + kPadding));
  }

  __device__ const T* At(int outer, int depth) const {
    return data + (kKMajor ? outer * kStride + depth : depth * kStride + outer);
  }

  // Where this thread's vector of each pass lies.
  __device__ static int Row(int pass) { return (pass * kThreads + threadIdx.x) / kLanesPerRow; }
  __device__ static int Column() { return threadIdx.x % kLanesPerRow * kVector; }

  // Copies up to a vector from each of the matrix's `rows` and pads it with zeros. Row -1 is zero.
  // `aligned` promises that a vector is wholly inside or outside, and on a 16-byte boundary.
  __device__ void Fill(const T* matrix, uint32_t stride, const int32_t (&rows)[kPasses], int count,
                       bool aligned) {
    const auto for_each_pass = [&](auto copy) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy(data + Row(pass) * kStride + Column(),
             matrix + uint64_t{static_cast<uint32_t>(rows[pass])} * stride,
             rows[pass] < 0 ? 0 : count);
      }
    };
    if (!aligned)
      return for_each_pass([](T* to, const T* from, int n) { CopyElements(to, from, n); });
    for_each_pass([](T* to, const T* from, int n) { CopyVector(to, from, n > 0); });
  }
};

}  // namespace paddle_moe::portable

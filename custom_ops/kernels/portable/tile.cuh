// An operand's tile in shared memory, and how a block fills it.
#pragma once

#include "kernels/cuda/pack.cuh"

namespace paddle_moe::portable {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kTileSize = 128;  // Of the output, both ways.

// The steps of a product that are in shared memory at once. Hopper has room for deeper ones, and so
// meets fewer barriers; sm_75 has only 64 KiB.
struct Pipeline {
  int stages;
  int depth_bytes;

  MOE_HOST_DEVICE static constexpr Pipeline For(int major_version) {
    return major_version == 9 ? Pipeline{3, 128} : Pipeline{major_version < 8 ? 3 : 4, 64};
  }
};

#ifdef __CUDA_ARCH__
constexpr Pipeline kPipeline = Pipeline::For(__CUDA_ARCH__ / 100);
#else
constexpr Pipeline kPipeline = Pipeline::For(0);  // The host asks at run time.
#endif
constexpr int kStages = kPipeline.stages;

template <typename T>
constexpr int kTileDepth = kPipeline.depth_bytes / sizeof(T);

__device__ __forceinline__ void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

template <typename T>
__device__ __noinline__ void CopyElements(T* to, const T* from, int count) {
#pragma unroll
  for (int i = 0; i < int{sizeof(uint4) / sizeof(T)}; ++i) to[i] = i < count ? from[i] : T(0.0f);
}

// `kDeep` tiles have the reduction along their rows, as in memory; the others have it across.
template <typename T, bool kDeep>
struct Tile {
  static constexpr bool kIsDeep = kDeep;
  static constexpr int kVector = sizeof(uint4) / sizeof(T);
  static constexpr int kRows = kDeep ? kTileSize : kTileDepth<T>;
  static constexpr int kColumns = kDeep ? kTileDepth<T> : kTileSize;
  static constexpr int kPadding = kDeep ? kVector : 8;  // It avoids bank conflicts.
  static constexpr int kStride = kColumns + kPadding;
  static constexpr int kLanesPerRow = kColumns / kVector;
  static constexpr int kPasses = kRows * kLanesPerRow / kThreads;

  alignas(32) T data[kRows * kStride];

  static int BytesIn(Pipeline pipeline) {
    const int depth = pipeline.depth_bytes / sizeof(T);
    return sizeof(T) * (kDeep ? kTileSize * (depth + kPadding) : depth * (kTileSize + kPadding));
  }

  __device__ const T* At(int outer, int depth) const {
    return data + (kDeep ? outer * kStride + depth : depth * kStride + outer);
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
    for_each_pass([](T* to, const T* from, int n) {
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                       static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                   "l"(from), "r"(n > 0 ? 16 : 0)
                   : "memory");
#else
      *reinterpret_cast<uint4*>(to) = n > 0 ? *reinterpret_cast<const uint4*>(from) : uint4{};
#endif
    });
  }
};

}  // namespace paddle_moe::portable

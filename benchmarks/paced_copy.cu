#include <cuda_runtime.h>

#include <stdexcept>

#include "paced_copy.h"

namespace {

constexpr int kBlocks = 16, kThreads = 512, kSharedBytes = 48 * 1024;
constexpr int kVectorsPerThread = 8;
constexpr int64_t kPieceBytes = kThreads * kVectorsPerThread * sizeof(uint4);

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ void CopyPiece(const char* from, char* to, int bytes) {
  if ((reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | bytes) % 16 != 0) {
    for (int at = threadIdx.x; at < bytes; at += kThreads) to[at] = from[at];
    return;
  }
  uint4 vectors[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (at * 16 < bytes) vectors[i] = reinterpret_cast<const uint4*>(from)[at];
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (at * 16 < bytes) reinterpret_cast<uint4*>(to)[at] = vectors[i];
  }
}

// The blocks take pieces in turn. None goes on before the link could have carried its piece.
__global__ void __launch_bounds__(kThreads) Copy(const __grid_constant__ PacedCopies all) {
  const uint64_t start = Nanoseconds();
  int64_t carried = 0;
  int piece = 0;
  for (int i = 0; i < all.count; ++i) {
    const auto [from, to, bytes] = all.copies[i];
    const int first = (blockIdx.x + kBlocks - piece % kBlocks) % kBlocks;
    for (int64_t at = first * kPieceBytes; at < bytes; at += kBlocks * kPieceBytes) {
      const int size = min(kPieceBytes, bytes - at);
      CopyPiece(static_cast<const char*>(from) + at, static_cast<char*>(to) + at, size);
      const uint64_t due = start + uint64_t((carried + at + size) / all.bytes_per_nanosecond);
      while (threadIdx.x == 0 && Nanoseconds() < due) __nanosleep(100);
      __syncthreads();
    }
    carried += bytes, piece += (bytes + kPieceBytes - 1) / kPieceBytes;
  }
}

}  // namespace

void Start(const PacedCopies& copies, void* stream) {
  Copy<<<kBlocks, kThreads, kSharedBytes, static_cast<cudaStream_t>(stream)>>>(copies);
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

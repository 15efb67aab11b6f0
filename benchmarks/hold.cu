// Holds multiprocessors from a stream of its own, as NCCL's kernels do.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace {

constexpr int kMaxBlocks = 256, kThreads = 512, kSharedBytes = 48 * 1024;
constexpr uint64_t kLimitNanoseconds = 5'000'000'000;

// In host memory that the device can see.
struct Flags {
  volatile bool released;
  volatile bool running[kMaxBlocks];
};

Flags* flags;
cudaStream_t stream;

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void __launch_bounds__(kThreads) Wait(Flags* flags) {
  if (threadIdx.x == 0) {
    flags->running[blockIdx.x] = true;
    __threadfence_system();
    const uint64_t start = Nanoseconds();
    while (!flags->released && Nanoseconds() - start < kLimitNanoseconds) __nanosleep(100'000);
  }
  __syncthreads();
}

}  // namespace

// Returns once all blocks run, with 0 or a CUDA error.
extern "C" int Hold(int blocks) {
  if (!flags) {
    if (const cudaError_t error = cudaHostAlloc(&flags, sizeof(Flags), cudaHostAllocMapped)) {
      return error;
    }
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  }
  flags->released = false;
  std::fill_n(flags->running, blocks, false);
  Wait<<<blocks, kThreads, kSharedBytes, stream>>>(flags);
  if (const cudaError_t error = cudaGetLastError()) return error;
  while (std::count(flags->running, flags->running + blocks, false) > 0) {
  }
  return cudaSuccess;
}

// Returns whether the blocks ran until now.
extern "C" int Release() {
  const bool held = cudaStreamQuery(stream) == cudaErrorNotReady;
  flags->released = true;
  cudaStreamSynchronize(stream);
  return held;
}

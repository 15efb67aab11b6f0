// Starting kernels, and choosing their element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/task.h"

namespace paddle_moe::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

inline void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so the next launch need not trip over it.
  throw std::runtime_error(std::string("paddle_moe: CUDA error: ") + cudaGetErrorString(status));
}

inline int CurrentDevice() {
  int device;
  Check(cudaGetDevice(&device));
  return device;
}

// Every launch asks, so the last answer is kept.
template <cudaDeviceAttr kAttribute>
int Attribute(int device = CurrentDevice()) {
  thread_local int asked_of = -1, value;
  if (device != asked_of) Check(cudaDeviceGetAttribute(&value, kAttribute, device));
  asked_of = device;
  return value;
}

inline int NumMultiprocessors() { return Attribute<cudaDevAttrMultiProcessorCount>(); }

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// From Hopper on, kernels use programmatic dependent launch (PDL): each starts while the one before
// it still runs. This lets the next kernel start, then waits until the earlier ones have finished.
// Every kernel must call it before it touches global memory.
__device__ __forceinline__ void PdlTriggerThenWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

// The other order. The next kernel starts only after all the earlier ones have finished, so it may
// read their results before its own wait.
__device__ __forceinline__ void PdlWaitThenTrigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The two halves alone, for a kernel that has work to do between them.
__device__ __forceinline__ void PdlTrigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void PdlWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A kernel always asks for the same amount on one device, so the driver is told only once.
inline void AllowSharedBytes(const void* kernel, int bytes) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  const std::pair key{kernel, CurrentDevice()};
  if (allowed.count(key)) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed.insert(key);
}

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), Grid grid, const Gpu& gpu, const Arguments&... args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (grid.shared_bytes > 0)
    AllowSharedBytes(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(gpu.stream);
  config.attrs = attributes;
  const bool uses_pdl = Attribute<cudaDevAttrComputeCapabilityMajor>() >= 9;
  config.numAttrs = grid.cluster_size > 1 ? 2 : uses_pdl;
  Check(cudaLaunchKernelEx(&config, kernel, args...));
}

// Blocks of 256 threads, enough for `count` items of `lanes` threads each.
inline Grid Cover(int64_t count, int lanes = 1) {
  constexpr int kThreads = 256;
  return {dim3(CeilDiv(count * lanes, kThreads)), kThreads};
}

__device__ __forceinline__ int64_t ThreadIndex() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <typename Task>
__global__ void ForEachItem(Task task) {
  PdlTriggerThenWait();
  if (ThreadIndex() < task.size) task(ThreadIndex());
}

// For a task that is a function of one index.
template <typename Task>
void RunItems(const Task& task, const Gpu& gpu) {
  Launch(ForEachItem<Task>, Cover(task.size), gpu, task);
}

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// The sum over each run of `kLanes` lanes, in every one of them. The whole warp must call it.
template <int kLanes = kWarpSize, typename Value>
__device__ __forceinline__ Value LaneSum(Value value) {
  static_assert(kWarpSize % kLanes == 0);
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Calls `body` with a value of the C++ type that `dtype` stands for.
template <typename Body>
void WithElement(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16: return body(__half{});
    case DType::kBfloat16: return body(__nv_bfloat16{});
    case DType::kFloat32: return body(float{});
    default: throw std::logic_error("the GPU kernels take float16, bfloat16 and float32");
  }
}

}  // namespace paddle_moe::cuda

#include "bindings/cuda/gpu_scope.h"

#define PADDLE_WITH_CUDA
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "paddle/phi/api/include/tensor.h"

namespace paddle_moe {

GpuScope::GpuScope(int device) : device_(device) {
  cudaError_t status = cudaGetDevice(&previous_);
  // A thread's first call also gives it a context, which the driver's own functions need.
  thread_local bool has_context = false;
  if (status == cudaSuccess && (previous_ != device || !has_context)) {
    status = cudaSetDevice(device);
    has_context = status == cudaSuccess;
  }
  if (status == cudaSuccess) return;
  throw std::runtime_error("paddle_moe cannot use GPU " + std::to_string(device) + ": " +
                           cudaGetErrorString(status));
}

GpuScope::~GpuScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void* GpuScope::Stream(const paddle::Tensor& on_device) const { return on_device.stream(); }

}  // namespace paddle_moe

// Paddle's stream on one GPU. This alone is compiled as CUDA-aware Paddle code: for the other
// bindings, Paddle's headers would then want those of cuBLAS, cuDNN and NCCL.
#pragma once

namespace paddle {
class Tensor;
}

namespace paddle_moe {

// Makes a GPU the current one for as long as it lives.
class GpuScope {
 public:
  explicit GpuScope(int device);
  GpuScope(const GpuScope&) = delete;
  ~GpuScope();

  void* Stream(const paddle::Tensor& on_device) const;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace paddle_moe

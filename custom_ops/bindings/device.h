// The bridge from Paddle's tensors to the kernels' pointers.
#pragma once

#include <numeric>
#include <optional>
#include <utility>

#include "bindings/checks.h"
#include "bindings/compat.h"
#include "bindings/cuda/gpu_scope.h"
#include "kernels/memory.h"
#include "kernels/reduce.h"
#include "kernels/routing.h"
#include "kernels/task.h"

namespace paddle_moe {

// Null for a tensor that is missing or has no elements.
template <typename T = void>
T* Data(const Tensor& tensor) {
  if (!tensor.initialized() || tensor.numel() == 0) return nullptr;
  return static_cast<T*>(const_cast<void*>(tensor.data()));
}

inline Integers AsIntegers(const Tensor& tensor) {
  return {Data(tensor), tensor.dtype() == DataType::INT64};
}

inline Reals AsReals(const Tensor& tensor) {
  return {Data(tensor), IsPresent(tensor) && tensor.dtype() == DataType::FLOAT64};
}

inline Slots AsSlots(const Tensor& ids, int64_t num_experts) {
  return {AsIntegers(ids), static_cast<int32_t>(ids.numel()), static_cast<int32_t>(num_experts)};
}

using Numbers = std::vector<int64_t>;

// Stays on the host, whatever the operator's device.
inline Tensor HostTensor(const Numbers& numbers) {
  const Shape shape{static_cast<int64_t>(numbers.size())};
  const Tensor tensor = Allocate(shape, DataType::INT64, phi::CPUPlace());
  std::copy(numbers.begin(), numbers.end(), Data<int64_t>(tensor));
  return tensor;
}

inline int64_t Total(const Numbers& numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), int64_t{0});
}

inline int64_t Bytes(const Tensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }

// Rounded up, so that what follows in the same tensor is aligned as a tensor of its own would be.
inline int64_t Aligned(int64_t bytes) { return CeilDiv(bytes, int64_t{256}) * 256; }

inline int64_t RowBytes(const Tensor& rows) {
  return rows.shape().back() * phi::SizeOf(rows.dtype());
}

// Pinned memory, as a DataLoader yields, is on no device. Nor is an empty tensor that `recompute`
// has kept.
inline bool IsOnDevice(const Tensor& tensor) {
  return !tensor.is_gpu_pinned() && tensor.place().GetType() != phi::AllocationType::UNDEFINED;
}

inline paddle::Place PlaceFor(const Tensor& first, const Tensor* second) {
  if (IsOnDevice(first)) return first.place();
  if (second && IsOnDevice(*second)) return second->place();
  if (first.is_gpu_pinned()) return paddle::DefaultGPUPlace();
  return paddle::CPUPlace();
}

// Where one call of an operator runs: with its first input if that is on a device, else its second.
class Device {
 public:
  Device(const char* name, const Tensor& first,
         [[maybe_unused]] GemmBackend backend = GemmBackend::kAuto, const Tensor* second = nullptr)
      : name_(name) {
    Require(IsPresent(first), name, " holds no data");
    place_ = PlaceFor(first, second);
    if (IsCpu()) return;
    Require(place_.GetType() == phi::AllocationType::GPU, name,
            " must be on a CPU or a CUDA GPU, got ", place_);
#ifdef PADDLE_MOE_WITH_CUDA
    scope_.emplace(place_.GetDeviceId());
    gpu_ = {scope_->Stream(first), backend, [this](size_t bytes) { return Scratch(bytes); }};
#else
    Require(false, name, " is on a GPU, but paddle_moe was built without CUDA");
#endif
  }

  Device(const Device&) = delete;  // The scratch allocator points back at it.

  // An input as the kernels need it. Only pinned memory and a misaligned view are ever copied.
  Tensor Input(const char* name, const Tensor& tensor) const {
    if (IsUsable(name, tensor)) return tensor;
    const Tensor copy = Empty(tensor.shape(), tensor.dtype());
    Launch(CopyBytes{Data(tensor), Data(copy), Bytes(tensor)});
    if (tensor.is_gpu_pinned()) Launch(WaitForDevice{});  // Its owner may then reuse it.
    return copy;
  }

  // Likewise, just its data. That lasts as long as the tensor and this object do.
  template <typename T = void>
  T* Read(const char* name, const Tensor& tensor) const {
    return Data<T>(IsUsable(name, tensor) ? tensor : copies_.emplace_back(Input(name, tensor)));
  }

  template <typename T = void>
  T* Read(const char* name, const Tensor* tensor) const {
    return tensor ? Read<T>(name, *tensor) : nullptr;
  }

  Tensor Empty(const Shape& shape, DataType dtype) const { return Allocate(shape, dtype, place_); }

  // Room for two arrays in one tensor, since an allocation costs the host as much as a launch.
  struct Pair {
    Tensor room;
    char *first, *second;
  };
  Pair EmptyPair(int64_t first_bytes, int64_t second_bytes) const {
    const Tensor room = Empty({Aligned(first_bytes) + second_bytes}, DataType::UINT8);
    return {room, Data<char>(room), Data<char>(room) + Aligned(first_bytes)};
  }

  // Spares an allocation: one kernel may take this as scratch memory, before it is first written.
  void OfferAsScratch(const Tensor& unwritten) const {
    offered_ = Data(unwritten), offered_bytes_ = Bytes(unwritten);
  }

  Tensor Zeros(const Shape& shape, DataType dtype) const {
    const Tensor zeros = Empty(shape, dtype);
    if (zeros.numel() > 0) Launch(ZeroBytes{Data(zeros), Bytes(zeros)});
    return zeros;
  }

  // These go through the operator's stream. Paddle's blocking copies use the legacy stream, which
  // does not wait for that one under `stream_guard`, and otherwise waits for NCCL's as well.
  template <typename T>
  Tensor Upload(const std::vector<T>& values) const {
    const Tensor tensor = Empty({static_cast<int64_t>(values.size() * sizeof(T))}, DataType::UINT8);
    Launch(CopyBytes{values.data(), Data(tensor), tensor.numel()});
    return tensor;
  }

  template <typename T>
  std::vector<T> Download(const Tensor& tensor) const {
    std::vector<T> values(Bytes(tensor) / sizeof(T));
    Launch(CopyBytes{Data(tensor), values.data(), Bytes(tensor)});
    Launch(WaitForDevice{});
    return values;
  }

  // Paddle insists on every output, so one that is not needed is there but has no elements.
  Tensor EmptyIf(bool needed, const Shape& shape, DataType dtype) const {
    return Empty(needed ? shape : Shape(std::max<size_t>(shape.size(), 1), 0), dtype);
  }

  // The kernels' name for a layer's type, if this device computes in it.
  DType LayerType(DataType dtype) const {
    if (dtype == DataType::FLOAT32) return DType::kFloat32;
    if (IsCpu() && dtype == DataType::FLOAT64) return DType::kFloat64;
    if (IsCpu()) RequireReals("x", dtype);
    Require(dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16,
            "x must be float32, float16 or bfloat16 on GPU, got ", dtype);
    return dtype == DataType::FLOAT16 ? DType::kFloat16 : DType::kBfloat16;
  }

  // output[i] = the sum of rows[index[i, j]] over j, leaving out -1. With one column, a gather.
  void SumRows(const Tensor& rows, const int32_t* index, int32_t index_columns,
               const Tensor& output) const {
    if (output.numel() == 0) return;
    const int32_t width = output.shape().back();
    Launch(Combine{.dtype = LayerType(output.dtype()),
                   .num_tokens = static_cast<int32_t>(output.numel() / width),
                   .top_k = index_columns,
                   .width = width,
                   .rows = Data(rows),
                   .slot_rows = index,
                   .scores = nullptr,
                   .output = Data(output)});
  }

  template <typename Task>
  void Launch(const Task& task) const {
    if (IsCpu()) return Run(task, Cpu{});
#ifdef PADDLE_MOE_WITH_CUDA
    Run(task, gpu_);
    scratch_.clear();
#endif
  }

  bool IsCpu() const { return place_.GetType() == phi::AllocationType::CPU; }
  const paddle::Place& place() const { return place_; }
#ifdef PADDLE_MOE_WITH_CUDA
  void* stream() const { return gpu_.stream; }
  void UseStream(void* stream) { gpu_.stream = stream; }
#else
  void* stream() const { return nullptr; }
  void UseStream(void*) {}
#endif

 private:
  // False if the tensor must be copied; an error if even that would not do.
  bool IsUsable(const char* name, const Tensor& tensor) const {
    Require(IsPresent(tensor), name, " holds no data");
    if (tensor.numel() == 0) return true;
    if (tensor.is_gpu_pinned()) return false;
    Require(tensor.place() == place_, name, " is on ", tensor.place(), " but ", name_, " is on ",
            place_);
    return IsCpu() || reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  }

  void* Scratch(int64_t bytes) const {
    if (offered_ && bytes <= offered_bytes_) return std::exchange(offered_, nullptr);
    return Data(scratch_.emplace_back(Empty({bytes}, DataType::UINT8)));
  }

  const char* name_;
  paddle::Place place_;
  mutable Tensors copies_, scratch_;
  mutable void* offered_ = nullptr;
  mutable int64_t offered_bytes_ = 0;
#ifdef PADDLE_MOE_WITH_CUDA
  std::optional<GpuScope> scope_;
  Gpu gpu_{};
#endif
};

// Waits for the device, unless the tensor is on the host.
inline Numbers ReadIntegers(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const Device device("the counts", tensor);
  if (tensor.dtype() == DataType::INT64) return device.Download<int64_t>(tensor);
  const std::vector<int32_t> narrow = device.Download<int32_t>(tensor);
  return {narrow.begin(), narrow.end()};
}

}  // namespace paddle_moe

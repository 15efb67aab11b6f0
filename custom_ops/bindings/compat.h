// The one place where the bindings allow for differences between Paddle versions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace paddle_moe {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;
using Tensors = std::vector<Tensor>;

inline phi::DenseTensor& Dense(const Tensor& tensor) {
  return *static_cast<phi::DenseTensor*>(tensor.impl().get());
}

// Gives a tensor a shape of no more elements than it has, in place.
inline void Shrink(const Tensor& tensor, const Shape& shape) {
  Dense(tensor).Resize(phi::make_ddim(shape));
}

// Paddle 2.6 takes an output without memory for a forgotten one, so an empty tensor gets some.
inline Tensor Allocate(const Shape& shape, DataType dtype, const paddle::Place& place) {
  if (std::count(shape.begin(), shape.end(), 0) == 0) return paddle::empty(shape, dtype, place);
  const Tensor tensor = paddle::empty({1}, dtype, place);
  Shrink(tensor, shape);
  return tensor;
}

// A static program marks a missing tensor as undefined, dygraph as defined but never filled.
inline bool IsPresent(const Tensor& tensor) {
  return tensor.defined() && tensor.dtype() != DataType::UNDEFINED &&
         (tensor.initialized() || tensor.numel() == 0);
}

}  // namespace paddle_moe

// Typed views of a task's arrays on the CPU.
#pragma once

#include <stdexcept>

#include "kernels/task.h"

namespace paddle_moe::cpu {

// Calls `body` with a value of the C++ type that `dtype` stands for.
template <typename Body>
void WithReal(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat64: return body(double{});
    default: throw std::logic_error("the CPU kernels take float32 and float64");
  }
}

template <typename Real>
Real* RowOf(void* matrix, int64_t row, int64_t width) {
  return static_cast<Real*>(matrix) + row * width;
}

template <typename Real>
const Real* RowOf(const void* matrix, int64_t row, int64_t width) {
  return static_cast<const Real*>(matrix) + row * width;
}

template <typename Real>
const Real* RowOf(const Rows& rows, int32_t row) {
  return RowOf<Real>(rows.data, rows.Source(row), rows.width);
}

}  // namespace paddle_moe::cpu

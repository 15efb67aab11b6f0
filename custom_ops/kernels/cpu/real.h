// Typed views of a task's arrays on the CPU.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "kernels/cpu/half.h"
#include "kernels/task.h"

namespace paddle_moe::cpu {

// What arrays of `Element` are computed in.
template <typename Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <typename Element>
constexpr bool kIsReal = std::is_same_v<Element, RealOf<Element>>;

// Calls `body` with a value of the C++ type that `dtype` stands for.
template <typename Body>
void WithElement(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16: return body(Float16{0});
    case DType::kBfloat16: return body(Bfloat16{0});
    case DType::kFloat32: return body(float{});
    case DType::kFloat64: return body(double{});
  }
}

// Turns arrays into reals and back. Those that are reals already are used where they lie.
template <typename Element>
class AsReals {
 public:
  using Real = RealOf<Element>;

  const Real* Read(const Element* data, int64_t size) {
    if constexpr (kIsReal<Element>) return data;
    reals_.assign(data, data + size);
    return reals_.data();
  }

  // Where to work out the array, which `Store` then rounds.
  Real* RoomFor(Element* data, int64_t size) {
    if constexpr (kIsReal<Element>) return data;
    reals_.resize(size);
    return reals_.data();
  }

  void Store(Element* data) const { std::copy(reals_.begin(), reals_.end(), data); }

 private:
  std::vector<Real> reals_;
};

template <typename Element>
Element* RowOf(void* matrix, int64_t row, int64_t width) {
  return static_cast<Element*>(matrix) + row * width;
}

template <typename Element>
const Element* RowOf(const void* matrix, int64_t row, int64_t width) {
  return static_cast<const Element*>(matrix) + row * width;
}

template <typename Element>
const Element* RowOf(const Rows& rows, int32_t row) {
  return RowOf<Element>(rows.data, rows.Source(row), rows.width);
}

}  // namespace paddle_moe::cpu

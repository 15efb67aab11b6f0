// The activations and their derivatives, for host and device.
#pragma once

#include <cmath>

#include "kernels/task.h"

namespace paddle_moe {

enum class Curve { kSilu, kGelu, kRelu };

struct Activation {
  Curve curve;
  bool gated;  // curve(gate) * up, on a pre-activation laid out as [gate | up].

  MOE_HOST_DEVICE int Parts() const { return gated ? 2 : 1; }
};

template <typename Real>
struct Point {
  Real value;
  Real slope;
};

struct Silu {
  template <typename Real>
  MOE_HOST_DEVICE Point<Real> operator()(Real x) const {
#ifdef __CUDA_ARCH__
    const Real sigmoid = __fdividef(1, 1 + __expf(-x));
#else
    const Real sigmoid = 1 / (1 + std::exp(-x));
#endif
    const Real value = x * sigmoid;
    return {value, sigmoid + value * (1 - sigmoid)};
  }
};

struct Gelu {
  template <typename Real>
  MOE_HOST_DEVICE Point<Real> operator()(Real x) const {
    constexpr Real kInverseSqrt2 = 0.70710678118654752;
    constexpr Real kInverseSqrt2Pi = 0.39894228040143268;
    const Real cdf = (1 + std::erf(x * kInverseSqrt2)) / 2;
    return {x * cdf, cdf + x * kInverseSqrt2Pi * std::exp(-x * x / 2)};
  }
};

struct Relu {
  template <typename Real>
  MOE_HOST_DEVICE Point<Real> operator()(Real x) const {
    const Real slope = x > 0;
    return {x * slope, slope};  // A product, unlike max, lets NaN and -inf through.
  }
};

// Calls `body` with the curve's functor, which keeps the choice out of the body's loops.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
MOE_HOST_DEVICE void WithCurve(Curve curve, Body body) {
  switch (curve) {
    case Curve::kSilu: return body(Silu{});
    case Curve::kGelu: return body(Gelu{});
    case Curve::kRelu: return body(Relu{});
  }
}

}  // namespace paddle_moe

// The activations and their derivatives, for host and device.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/task.h"

namespace paddle_moe {

enum class Nonlinearity { kSilu, kGelu, kRelu, kClampedSilu, kTanhGelu, kSquaredRelu };

struct Activation {
  Nonlinearity nonlinearity;
  bool gated;  // nonlinearity(gate) * up, on a pre-activation laid out as [gate | up].

  MOE_HOST_DEVICE int Parts() const { return gated ? 2 : 1; }
};

template <typename Real>
struct ValueAndSlope {
  Real value;
  Real slope;
};

// On a GPU these take one or two instructions, and are good to a few units in the last place.
template <typename Real>
MOE_HOST_DEVICE Real Exp(Real x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
#else
  return std::exp(x);
#endif
}

template <typename Real>
MOE_HOST_DEVICE Real Reciprocal(Real x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

MOE_HOST_DEVICE float CoarseTanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::tanh(x);
#endif
}

// Calling a nonlinearity gives its value and slope. `Up` does the same for the half that a gate
// multiplies.
struct PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE static ValueAndSlope<Real> Up(Real x) {
    return {x, 1};
  }
};

struct Silu : PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    const Real sigmoid = Reciprocal(1 + Exp(-x));
    const Real value = x * sigmoid;
    return {value, sigmoid + value * (1 - sigmoid)};
  }
};

struct Gelu : PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    constexpr Real kInverseSqrt2 = 0.70710678118654752, kInverseSqrt2Pi = 0.39894228040143268;
    const Real bell = Exp(Real{-0.5} * x * x);
    Real cdf;
    if constexpr (sizeof(Real) == sizeof(double)) {
      cdf = std::erfc(-x * kInverseSqrt2) / 2;
    } else {
      // Abramowitz and Stegun 7.1.26, within 1e-7. It shares its exponential with the slope.
      const Real t = Reciprocal(1 + 0.3275911f * kInverseSqrt2 * std::abs(x));
      const Real series =
          0.254829592f +
          t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
      const Real tail = 0.5f * t * series * bell;
      cdf = x < 0 ? tail : 1 - tail;
    }
    return {x * cdf, cdf + x * kInverseSqrt2Pi * bell};
  }
};

// For 16-bit results, with one special-function instruction: a curve fitted to within 3.1e-5 of the
// normal distribution, which is an eighth of float16's rounding, and that curve's own slope.
struct CoarseGelu : PlainUp {
  MOE_HOST_DEVICE ValueAndSlope<float> operator()(float x) const {
    constexpr float kFirst = 0.7976276f, kThird = 0.036925545f, kFifth = -0.00034117454f;
    const float square = fminf(x * x, 36);
    const float cdf = 0.5f + 0.5f * CoarseTanh(x * (kFirst + square * (kThird + square * kFifth)));
    const float value = x * cdf;
    const float steepness = 2 * kFirst + square * (6 * kThird + square * (10 * kFifth));
    return {value, cdf + (value - value * cdf) * steepness};
  }
};

// GELU's tanh form, written as a sigmoid.
struct TanhGelu : PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    constexpr Real kFirst = 1.5957691216057308, kThird = 0.044715 * 1.5957691216057308;
    const Real square = std::fmin(x * x, Real{100});  // The sigmoid is flat there; avoids 0 * inf.
    const Real sigmoid = Reciprocal(1 + Exp(-x * (kFirst + kThird * square)));
    const Real value = x * sigmoid;
    return {value, sigmoid + value * (1 - sigmoid) * (kFirst + 3 * kThird * square)};
  }
};

struct Relu : PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    const Real slope = x > 0;
    return {x * slope, slope};  // A product, unlike max, lets NaN and -inf through.
  }
};

struct SquaredRelu : PlainUp {
  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    const Real positive = Relu{}(x).value;
    return {positive * positive, 2 * positive};
  }
};

// GPT-OSS's: a steeper sigmoid, both halves clamped, and 1 added to the up half.
struct ClampedSilu {
  static constexpr double kSteepness = 1.702, kLimit = 7;

  template <typename Real>
  MOE_HOST_DEVICE ValueAndSlope<Real> operator()(Real x) const {
    const bool clamped = x > Real{kLimit};
    const ValueAndSlope<Real> point = Silu{}(Real{kSteepness} * (clamped ? Real{kLimit} : x));
    return {point.value * Real{1 / kSteepness}, clamped ? 0 : point.slope};
  }

  template <typename Real>
  MOE_HOST_DEVICE static ValueAndSlope<Real> Up(Real x) {
    const bool clamped = std::abs(x) > Real{kLimit};
    return {1 + (clamped ? std::copysign(Real{kLimit}, x) : x), Real(!clamped)};
  }
};

// Calls `body` with the matching functor, which keeps the choice out of the body's loops.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Element, typename Body>
MOE_HOST_DEVICE void WithNonlinearity(Nonlinearity nonlinearity, Body body) {
  switch (nonlinearity) {
    case Nonlinearity::kSilu: return body(Silu{});
    case Nonlinearity::kGelu:
      return body(std::conditional_t<sizeof(Element) == 2, CoarseGelu, Gelu>{});
    case Nonlinearity::kRelu: return body(Relu{});
    case Nonlinearity::kClampedSilu: return body(ClampedSilu{});
    case Nonlinearity::kTanhGelu: return body(TanhGelu{});
    case Nonlinearity::kSquaredRelu: return body(SquaredRelu{});
  }
}

}  // namespace paddle_moe

// What becomes of a product before it reaches memory. The portable and the Hopper GEMM share these.
//
// An epilogue takes one pack at a time, in two steps, so that its own reads can fly meanwhile:
//   inputs = Fetch(site);  ...  Finish(site, inputs, products);
// A warp calls both with all its lanes, and neighbouring lanes hold neighbouring packs of a row.
// With kParts = 2, `products` holds the same columns of the gate half and of the up half.
// kPacksPerRound is how many the Hopper kernel gives a thread between two steps of its product.
#pragma once

#include "kernels/cuda/pack.cuh"
#include "kernels/gemm.h"

namespace paddle_moe::cuda {

// GEMMs hand over their columns in stripes of this width (which covers all parts).
constexpr int kStripeColumns = 128;

template <bool kAligned>
struct Site : Extent<kAligned> {
  int32_t group;
  int32_t row;
  int32_t column;
};

// For a caller that has made the choice already, once for several packs.
template <typename Element, typename Function, typename Body>
__device__ __forceinline__ void WithNonlinearity(Function function, Body body) {
  body(function);
}
using paddle_moe::WithNonlinearity;

template <typename T>
struct StoreEpilogue {
  using Value = T;
  static constexpr int kParts = 1;

  struct Inputs {};

  Matrix<T> output;

  template <typename Site>
  __device__ __forceinline__ Inputs Fetch(const Site&) const {
    return {};
  }

  template <typename Site>
  __device__ __forceinline__ void Finish(const Site& site, Inputs,
                                         const Pack<T> (&products)[1]) const {
    site.Store(output.At(site.row, site.column), products[0]);
  }
};

// Adds the product to what a float32 matrix holds.
struct AddEpilogue {
  using Value = float;
  static constexpr int kParts = 1;

  Matrix<float> output;

  template <typename Site>
  __device__ __forceinline__ Pack<float> Fetch(const Site& site) const {
    return site.Load(output.At(site.row, site.column));
  }

  template <typename Site>
  __device__ __forceinline__ void Finish(const Site& site, const Pack<float>& held,
                                         const Pack<float> (&products)[1]) const {
    site.Store(output.At(site.row, site.column), Add(products[0], held));
  }
};

template <typename T>
struct BiasEpilogue {
  using Value = T;
  static constexpr int kParts = 1;
  static constexpr int kPacksPerRound = 4;

  Matrix<T> output;
  Matrix<const T> bias;

  template <typename Site>
  __device__ __forceinline__ Pack<T> Fetch(const Site& site) const {
    return site.Load(bias.At(site.group, site.column));
  }

  template <typename Site>
  __device__ __forceinline__ void Finish(const Site& site, const Pack<T>& bias_pack,
                                         const Pack<T> (&products)[1]) const {
    site.Store(output.At(site.row, site.column), Add(products[0], bias_pack));
  }
};

template <typename T, bool kGated>
struct ActivateEpilogue {
  using Value = T;
  static constexpr int kParts = kGated ? 2 : 1;
  static constexpr int kPacksPerRound = kGated ? 1 : 2;

  struct Inputs {
    Pack<T> bias[kParts];
  };

  int32_t width;  // Of one part.
  Matrix<const T> bias;
  Matrix<T> pre_activation;
  Matrix<T> activated;
  Nonlinearity nonlinearity;

  explicit ActivateEpilogue(const ProjectAndActivate& task)
      : width(task.weights.width / kParts),
        bias(task.bias, kParts * width),
        pre_activation(task.pre_activation, kParts * width),
        activated(task.activated, width),
        nonlinearity(task.activation.nonlinearity) {}

  template <typename Site>
  __device__ __forceinline__ Inputs Fetch(const Site& site) const {
    Inputs inputs;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      inputs.bias[part] = site.If(bias.data).Load(bias.At(site.group, site.column + part * width));
    }
    return inputs;
  }

  template <typename Site>
  __device__ __forceinline__ void Finish(const Site& site, const Inputs& inputs,
                                         const Pack<T> (&products)[kParts]) const {
    const Pack<T> pack = Activate(site, inputs, products, nonlinearity);
    site.Store(activated.At(site.row, site.column), pack);
  }

  // Stores only the pre-activation.
  template <typename Site, typename Choice>
  __device__ __forceinline__ Pack<T> Activate(const Site& site, const Inputs& inputs,
                                              const Pack<T> (&products)[kParts],
                                              Choice choice) const {
    // The activation sees the rounded values, as the backward pass will.
    Floats pre[kParts], out;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Pack<T> pack = Add(products[part], inputs.bias[part]);
      site.If(pre_activation.data)
          .Store(pre_activation.At(site.row, site.column + part * width), pack);
      pre[part] = Widen(pack);
    }
    WithNonlinearity<T>(choice, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float factor = kGated ? function.Up(pre[kParts - 1].at[i]).value : 1;
        out.at[i] = function(pre[0].at[i]).value * factor;
      }
    });
    return Round<T>(out);
  }
};

template <typename T, bool kGated>
struct BackpropEpilogue {
  using Value = T;
  static constexpr int kParts = 1;
  static constexpr int kPacksPerRound = kGated ? 1 : 2;
  static constexpr int kHalves = kGated ? 2 : 1;
  static_assert(kScorePartWidth == kStripeColumns, "a row's lanes must span one score part");

  struct Inputs {
    Pack<T> pre[kHalves];
    float score;
  };

  int32_t width;  // Of one half.
  Matrix<const T> pre_activation;
  const float* row_scores;
  Matrix<T> pre_activation_grads;
  Matrix<T> scored_activated;
  Matrix<float> score_grad_parts;
  Nonlinearity nonlinearity;

  explicit BackpropEpilogue(const BackpropActivation& task)
      : width(task.weights.width),
        pre_activation(task.pre_activation, kHalves * width),
        row_scores(static_cast<const float*>(task.row_scores)),
        pre_activation_grads(task.pre_activation_grads, kHalves * width),
        scored_activated(task.scored_activated, width),
        score_grad_parts(task.score_grad_parts, CeilDiv(width, kScorePartWidth)),
        nonlinearity(task.activation.nonlinearity) {}

  template <typename Site>
  __device__ __forceinline__ Inputs Fetch(const Site& site) const {
    Inputs inputs;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      inputs.pre[half] = site.Load(pre_activation.At(site.row, site.column + half * width));
    }
    inputs.score = row_scores[site.count > 0 ? site.row : 0];
    return inputs;
  }

  template <typename Site>
  __device__ __forceinline__ void Finish(const Site& site, const Inputs& inputs,
                                         const Pack<T> (&products)[1]) const {
    Pack<T> gate_grads, up_grads;
    Backprop(site, inputs, products, nonlinearity, gate_grads, up_grads);
  }

  // Also hands back the pre-activation's gradients.
  template <typename Site, typename Choice>
  __device__ __forceinline__ void Backprop(const Site& site, const Inputs& inputs,
                                           const Pack<T> (&products)[1], Choice choice,
                                           Pack<T>& gate_grads, Pack<T>& up_grads) const {
    Pack<T> scored;
    float score_grad = 0;  // Columns past the width add nothing: every nonlinearity is 0 at 0.
    WithNonlinearity<T>(choice, [&](auto function) {
      const Floats grads = Widen(products[0]);
      const Floats gate = Widen(inputs.pre[0]), up = Widen(inputs.pre[kHalves - 1]);
      Floats gate_values, up_values, scored_values;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const ValueAndSlope<float> point = function(gate.at[i]);
        const ValueAndSlope<float> factor =
            kGated ? function.Up(up.at[i]) : ValueAndSlope<float>{1, 1};
        const float activated = point.value * factor.value;
        const float grad = inputs.score * grads.at[i];
        score_grad += grads.at[i] * activated;
        gate_values.at[i] = grad * factor.value * point.slope;
        up_values.at[i] = grad * factor.slope * point.value;
        scored_values.at[i] = inputs.score * activated;
      }
      gate_grads = Round<T>(gate_values);
      up_grads = Round<T>(up_values);
      scored = Round<T>(scored_values);
    });
    site.Store(pre_activation_grads.At(site.row, site.column), gate_grads);
    if (kGated) site.Store(pre_activation_grads.At(site.row, site.column + width), up_grads);
    site.Store(scored_activated.At(site.row, site.column), scored);

    constexpr int kLanesPerPart = kScorePartWidth / kPackSize;
    score_grad = LaneSum<kLanesPerPart>(score_grad);
    if (site.count > 0 && threadIdx.x % kLanesPerPart == 0) {
      *score_grad_parts.At(site.row, static_cast<uint32_t>(site.column) / kScorePartWidth) =
          score_grad;
    }
  }
};

}  // namespace paddle_moe::cuda

// Shape and type inference that may fail. Paddle 3 aborts the process if inference throws while a
// program is being built, so the error is set aside, and Python raises it once Paddle returns.
// When a program runs, the kernel repeats the check and throws.
#pragma once

#include <exception>
#include <string>
#include <type_traits>
#include <vector>

namespace paddle_moe {

// Turns a pack of an operator's tensors into one of as many shapes or types.
template <typename, typename Replacement>
using Each = Replacement;

inline thread_local std::string inference_error;

template <auto infer, int kNumOutputs>
struct Deferring;

template <typename Result, typename... Arguments, std::vector<Result> (*infer)(Arguments...),
          int kNumOutputs>
struct Deferring<infer, kNumOutputs> {
  static std::vector<Result> Infer(Arguments... arguments) {
    try {
      return infer(arguments...);
    } catch (const std::exception& error) {
      inference_error = error.what();
    }
    if constexpr (std::is_enum_v<Result>) {
      return std::vector<Result>(kNumOutputs, Result::FLOAT32);
    } else {
      return std::vector<Result>(kNumOutputs, Result{-1});
    }
  }
};

}  // namespace paddle_moe

// For a struct with the static functions Forward, InferShapes and InferDtypes.
#define MOE_SET_FUNCTIONS(Name, num_outputs)                                                \
  SetKernelFn(PD_KERNEL(paddle_moe::Name::Forward))                                         \
      .SetInferShapeFn(paddle_moe::Deferring<PD_INFER_SHAPE(paddle_moe::Name::InferShapes), \
                                             num_outputs>::Infer)                           \
      .SetInferDtypeFn(paddle_moe::Deferring<PD_INFER_DTYPE(paddle_moe::Name::InferDtypes), \
                                             num_outputs>::Infer)

// For a gradient operator that does not keep the inputs whose shapes its results have.
#define MOE_SET_GRAD_FUNCTIONS(Name)                                      \
  SetKernelFn(PD_KERNEL(paddle_moe::Name::Backward))                      \
      .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::Name::InferGradShapes)) \
      .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::Name::InferGradDtypes))

// Each GEMM task as a product and an epilogue. A back end (portable, or Hopper) provides
//   VarlenM<T, kGathers, kTransposed>(product, epilogue, gpu)   ragged rows
//   VarlenK<T, kTransposed>(task, epilogue, gpu)                ragged reduction
// and gets every task from them. `kGathers` says that the input may have an index.
#pragma once

#include "kernels/cuda/epilogues.cuh"
#include "kernels/gemm.h"

namespace paddle_moe::cuda {

// What the tasks with ragged rows multiply.
struct Product {
  Groups groups;
  Rows input;
  Weights weights;
  LowRankTerm low_rank;
};

// A wide output has no such term, so no kernel need be compiled for that.
template <typename T, typename Epilogue>
constexpr bool kMayHaveLowRank = std::is_same_v<T, typename Epilogue::Value>;

// A weight gradient in float32, untransposed.
struct WideWeightGradient : WeightGradient {};

template <typename Backend, typename T>
struct GemmTasks {
  static void Run(const Project& task, const Gpu& gpu) {
    const auto run = [&](auto transposed, const auto& epilogue) {
      Backend::template VarlenM<T, false, decltype(transposed)::value>(
          {task.groups, task.input, task.weights, task.low_rank}, epilogue, gpu);
    };
    const int32_t width = task.weights.width;
    if (task.wide_output) {
      run(std::false_type{}, StoreEpilogue<float>{{task.output, width}});
    } else if (task.bias) {
      run(std::false_type{}, BiasEpilogue<T>{{task.output, width}, {task.bias, width}});
    } else if (task.weights.transposed) {
      run(std::true_type{}, StoreEpilogue<T>{{task.output, width}});
    } else {
      run(std::false_type{}, StoreEpilogue<T>{{task.output, width}});
    }
  }

  static void Run(const ProjectAndActivate& task, const Gpu& gpu) {
    const auto run = [&](const auto& epilogue) {
      Backend::template VarlenM<T, true, false>(
          {task.groups, task.input, task.weights, task.low_rank}, epilogue, gpu);
    };
    task.activation.gated ? run(ActivateEpilogue<T, true>(task))
                          : run(ActivateEpilogue<T, false>(task));
  }

  static void Run(const BackpropActivation& task, const Gpu& gpu) {
    const auto run = [&](const auto& epilogue) {
      Backend::template VarlenM<T, true, true>(
          {task.groups, task.output_grads, task.weights, task.low_rank}, epilogue, gpu);
    };
    task.activation.gated ? run(BackpropEpilogue<T, true>(task))
                          : run(BackpropEpilogue<T, false>(task));
  }

  static void Run(const WeightGradient& task, const Gpu& gpu) {
    if (task.adds) {
      task.transposed ? VarlenK<true, AddEpilogue>(task, gpu)
                      : VarlenK<false, AddEpilogue>(task, gpu);
    } else {
      using Store = StoreEpilogue<T>;
      task.transposed ? VarlenK<true, Store>(task, gpu) : VarlenK<false, Store>(task, gpu);
    }
  }

  static void Run(const WideWeightGradient& task, const Gpu& gpu) {
    VarlenK<false, StoreEpilogue<float>>(task, gpu);
  }

 private:
  template <bool kTransposed, typename Epilogue>
  static void VarlenK(const WeightGradient& task, const Gpu& gpu) {
    const Epilogue epilogue{{task.output, kTransposed ? task.tokens.width : task.rows.width}};
    Backend::template VarlenK<T, kTransposed>(task, epilogue, gpu);
  }
};

// Each is compiled in a file of its own for each element type, so that they build side by side.
template <typename T>
struct PortableGemm {
  template <typename Task>
  static void Run(const Task&, const Gpu&);
};

template <typename T>
struct HopperGemm {
  template <typename Task>
  static void Run(const Task&, const Gpu&);
};

#define MOE_INSTANTIATE_GEMM(Gemm, T)                                \
  template void Gemm<T>::Run(const Project&, const Gpu&);            \
  template void Gemm<T>::Run(const ProjectAndActivate&, const Gpu&); \
  template void Gemm<T>::Run(const BackpropActivation&, const Gpu&); \
  template void Gemm<T>::Run(const WeightGradient&, const Gpu&);     \
  template void Gemm<T>::Run(const WideWeightGradient&, const Gpu&)

}  // namespace paddle_moe::cuda

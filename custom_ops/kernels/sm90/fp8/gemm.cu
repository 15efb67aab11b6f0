// Puts the FP8 kernel together for the products of rows and weights.
#include "kernels/sm90/fp8/drain.cuh"
#include "kernels/sm90/fp8/kernel.cuh"
#include "kernels/sm90/fp8/row_scales.cuh"

namespace paddle_moe {
namespace sm90 {

template <>
struct DrainFor<Fp8BiasEpilogue, false> {
  using Type = ImmediateDrain<Fp8BiasEpilogue>;
};
template <bool kGated>
struct DrainFor<Fp8ActivateEpilogue<kGated>, false> {
  using Type = ImmediateDrain<Fp8ActivateEpilogue<kGated>>;
};
template <bool kGated>
struct DrainFor<Fp8BackpropEpilogue<kGated>, false> {
  using Type = ImmediateDrain<Fp8BackpropEpilogue<kGated>>;
};

// Right: the weights, with a whole stripe from each part, since a stripe has one scale.
template <int kParts>
struct StripeLoader : WeightLoader<true, kParts> {
  using WeightLoader<true, kParts>::WeightLoader;

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    const int distance = kParts == 1 ? kStripeColumns : this->part_width;
    return {step * kTileK, work.tile.column + box / 2 * distance + box % 2 * kBox, work.tile.group};
  }
};

template <typename Left, typename Task, typename Epilogue>
void LaunchFp8(const InFp8<Task>& fp8, const int32_t* index, const Epilogue& epilogue,
               const Gpu& gpu) {
  using Right = StripeLoader<Epilogue::kParts>;
  using G = Gemm<Bfloat16, VarlenMScheduler, Left, Right, Epilogue, false>;
  const Groups groups = fp8.task.groups;
  const int32_t depth = fp8.input.width / kElementBytes, width = fp8.task.weights.width;
  const Problem problem = ProblemOf<G>(groups, depth, width);
  const WithScales<G, RowScales> gemm{
      {Left({fp8.input.values, fp8.input.pitch / kElementBytes, index}, groups.max_rows),
       Right({fp8.weights.values, width}, groups.count, depth), epilogue, problem,
       Destination{problem.columns, 0}},
      {fp8.input, fp8.weights, width, Epilogue::kParts}};
  LaunchGemm(gemm, MaxRowTiles(groups) * problem.column_tiles, gpu);
}

}  // namespace sm90

using namespace sm90;

void Run(const InFp8<Project>& fp8, const Gpu& gpu) {
  const Project& task = fp8.task;
  if (task.groups.max_rows == 0) return;
  const int32_t width = task.weights.width;
  const Matrix<Bfloat16> output(task.output, width);
  if (task.bias) {
    LaunchFp8<RowLoader>(fp8, nullptr, Fp8BiasEpilogue{{output, {task.bias, width}}}, gpu);
  } else {
    LaunchFp8<RowLoader>(fp8, nullptr, TmaRowOutputOf(output, task.groups.max_rows, width), gpu);
  }
}

void Run(const InFp8<ProjectAndActivate>& fp8, const Gpu& gpu) {
  if (fp8.task.groups.max_rows == 0) return;
  const auto run = [&](const auto& epilogue) {
    LaunchFp8<RowGatherer<true>>(fp8, fp8.task.input.index, epilogue, gpu);
  };
  fp8.task.activation.gated ? run(Fp8ActivateEpilogue<true>(fp8))
                            : run(Fp8ActivateEpilogue<false>(fp8));
}

void Run(const InFp8<BackpropActivation>& fp8, const Gpu& gpu) {
  if (fp8.task.groups.max_rows == 0) return;
  const auto run = [&](const auto& epilogue) {
    LaunchFp8<RowGatherer<true>>(fp8, fp8.task.output_grads.index, epilogue, gpu);
  };
  fp8.task.activation.gated ? run(Fp8BackpropEpilogue<true>(fp8))
                            : run(Fp8BackpropEpilogue<false>(fp8));
}

}  // namespace paddle_moe

// One block streams 128 lines of the wide operand through a ring, and multiplies them by up to 32
// columns of the narrow one. Each of its four warps takes 32 of the lines.
#include "kernels/cuda/narrow.cuh"

namespace paddle_moe::narrow {
namespace {

constexpr int kLines = 128, kColumns = 32, kDepth = 64;
constexpr int kMaxRank = 2 * kColumns;  // Each further block reads the wide operand again.

// An operand is K-major if the reduction runs along its rows.
template <typename T, bool kWideIsKMajor, bool kNarrowIsKMajor>
union Shared {
  struct Stage {
    std::conditional_t<kWideIsKMajor, Box<T, kLines, kDepth>, Box<T, kDepth, kLines>> wide;
    std::conditional_t<kNarrowIsKMajor, Box<T, kColumns, kDepth>, Box<T, kDepth, kColumns>> narrow;
  } stages[kStages];
  float sums[kLines][kColumns + 4];
};

// Leaves the first `columns` of the product in `shared.sums`. `load(stage, depth)` fills a step.
template <typename T, bool kWideIsKMajor, bool kNarrowIsKMajor, typename Load>
__device__ void Multiply(Shared<T, kWideIsKMajor, kNarrowIsKMajor>& shared, int32_t depth,
                         int columns, Load load) {
  constexpr int kWarpLines = kLines / kWarps;
  constexpr int kDown = kWarpLines / kFragment, kAcross = kColumns / kFragment;
  const int line = threadIdx.x / kWarpSize * kWarpLines, steps = CeilDiv(depth, kDepth);
  Square<T> sums[kDown][kAcross];
  for (int step = 1 - kStages; step < steps; ++step) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    const int ahead = step + kStages - 1;
    if (ahead < steps) load(shared.stages[ahead % kStages], ahead * kDepth);
    __pipeline_commit();
    if (step < 0) continue;
    const auto& [wide, narrow] = shared.stages[step % kStages];
#pragma unroll
    for (int k = 0; k < kDepth; k += kFragment) {
      uint4 left[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        left[i] = wide.template Fragment<Side::kLeft, kWideIsKMajor>(line + i * kFragment, k);
      }
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        if (j * kFragment >= columns) continue;
        const uint4 right =
            narrow.template Fragment<Side::kRight, kNarrowIsKMajor>(j * kFragment, k);
#pragma unroll
        for (int i = 0; i < kDown; ++i) sums[i][j].Add(left[i], right);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) {
    float* corner = &shared.sums[line + i / kAcross * kFragment][i % kAcross * kFragment];
    sums[i / kAcross][i % kAcross].Store(corner, kColumns + 4);
  }
  __syncthreads();
}

// Each thread stores one line's sums.
template <typename T>
__device__ void StoreLine(const float* sums, int columns, T* to, int64_t stride) {
  for (int column = 0; column < min(columns, kColumns); column += kPackSize) {
    const Pack<T> pack = Round<T>(*reinterpret_cast<const Floats*>(sums + column));
    if (stride == 1) *reinterpret_cast<Pack<T>*>(to + column) = pack;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (stride != 1) to[(column + i) * stride] = pack.elements()[i];
    }
  }
}

// The lines are rows of one group.
template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kThreads) ProjectRows(Project task) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<T, true, kTransposed>*>(memory);
  PdlTriggerThenWait();
  const auto chunk = Chunks<kLines>{task.groups}[blockIdx.x];
  if (chunk.begin == chunk.end) return;
  const int32_t depth = task.input.width, rank = task.weights.width;
  const int column = blockIdx.y * kColumns;
  const T* weights = static_cast<const T*>(task.weights.data) + int64_t{chunk.group} * depth * rank;
  Multiply(shared, depth, rank - column, [&](auto& stage, int k) {
    stage.wide.Fill(task.input, chunk.begin, chunk.end, k);
    kTransposed ? stage.narrow.Fill({weights, depth}, column, rank, k)
                : stage.narrow.Fill({weights, rank}, k, depth, column);
  });
  const int64_t row = int64_t{chunk.begin} + threadIdx.x;
  if (row >= chunk.end) return;
  StoreLine(shared.sums[threadIdx.x], rank - column,
            static_cast<T*>(task.output) + row * rank + column, 1);
}

// The lines are columns of `wide`. Blocks that run together take the same ones, of different
// groups, so that gathered tokens come from L2.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumOuterProducts(Groups groups, Rows wide, Rows narrow, T* output, bool narrow_is_last) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<T, false, false>*>(memory);
  PdlTriggerThenWait();
  const int group = blockIdx.x % groups.count, first_line = blockIdx.x / groups.count * kLines;
  const int32_t begin = groups.Begin(group), end = groups.End(group);
  const int column = blockIdx.y * kColumns;
  Multiply(shared, end - begin, narrow.width - column, [&](auto& stage, int k) {
    stage.wide.Fill(wide, begin + k, end, first_line);
    stage.narrow.Fill(narrow, begin + k, end, column);
  });
  const int64_t line = first_line + threadIdx.x;
  if (line >= wide.width) return;
  output += int64_t{group} * wide.width * narrow.width;
  output += narrow_is_last ? line * narrow.width + column : int64_t{column} * wide.width + line;
  StoreLine(shared.sums[threadIdx.x], narrow.width - column, output,
            narrow_is_last ? 1 : wide.width);
}

bool Applies(DType dtype, Groups groups, int32_t wide, int32_t rank, const Gpu& gpu) {
  return rank <= kMaxRank && HasKernel(dtype, groups, wide, rank, gpu);
}

}  // namespace
}  // namespace paddle_moe::narrow

namespace paddle_moe {

using namespace narrow;

void Run(const NarrowProject& task, const Gpu& gpu) {
  const Project& project = task;
  const int32_t rank = task.weights.width;
  if (!Applies(task.dtype, task.groups, task.input.width, rank, gpu)) return Run(project, gpu);
  const dim3 blocks(Chunks<kLines>{task.groups}.count(), CeilDiv(rank, kColumns));
  WithHalf(task.dtype, [&](auto element) {
    using T = decltype(element);
    if (task.weights.transposed) {
      Launch(ProjectRows<T, true>, {blocks, kThreads, sizeof(Shared<T, true, true>)}, gpu, project);
    } else {
      Launch(ProjectRows<T, false>, {blocks, kThreads, sizeof(Shared<T, true, false>)}, gpu,
             project);
    }
  });
}

void Run(const NarrowWeightGradient& task, const Gpu& gpu) {
  const bool tokens_are_wide = task.tokens.width >= task.rows.width;
  const Rows wide = tokens_are_wide ? task.tokens : task.rows;
  const Rows thin = tokens_are_wide ? task.rows : task.tokens;
  if (!Applies(task.dtype, task.groups, wide.width, thin.width, gpu)) {
    return Run(static_cast<const WeightGradient&>(task), gpu);
  }
  const dim3 blocks(task.groups.count * CeilDiv(wide.width, kLines), CeilDiv(thin.width, kColumns));
  WithHalf(task.dtype, [&](auto element) {
    using T = decltype(element);
    Launch(SumOuterProducts<T>, {blocks, kThreads, sizeof(Shared<T, false, false>)}, gpu,
           task.groups, wide, thin, static_cast<T*>(task.output),
           tokens_are_wide != task.transposed);
  });
}

}  // namespace paddle_moe

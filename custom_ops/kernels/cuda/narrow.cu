// One block streams 128 lines of the wide operand through a ring, and multiplies them by up to 32
// columns of the narrow one. Each of its four warps takes 32 of the lines.
#include <cuda_pipeline_primitives.h>
#include <mma.h>

#include "kernels/cuda/pack.cuh"
#include "kernels/narrow.h"

namespace paddle_moe::cuda {
namespace {

constexpr int kThreads = 128, kStages = 3;
constexpr int kLines = 128, kColumns = 32, kDepth = 64;
constexpr int kMaxRank = 2 * kColumns;  // Each further block reads the wide operand again.

// Part of a row-major matrix, in shared memory.
template <typename T, int kHeight, int kWidth>
struct Box {
  static constexpr int kStride = kWidth + kPackSize;  // Padded against bank conflicts.
  static constexpr int kLanes = kWidth / kPackSize, kRowsPerPass = kThreads / kLanes;
  static_assert(kThreads % kLanes == 0 && kHeight % kRowsPerPass == 0);

  alignas(32) T at[kHeight][kStride];

  // What lies from row `end` on, or past the matrix's width, is zero.
  __device__ void Fill(Rows matrix, int32_t first_row, int32_t end, int32_t first_column) {
    const int row = threadIdx.x / kLanes, column = threadIdx.x % kLanes * kPackSize;
    int32_t sources[kHeight / kRowsPerPass];
#pragma unroll
    for (int i = 0; i < kHeight / kRowsPerPass; ++i) {
      const bool is_inside = row + i * kRowsPerPass < end - first_row;
      sources[i] = is_inside ? matrix.Source(first_row + row + i * kRowsPerPass) : -1;
    }
#pragma unroll
    for (int i = 0; i < kHeight / kRowsPerPass; ++i) {
      T* to = &at[row + i * kRowsPerPass][column];
      if (sources[i] < 0 || first_column + column >= matrix.width) {
        *reinterpret_cast<uint4*>(to) = {};
        continue;
      }
      const T* from = static_cast<const T*>(matrix.data) + int64_t{sources[i]} * matrix.width;
      __pipeline_memcpy_async(to, from + first_column + column, sizeof(uint4));
    }
  }
};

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
#if __CUDA_ARCH__ == 900
  using namespace nvcuda::wmma;
  using WideLayout = std::conditional_t<kWideIsKMajor, row_major, col_major>;
  using NarrowLayout = std::conditional_t<kNarrowIsKMajor, col_major, row_major>;
  constexpr int kFragment = 16, kWarpLines = kLines / (kThreads / kWarpSize);
  constexpr int kDown = kWarpLines / kFragment, kAcross = kColumns / kFragment;
  const int line = threadIdx.x / kWarpSize * kWarpLines, steps = CeilDiv(depth, kDepth);
  fragment<accumulator, kFragment, kFragment, kFragment, float> sums[kDown][kAcross];
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) fill_fragment(sums[i / kAcross][i % kAcross], 0);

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
      fragment<matrix_a, kFragment, kFragment, kFragment, T, WideLayout> left[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const int m = line + i * kFragment;
        load_matrix_sync(left[i], kWideIsKMajor ? &wide.at[m][k] : &wide.at[k][m], wide.kStride);
      }
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const int n = j * kFragment;
        if (n >= columns) continue;
        fragment<matrix_b, kFragment, kFragment, kFragment, T, NarrowLayout> right;
        load_matrix_sync(right, kNarrowIsKMajor ? &narrow.at[n][k] : &narrow.at[k][n],
                         narrow.kStride);
#pragma unroll
        for (int i = 0; i < kDown; ++i) mma_sync(sums[i][j], left[i], right, sums[i][j]);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) {
    store_matrix_sync(&shared.sums[line + i / kAcross * kFragment][i % kAcross * kFragment],
                      sums[i / kAcross][i % kAcross], kColumns + 4, mem_row_major);
  }
  __syncthreads();
#endif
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

// The lines are rows of one group. Each group has room for one partial tile, so no table is needed.
template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kThreads) ProjectRows(Project task) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<T, true, kTransposed>*>(memory);
  const Groups& groups = task.groups;
  PdlTriggerThenWait();
  const auto first_tile = [&](int group) { return groups.Begin(group) / kLines + group; };
  const int tile = blockIdx.x;
  int group = 0;
  for (int end = groups.count; end - group > 1;) {
    const int middle = (group + end) / 2;
    (first_tile(middle) <= tile ? group : end) = middle;
  }
  const int64_t row = groups.Begin(group) + int64_t{tile - first_tile(group)} * kLines;
  const int32_t end = groups.End(group), depth = task.input.width, rank = task.weights.width;
  if (tile < first_tile(group) || row >= end) return;

  const int column = blockIdx.y * kColumns;
  const T* weights = static_cast<const T*>(task.weights.data) + int64_t{group} * depth * rank;
  Multiply(shared, depth, rank - column, [&](auto& stage, int k) {
    stage.wide.Fill(task.input, row, end, k);
    kTransposed ? stage.narrow.Fill({weights, depth}, column, rank, k)
                : stage.narrow.Fill({weights, rank}, k, depth, column);
  });
  if (row + threadIdx.x >= end) return;
  StoreLine(shared.sums[threadIdx.x], rank - column,
            static_cast<T*>(task.output) + (row + threadIdx.x) * rank + column, 1);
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
  return gpu.backend == GemmBackend::kAuto && rank <= kMaxRank && groups.max_rows > 0 &&
         UsesWgmma(CurrentDevice(), dtype, {wide, rank});
}

template <typename Body>
void WithHalf(DType dtype, Body body) {
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

using namespace cuda;

void Run(const NarrowProject& task, const Gpu& gpu) {
  const Project& project = task;
  const int32_t rank = task.weights.width;
  if (!Applies(task.dtype, task.groups, task.input.width, rank, gpu)) return Run(project, gpu);
  const dim3 blocks(task.groups.max_rows / kLines + task.groups.count, CeilDiv(rank, kColumns));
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
  const Rows narrow = tokens_are_wide ? task.rows : task.tokens;
  if (!Applies(task.dtype, task.groups, wide.width, narrow.width, gpu)) {
    return Run(static_cast<const WeightGradient&>(task), gpu);
  }
  const dim3 blocks(task.groups.count * CeilDiv(wide.width, kLines),
                    CeilDiv(narrow.width, kColumns));
  WithHalf(task.dtype, [&](auto element) {
    using T = decltype(element);
    Launch(SumOuterProducts<T>, {blocks, kThreads, sizeof(Shared<T, false, false>)}, gpu,
           task.groups, wide, narrow, static_cast<T*>(task.output),
           tokens_are_wide != task.transposed);
  });
}

}  // namespace paddle_moe

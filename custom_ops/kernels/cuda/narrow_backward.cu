// One block streams a chunk of one group's rows, in one slice of their columns, and has a share of
// both results. A second kernel adds the shares up, over the slices for one and the chunks for the
// other.
#include "kernels/cuda/narrow.cuh"

namespace paddle_moe::narrow {
namespace {

constexpr int kRank = kFragment;  // At most.
constexpr int kChunkRows = 1280, kSliceColumns = 512;
constexpr int kStepRows = kWarpSize;  // Each lane looks up one row.

template <typename T>
struct Shared {
  struct Stage {
    Box<T, kStepRows, kSliceColumns> grads;
    Box<T, kStepRows, 2 * kRank> narrowed;  // Half of it is padding, which fills the block.
  } stages[kStages];
  float of_warps[kWarps][kStepRows][kRank];
};
static_assert(2 * (sizeof(Shared<__half>) + 1024) <= 228 * 1024, "two blocks fit a multiprocessor");

struct Shares {
  Chunks<kChunkRows> chunks;
  int32_t num_slices;
  float* narrowed_grads;  // [slices, rows, kRank]
  float* b_grads;         // [chunks, kRank, slices * kSliceColumns]

  MOE_HOST_DEVICE int64_t padded_width() const { return int64_t{num_slices} * kSliceColumns; }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) MultiplyBoth(BackpropFactor task, Shares shares) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  PdlTriggerThenWait();
  const int slice = blockIdx.y, first_column = slice * kSliceColumns;
  const auto chunk = shares.chunks[blockIdx.x];
  if (chunk.begin == chunk.end) return;
  const Rows grads = task.b_grads.tokens, narrowed = task.b_grads.rows;
  constexpr int kAcross = kSliceColumns / kWarps / kFragment, kDown = kStepRows / kFragment;
  const int warp = threadIdx.x / kWarpSize, column = warp * kAcross * kFragment;

  // B's slice stays in registers. It comes by way of the stage that is filled last.
  auto& staged = shared.stages[kStages - 1].grads;
  const T* b = static_cast<const T*>(task.narrowed_grads.weights.data);
  staged.Fill({b + int64_t{chunk.group} * narrowed.width * grads.width, grads.width}, 0,
              narrowed.width, first_column);
  uint4 factor[kAcross];

  // An index is looked up a step ahead of its copies.
  const auto look_up = [&](int step) {
    const int row = step * kStepRows + Lane();
    return row < chunk.end - chunk.begin ? grads.Source(chunk.begin + row) : -1;
  };
  int32_t source = look_up(0);
  const int steps = CeilDiv(chunk.end - chunk.begin, kStepRows);
  const auto load = [&](int step) {
    if (step < steps) {
      auto& stage = shared.stages[step % kStages];
      stage.grads.Fill(grads, first_column,
                       [&](int row) { return __shfl_sync(kAllLanes, source, row); });
      stage.narrowed.Fill(narrowed, chunk.begin + step * kStepRows, chunk.end, 0);
      source = look_up(step + 1);
    }
    __pipeline_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) load(step);
  __pipeline_wait_prior(kStages - 2);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    factor[j] = staged.template Fragment<Side::kRight, true>(0, column + j * kFragment);
  }

  Square<T> b_sums[kAcross];
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    load(step + kStages - 1);
    const auto& stage = shared.stages[step % kStages];
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const int row = i * kFragment;
      const uint4 inputs = stage.narrowed.template Fragment<Side::kLeft, false>(0, row);
      Square<T> sums;
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const int first = column + j * kFragment;
        sums.Add(stage.grads.template Fragment<Side::kLeft, true>(row, first), factor[j]);
        b_sums[j].Add(inputs, stage.grads.template Fragment<Side::kRight, false>(first, row));
      }
      sums.Store(shared.of_warps[warp][row], kRank);
    }
    __syncthreads();
    static_assert(kStepRows * kRank == 4 * kThreads);
    float4 sum = {};
    for (const auto& of_warp : shared.of_warps) {
      const float4 part = reinterpret_cast<const float4*>(of_warp)[threadIdx.x];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const int64_t row = int64_t{chunk.begin} + step * kStepRows;
    float* to =
        shares.narrowed_grads + (slice * int64_t{task.b_grads.groups.max_rows} + row) * kRank;
    if (row + threadIdx.x * 4 / kRank < chunk.end) reinterpret_cast<float4*>(to)[threadIdx.x] = sum;
  }

  float* to = shares.b_grads + blockIdx.x * kRank * shares.padded_width() + first_column + column;
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    b_sums[j].Store(to + j * kFragment, shares.padded_width());
  }
}

template <typename T>
__device__ void AddUp(const float* first, int64_t stride, int count, T* output) {
  Floats sum = {};
  for (int share = 0; share < count; ++share) {
    const Floats part = Widen(*reinterpret_cast<const Pack<float>*>(first + share * stride));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum.at[i] += part.at[i];
  }
  *reinterpret_cast<Pack<T>*>(output) = Round<T>(sum);
}

// A thread for each pack of the narrowed gradients, and then for each of B's.
template <typename T>
__global__ void AddShares(BackpropFactor task, Shares shares) {
  PdlTriggerThenWait();
  const Groups& groups = task.b_grads.groups;
  const int32_t rank = task.b_grads.rows.width, width = task.b_grads.tokens.width;
  int64_t at = ThreadIndex() * kPackSize;
  if (const int64_t row = at / rank; row < groups.max_rows) {
    if (row < groups.Begin(0) || row >= groups.Begin(groups.count)) return;
    return AddUp(shares.narrowed_grads + row * kRank + at % rank, int64_t{groups.max_rows} * kRank,
                 shares.num_slices, static_cast<T*>(task.narrowed_grads.output) + at);
  }
  at -= int64_t{groups.max_rows} * rank;
  const int64_t group = at / width / rank, stride = kRank * shares.padded_width();
  if (group >= groups.count) return;
  const float* first = shares.b_grads + shares.chunks.FirstOf(group) * stride;
  AddUp(first + at / width % rank * shares.padded_width() + at % width, stride,
        shares.chunks.InUseOf(group), static_cast<T*>(task.b_grads.output) + at);
}

template <typename T>
__global__ void MultiplyByScores(ScoreRows task) {
  PdlTriggerThenWait();
  const int64_t at = ThreadIndex(), row = at / task.rows.width;
  if (row < task.groups.Begin(0) || row >= task.groups.Begin(task.groups.count)) return;
  const float value = static_cast<const T*>(task.rows.data)[at];
  static_cast<T*>(task.output)[at] = T(static_cast<const float*>(task.row_scores)[row] * value);
}

}  // namespace
}  // namespace paddle_moe::narrow

namespace paddle_moe {

using namespace narrow;

void Run(const BackpropFactor& task, const Gpu& gpu) {
  const Groups groups = task.b_grads.groups;
  const int32_t rank = task.b_grads.rows.width, width = task.b_grads.tokens.width;
  if (rank > kRank || !HasKernel(task.b_grads.dtype, groups, width, rank, gpu)) {
    Run(task.narrowed_grads, gpu);
    return Run(task.b_grads, gpu);
  }
  Shares shares{{groups}, CeilDiv(width, kSliceColumns)};
  shares.narrowed_grads = gpu.Scratch<float>(int64_t{shares.num_slices} * groups.max_rows * kRank);
  shares.b_grads = gpu.Scratch<float>(shares.chunks.count() * shares.padded_width() * kRank);
  const int64_t packs = (groups.max_rows + int64_t{groups.count} * width) * rank / kPackSize;
  WithHalf(task.b_grads.dtype, [&](auto element) {
    using T = decltype(element);
    const Grid grid{dim3(shares.chunks.count(), shares.num_slices), kThreads, sizeof(Shared<T>)};
    Launch(MultiplyBoth<T>, grid, gpu, task, shares);
    Launch(AddShares<T>, Cover(packs), gpu, task, shares);
  });
}

void Run(const ScoreRows& task, const Gpu& gpu) {
  WithElement(task.dtype, [&](auto element) {
    const Grid grid = Cover(task.groups.max_rows, task.rows.width);
    Launch(MultiplyByScores<decltype(element)>, grid, gpu, task);
  });
}

}  // namespace paddle_moe

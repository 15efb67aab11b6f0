// Routing a few tokens takes as long as its chain of trips to memory. So the router's product is
// spread thinly over many blocks, and one block then does all the rest in shared memory.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/warp_gating.cuh"
#include "kernels/route_tokens.h"

namespace paddle_moe::cuda {
namespace {

constexpr int kMostTokens = 8, kMostLogits = 2048, kMostSlots = 256;

// A block multiplies one token by one split of the weights' rows, for a tile of the experts.
constexpr int kSplits = 16, kTileExperts = 64, kProductWarps = 8;
constexpr int kLanesPerRow = kTileExperts / kPackSize;
constexpr int kRowsPerPass = kProductWarps * kWarpSize / kLanesPerRow;

template <typename T>
__global__ void __launch_bounds__(kProductWarps* kWarpSize)
    MultiplySplits(Matrix<const T> tokens, Matrix<const T> weights, int depth, int width,
                   float* parts) {
  constexpr int kBatch = 4;  // Loads in flight.
  __shared__ __align__(16) float sums[kProductWarps][kTileExperts];
  const int split = blockIdx.y, token = blockIdx.z, first_expert = blockIdx.x * kTileExperts;
  const int within = threadIdx.x % kLanesPerRow * kPackSize;
  PdlTriggerThenWait();
  Floats sum = {};
  for (int first = split * kBatch * kRowsPerPass + threadIdx.x / kLanesPerRow; first < depth;
       first += kSplits * kBatch * kRowsPerPass) {
    Pack<T> packs[kBatch];
    float factors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsPerPass;
      const Extent<true> extent{row < depth && first_expert + within < width};
      packs[i] = extent.Load(weights.At(row, first_expert + within));
      factors[i] = row < depth ? float(*tokens.At(token, row)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Floats values = Widen(packs[i]);
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) sum.at[j] += factors[i] * values.at[j];
    }
  }
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) {
#pragma unroll
    for (int step = kLanesPerRow; step < kWarpSize; step *= 2) {
      sum.at[j] += __shfl_xor_sync(kAllLanes, sum.at[j], step);
    }
    if (Lane() < kLanesPerRow) sums[threadIdx.x / kWarpSize][within + j] = sum.at[j];
  }
  __syncthreads();
  const int expert = first_expert + threadIdx.x;
  if (threadIdx.x >= kTileExperts || expert >= width) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kProductWarps; ++warp) total += sums[warp][threadIdx.x];
  parts[(split * gridDim.z + token) * width + expert] = total;
}

constexpr int kThreads = 512;
static_assert(kMostSlots <= kThreads / 2 && kMostTokens * kWarpSize <= kThreads);

// Each slot finds its row by counting those before it, and dropped ones come last. Meanwhile, other
// threads find the offsets.
__device__ void SortFew(const SortSlots& sort, const int64_t* ids, const float* scores) {
  const int size = sort.slots.size, slot = threadIdx.x;
  const bool has_slot = slot < kMostSlots;
  const auto expert_of = [&](int any) {
    return static_cast<uint32_t>(sort.slots.ExpertOf(ids[any]));
  };
  const auto count_before = [&](uint32_t expert, int place) {
    int count = 0;
#pragma unroll 8
    for (int other = 0; other < size; ++other) count += expert_of(other) < expert + (other < place);
    return count;
  };
  if (!has_slot) {
    for (int e = slot - kMostSlots; e <= sort.slots.num_experts; e += kThreads - kMostSlots) {
      sort.offsets[e] = count_before(e, 0);
    }
  } else if (slot < size) {
    const int row = expert_of(slot) == UINT32_MAX ? -1 : count_before(expert_of(slot), slot);
    sort.slot_rows[slot] = row;
    if (row < 0) return;
    sort.row_tokens.Set(row, slot / sort.top_k);
    sort.row_scores.Set(row, scores[slot]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ChooseAndSort(const float* parts, const __grid_constant__ ChooseExperts task,
                  const __grid_constant__ SortSlots sort) {
  __shared__ float logits[kMostLogits], scores[kMostSlots];
  __shared__ int64_t ids[kMostSlots];
  const Gating& gating = task.gating;
  const int num_logits = gating.num_tokens * gating.num_experts;
  PdlTriggerThenWait();
#pragma unroll 1
  for (int i = threadIdx.x; i < num_logits; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) sum += parts[split * num_logits + i];
    logits[i] = sum;
  }
  __syncthreads();
  if (const int token = threadIdx.x / kWarpSize; token < gating.num_tokens) {
    ChooseExperts nearby = task;
    nearby.logits = logits, nearby.ids = ids, nearby.scores = scores;
    Token(gating, token).Choose<T>(nearby);
  }
  __syncthreads();

  if (sort.offsets) SortFew(sort, ids, scores);
  // The last threads have had the least to do.
  const int thread = kThreads - 1 - threadIdx.x;
  if (thread < gating.NumSlots()) {
    task.ids[thread] = ids[thread], static_cast<float*>(task.scores)[thread] = scores[thread];
  }
#pragma unroll 1
  for (int i = thread; i < num_logits; i += kThreads)
    static_cast<float*>(task.logits)[i] = logits[i];
  if (thread == 0) *static_cast<float*>(task.loss) = 0;
  if (!task.counts) return;
#pragma unroll 1
  for (int i = thread; i < gating.NumCounts(); i += kThreads) task.counts[i] = 0;
}

bool AreFew(const Gating& gating) {
  return gating.num_tokens > 0 && gating.num_tokens <= kMostTokens &&
         gating.num_tokens * gating.num_experts <= kMostLogits && gating.NumSlots() <= kMostSlots &&
         gating.num_experts % kPackSize == 0;
}

}  // namespace
}  // namespace paddle_moe::cuda

void paddle_moe::Run(const RouteTokens& task, const Gpu& gpu) {
  using namespace cuda;
  const Gating& gating = task.choice.gating;
  if (!AreFew(gating)) return task.RunOneByOne(gpu);
  const int32_t depth = task.product.input.width, width = gating.num_experts;
  float* parts = gpu.Scratch<float>(kSplits * gating.num_tokens * width);
  const dim3 blocks(CeilDiv(width, kTileExperts), kSplits, gating.num_tokens);
  WithElement(gating.dtype, [&](auto element) {
    using T = decltype(element);
    Launch(MultiplySplits<T>, {blocks, kProductWarps * kWarpSize}, gpu,
           Matrix<const T>(task.product.input.data, depth),
           Matrix<const T>(task.product.weights.data, width), depth, width, parts);
    Launch(ChooseAndSort<T>, {1, kThreads}, gpu, parts, task.choice,
           task.sort ? *task.sort : SortSlots{});
  });
}

// One warp takes one token.
#include <algorithm>

#include "kernels/cuda/warp_gating.cuh"

namespace paddle_moe::cuda {
namespace {

__device__ int64_t TokenIndex() { return ThreadIndex() / kWarpSize; }

template <typename T>
__global__ void Choose(const __grid_constant__ ChooseExperts task) {
  PdlTriggerThenWait();
  if (ThreadIndex() == 0) *static_cast<float*>(task.loss) = 0;
  if (task.counts) {
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    for (int64_t i = ThreadIndex(); i < task.gating.NumCounts(); i += threads) task.counts[i] = 0;
  }
  if (TokenIndex() < task.gating.num_tokens) Token(task.gating, TokenIndex()).Choose<T>(task);
}

// One block counts one window of experts in one chunk of one run. Only whole numbers are added, so
// their order does not matter.
constexpr int kCountThreads = 256, kChunkSlots = 8 * kCountThreads, kWindowSize = 4096;
static_assert(kChunkSlots % kCountThreads == 0);

__global__ void __launch_bounds__(kCountThreads) Count(RouterStatistics task, int run_chunks) {
  __shared__ int32_t counts[kWindowSize];
  const Gating& gating = task.gating;
  const int first = blockIdx.y * kWindowSize, size = min(kWindowSize, gating.num_experts - first);
  for (int e = threadIdx.x; e < size; e += kCountThreads) counts[e] = 0;
  __syncthreads();
  PdlWaitThenTrigger();

  const int64_t run = blockIdx.x / run_chunks, run_slots = gating.run_length * gating.top_k;
#pragma unroll
  for (int i = 0; i < kChunkSlots; i += kCountThreads) {
    const int64_t slot = int64_t{blockIdx.x % run_chunks} * kChunkSlots + i + threadIdx.x;
    const int64_t e = slot < run_slots ? task.ids[run * run_slots + slot] - first : -1;
    if (e >= 0 && e < size) atomicAdd(&counts[e], 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < size; e += kCountThreads) {
    if (counts[e] == 0) continue;
    atomicAdd(&task.counts[run * gating.num_experts + first + e], counts[e]);
    if (task.tally) atomicAdd(&task.tally[first + e], counts[e]);
  }
}

constexpr int kSumWarps = 32, kSumThreads = kSumWarps * kWarpSize;
static_assert(kSumWarps == kWarpSize, "each lane reads one warp's sum");

// The sum of one value from each of the block's warps, in every lane of the first.
template <typename Value>
__device__ Value SumOverWarps(Value value) {
  __shared__ Value values[kSumWarps];
  __syncthreads();
  if (Lane() == 0) values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return LaneSum(values[Lane()]);
}

// The last block to finish adds up all blocks' terms, in a fixed order. Until then, the count of
// real tokens counts the finished blocks.
__global__ void __launch_bounds__(kSumThreads)
    SumTerms(const __grid_constant__ RouterStatistics task, Token::Terms* block_terms) {
  if (task.gating.balance_weight != 0) PdlTriggerThenWait();  // Nothing else needs the counts.
  Token::Terms terms;
  if (TokenIndex() < task.gating.num_tokens) terms = Token(task.gating, TokenIndex()).TermsOf(task);
  terms = {SumOverWarps(terms.real), SumOverWarps(terms.loss), SumOverWarps(terms.entropy)};
  PdlTriggerThenWait();
  bool is_last = false;
  if (threadIdx.x == 0) {
    block_terms[blockIdx.x] = terms;
    __threadfence();
    is_last = atomicAdd(&task.counts[task.gating.NumCounts() - 1], 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(is_last)) return;

  double tokens = 0, loss = 0, entropy = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += kSumThreads) {
    const volatile Token::Terms& block = block_terms[i];
    tokens += block.real, loss += block.loss, entropy += block.entropy;
  }
  const auto total = [](double sum) { return SumOverWarps(LaneSum(sum)); };
  tokens = total(tokens), loss = total(loss), entropy = total(entropy);
  if (threadIdx.x == 0) RecordTotals<float>(task, tokens, loss, entropy);
}

__global__ void RecordWholeMean(RouterStatistics task) {
  PdlTriggerThenWait();
  RecordMean<float>(task, task.loss_parts[kLossTokens], task.loss_parts[kLossSum]);
}

template <typename T>
__global__ void Backprop(const __grid_constant__ LogitGradient task) {
  PdlTriggerThenWait();
  if (TokenIndex() < task.gating.num_tokens) Token(task.gating, TokenIndex()).Backprop<T>(task);
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

using namespace cuda;

void Run(const ChooseExperts& task, const Gpu& gpu) {
  const Grid grid = Cover(std::max(1, task.gating.num_tokens), kWarpSize);
  WithElement(task.gating.dtype,
              [&](auto element) { Launch(Choose<decltype(element)>, grid, gpu, task); });
}

void Run(const CountChoices& task, const Gpu& gpu) {
  const Gating& gating = task.gating;
  if (gating.num_tokens == 0) return;
  const int run_chunks = CeilDiv(gating.run_length * gating.top_k, kChunkSlots);
  const dim3 chunks(gating.NumRuns() * run_chunks, CeilDiv(gating.num_experts, kWindowSize));
  Launch(Count, {chunks, kCountThreads}, gpu, task, run_chunks);
}

void Run(const SumTokenTerms& task, const Gpu& gpu) {
  const int32_t blocks = CeilDiv(task.gating.num_tokens, kSumWarps);
  if (blocks == 0) return;
  auto* terms = gpu.Scratch<Token::Terms>(blocks);
  Launch(SumTerms, {dim3(blocks), kSumThreads}, gpu, task, terms);
}

void Run(const RecordLoss& task, const Gpu& gpu) { Launch(RecordWholeMean, {1, 1}, gpu, task); }

void Run(const LogitGradient& task, const Gpu& gpu) {
  const Grid grid = Cover(task.gating.num_tokens, kWarpSize);
  WithElement(task.gating.dtype,
              [&](auto element) { Launch(Backprop<decltype(element)>, grid, gpu, task); });
}

}  // namespace paddle_moe

// One warp takes one token.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/gating.h"

namespace paddle_moe::cuda {
namespace {

// Keys order as their logits do, with NaN on top and -0 equal to 0. No logit has the key 0.
__device__ uint32_t KeyOf(float logit) {
  if (isnan(logit)) return UINT32_MAX;
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float LogitOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key);
}

__device__ uint32_t LaneMax(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
#endif
}

struct Choice {
  uint32_t key;
  int32_t expert;

  __device__ bool Beats(Choice other) const {
    return key > other.key || (key == other.key && expert < other.expert);
  }
};

// Hands out a token's experts, best first. Each lane keeps its first keys in registers.
class Ranking {
 public:
  __device__ Ranking(const float* logits, int32_t size) : logits_(logits), size_(size) {
#pragma unroll
    for (int i = 0; i < kCached; ++i) {
      const int expert = i * kWarpSize + Lane();
      keys_[i] = expert < size ? KeyOf(logits[expert]) : 0;
    }
  }

  __device__ Choice Next() {
    Choice best{0, 0};
#pragma unroll
    for (int i = 0; i < kCached; ++i) {
      const int expert = i * kWarpSize + Lane();
      if (expert == last_.expert) keys_[i] = 0;
      if (keys_[i] > best.key) best = {keys_[i], expert};
    }
    for (int expert = kCached * kWarpSize + Lane(); expert < size_; expert += kWarpSize) {
      const Choice choice{KeyOf(logits_[expert]), expert};
      if (choice.key > best.key && last_.Beats(choice)) best = choice;
    }
    last_.key = LaneMax(best.key);
    last_.expert = ~LaneMax(best.key == last_.key ? ~best.expert : 0);
    return last_;
  }

 private:
  static constexpr int kCached = 4;
  const float* logits_;
  int32_t size_;
  uint32_t keys_[kCached];
  Choice last_{UINT32_MAX, -1};
};

__global__ void Choose(ChooseExperts task) {
  AwaitEarlierKernels();
  const Gating& gating = task.gating;
  const int64_t token = ThreadIndex() / kWarpSize;
  if (ThreadIndex() == 0) *static_cast<float*>(task.loss) = 0;
  if (token >= gating.num_tokens) return;
  float* logits = static_cast<float*>(task.logits) + token * gating.num_experts;
  float* scores = static_cast<float*>(task.scores) + token * gating.top_k;

  // Choice k belongs to lane k % 32, which parks its logit among the scores.
  Ranking ranking(logits, gating.num_experts);
  float largest = 0;
  for (int first = 0; first < gating.top_k; first += kWarpSize) {
    Choice mine{};
    for (int k = first; k < min(gating.top_k, first + kWarpSize); ++k) {
      const Choice choice = ranking.Next();
      if (k == 0) largest = LogitOf(choice.key);
      if (k == first + Lane()) mine = choice;
    }
    if (first + Lane() >= gating.top_k) break;
    task.ids[token * gating.top_k + first + Lane()] = mine.expert;
    scores[first + Lane()] = LogitOf(mine.key);
  }

  const auto sum_of_exponentials = [&](const float* values, int size) {
    float sum = 0;
    for (int i = Lane(); i < size; i += kWarpSize) sum += expf(values[i] - largest);
    return LaneSum(sum);
  };
  const auto softmax = [&](float* values, int size, float sum) {
    for (int i = Lane(); i < size; i += kWarpSize) values[i] = expf(values[i] - largest) / sum;
  };
  float sum = 0;
  if (gating.NeedsProbabilities()) {
    sum = sum_of_exponentials(logits, gating.num_experts);
    softmax(logits, gating.num_experts, sum);
  }
  if (gating.renormalize) sum = sum_of_exponentials(scores, gating.top_k);
  softmax(scores, gating.top_k, sum);
}

__device__ float DotCounts(const float* probabilities, const int32_t* counts, int32_t size) {
  float sum = 0;
  for (int e = Lane(); e < size; e += kWarpSize) sum += probabilities[e] * counts[e];
  return LaneSum(sum);
}

__global__ void TokenLosses(BalanceLoss task, float* losses) {
  AwaitEarlierKernels();
  const int32_t num_experts = task.gating.num_experts;
  const int64_t token = ThreadIndex() / kWarpSize;
  if (token >= task.gating.num_tokens) return;
  const float* p = static_cast<const float*>(task.probabilities) + token * num_experts;
  const float loss = DotCounts(p, task.counts, num_experts);
  if (Lane() == 0) losses[token] = loss;
}

constexpr int kSumThreads = kWarpSize * kWarpSize;

__global__ void __launch_bounds__(kSumThreads)
    SumLosses(const float* losses, int32_t size, double factor, float* total) {
  __shared__ double warp_sums[kWarpSize];
  AwaitEarlierKernels();
  double sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < size; i += kSumThreads) sum += losses[i];
  sum = LaneSum(sum);
  if (Lane() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = LaneSum(warp_sums[Lane()]);
  if (threadIdx.x == 0) *total = factor * sum;
}

template <typename T>
__global__ void Backprop(LogitGradient task, float balance_factor) {
  AwaitEarlierKernels();
  const Gating& gating = task.gating;
  const int32_t num_experts = gating.num_experts;
  const int64_t token = ThreadIndex() / kWarpSize, first_slot = token * gating.top_k;
  if (token >= gating.num_tokens) return;
  const int32_t top_k = task.score_grads ? gating.top_k : 0;
  const float* p = static_cast<const float*>(task.probabilities) + token * num_experts;
  const float* scores = static_cast<const float*>(task.scores) + first_slot;
  const float* score_grads = static_cast<const float*>(task.score_grads) + first_slot;
  T* grads = static_cast<T*>(task.logit_grads) + token * num_experts;

  const float balance = task.loss_grad.data ? float(task.loss_grad[0]) * balance_factor : 0;
  const bool balances = gating.HasBalanceLoss() && balance != 0;
  const float mean_count = balances ? DotCounts(p, task.counts, num_experts) : 0;
  float mean_grad = 0;
  for (int k = Lane(); k < top_k; k += kWarpSize) mean_grad += scores[k] * score_grads[k];
  mean_grad = LaneSum(mean_grad);

  // What every logit gets; a chosen one is then overwritten with its own share added.
  const auto common = [&](int64_t e) {
    const float grad = balances ? balance * p[e] * (task.counts[e] - mean_count) : 0;
    return gating.renormalize ? grad : grad - p[e] * mean_grad;
  };
  for (int e = Lane(); e < num_experts; e += kWarpSize) grads[e] = T(common(e));
  __syncwarp();
  const float baseline = gating.renormalize ? mean_grad : 0;
  for (int k = Lane(); k < top_k; k += kWarpSize) {
    const int64_t e = task.ids[first_slot + k];
    grads[e] = T(common(e) + scores[k] * (score_grads[k] - baseline));
  }
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

using namespace cuda;

void Run(const ChooseExperts& task, const Gpu& gpu) {
  Launch(Choose, Cover(std::max(1, task.gating.num_tokens), kWarpSize), gpu, task);
}

void Run(const BalanceLoss& task, const Gpu& gpu) {
  const int32_t size = task.gating.num_tokens;
  float* losses = gpu.Scratch<float>(size);
  Launch(TokenLosses, Cover(size, kWarpSize), gpu, task, losses);
  Launch(SumLosses, {dim3(1), kSumThreads}, gpu, losses, size, task.gating.BalanceFactor(),
         static_cast<float*>(task.loss));
}

void Run(const LogitGradient& task, const Gpu& gpu) {
  WithElement(task.gating.dtype, [&](auto element) {
    Launch(Backprop<decltype(element)>, Cover(task.gating.num_tokens, kWarpSize), gpu, task,
           task.gating.BalanceFactor());
  });
}

}  // namespace paddle_moe

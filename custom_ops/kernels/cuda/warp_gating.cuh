// A warp as the group of threads that gates one token.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/token_gating.h"

namespace paddle_moe::cuda {

// Keys order as their logits do, with NaN on top and -0 equal to 0. No logit has the key 0.
__device__ inline uint32_t KeyOf(float logit) {
  if (isnan(logit)) return UINT32_MAX;
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float LogitOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key);
}

__device__ inline uint32_t LaneMax(uint32_t value) {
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

struct Warp {
  using Real = float;
  using Total = float;
  static constexpr int kSize = kWarpSize;

  __device__ static int Lane() { return cuda::Lane(); }
  __device__ static void Sync() { __syncwarp(); }
  __device__ static float Sum(float value) { return LaneSum(value); }
  __device__ static float Max(float value) { return LogitOf(LaneMax(KeyOf(value))); }

  template <typename Take>
  __device__ static void Rank(const float* keys, int32_t size, int32_t count, Take take) {
    Ranking ranking(keys, size);
    for (int first = 0; first < count; first += kWarpSize) {
      int32_t mine = 0;
      for (int k = first; k < min(count, first + kWarpSize); ++k) {
        const int32_t expert = ranking.Next().expert;
        if (k == first + Lane()) mine = expert;
      }
      if (first + Lane() < count) take(first + Lane(), mine);
    }
  }
};

using Token = TokenGating<Warp>;

}  // namespace paddle_moe::cuda

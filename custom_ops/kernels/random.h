// Random numbers that depend only on a seed and a position, so on no device and no layout.
#pragma once

#include "kernels/task.h"

namespace paddle_moe {

// By the SplitMix64 generator. At one position, no two seeds give the same.
MOE_HOST_DEVICE uint64_t BitsAt(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Uniform in (-1, 1).
MOE_HOST_DEVICE float UniformAt(uint64_t seed, uint64_t position) {
  constexpr int32_t kSteps = 1 << 24;
  const auto step = static_cast<int32_t>(BitsAt(seed, position) >> 40);
  return static_cast<float>(2 * step + 1 - kSteps) / kSteps;
}

// output[i] = bound * UniformAt(seed, first + i)
struct FillUniform {
  int64_t seed;
  int64_t first;
  float bound;
  float* output;
  int64_t size;

  MOE_HOST_DEVICE void operator()(int64_t i) const {
    output[i] = bound * UniformAt(seed, first + i);
  }
};

// output[i] = input[i] * (1 + spread * UniformAt(*seed, first + i)); may work in place.
struct Jitter {
  DType dtype;
  const int64_t* seed;
  int64_t first;
  float spread;
  const void* input;
  void* output;
  int64_t size;

  template <typename Element, typename Real>
  MOE_HOST_DEVICE void Apply(int64_t i) const {
    const Real value = static_cast<Real>(static_cast<const Element*>(input)[i]);
    const Real noise = 1 + Real{spread} * UniformAt(*seed, first + i);
    static_cast<Element*>(output)[i] = Element(value * noise);
  }
};

void Run(const FillUniform&, Cpu);
void Run(const Jitter&, Cpu);

void Run(const FillUniform&, const Gpu&);
void Run(const Jitter&, const Gpu&);

}  // namespace paddle_moe

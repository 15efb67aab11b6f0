// Products of FP8 operands, for training. Values are E4M3. Each 1 x 128 of activations and
// gradients, and each 128 x 128 of weights, has a scale: the least power of two that brings it
// within E4M3's range. A product is summed in float32, and from there on is the 16-bit task's.
#pragma once

#include "kernels/gemm.h"

namespace paddle_moe {

constexpr int kFp8Block = 128;
constexpr int kScalesPerWord = 4;

// A scale is kept as the exponent field of its float32. This one stands for infinity, and makes
// every sum that meets its block NaN or infinite.
constexpr uint32_t kInfiniteScale = 255;

// `largest` is the block's largest magnitude, or a NaN, as the bits of a float32.
MOE_HOST_DEVICE uint32_t ScaleFor(uint32_t largest) {
  if (largest >= kInfiniteScale << 23) return kInfiniteScale;
  // E4M3 ends at 1.75 * 2^8, so a larger mantissa must carry into the exponent.
  const uint32_t exponent = (largest + 0x1fffff) >> 23;
  return exponent > 9 ? exponent - 8 : 1;
}

// Likewise an exponent field. That of an infinite scale leaves no value finite.
MOE_HOST_DEVICE uint32_t InverseOf(uint32_t scale) { return 254 - scale; }

// Whole words, since that is what a kernel copies.
MOE_HOST_DEVICE int32_t ScalesPerRow(int32_t width) {
  return CeilDiv(width, kFp8Block * kScalesPerWord) * kScalesPerWord;
}

struct Fp8Matrix {
  uint8_t* values = nullptr;  // [rows, width]
  uint8_t* scales = nullptr;  // [rows, ScalesPerRow(width)]; weights have a row for every 128.
  int64_t rows = 0;
  int32_t width = 0;
  int32_t pitch = 0, scale_pitch = 0;  // From one row to the next.
};

struct CastRows {
  DType dtype;
  const void* input;
  Fp8Matrix output;
};

struct ExpandRows {
  DType dtype;
  Fp8Matrix input;
  void* output;
};

// FP8 tensor cores read only along the sum, so each direction of a product needs its own copy.
//
// Paddle does not count an optimizer's writes, nor a collective's. So each band of 16 rows of a
// block has a fingerprint, the sum of `BitsAt(word, position)` over its 64-bit words. A change of
// one word always alters that, and any other change does but for a chance of 2^-64.
struct CastWeights {
  static constexpr int kSampleBytes = 16;
  static constexpr int kBands = 8;

  // Which blocks are cast.
  enum Choice {
    kAll,
    kChanged,                // Those with a new fingerprint.
    kChangedIfASampleShows,  // Likewise, but no block is read while every sample is as it was.
  };

  DType dtype;
  const void* weights;  // [groups, in, out]
  int32_t groups, in, out;
  Fp8Matrix forward;       // [groups * out, in]
  Fp8Matrix backward;      // [groups * in, out]; optional
  uint64_t* fingerprints;  // [blocks, kBands], of what the copies hold
  void* samples;           // [blocks, kSampleBytes], renewed by each task that has them; optional
  Choice choice;

  // Its first row in each copy, and its first column there.
  struct Block {
    int64_t forward_row, backward_row;
    int32_t forward_column, backward_column;
  };

  MOE_HOST_DEVICE int32_t NumBlocks() const {
    return groups * (in / kFp8Block) * (out / kFp8Block);
  }

  MOE_HOST_DEVICE Block BlockAt(uint32_t index) const {
    const uint32_t across = out / kFp8Block, down = in / kFp8Block, line = index / across;
    const int32_t row = line % down * kFp8Block, column = index % across * kFp8Block;
    return {int64_t{line / down} * out + column, int64_t{line} * kFp8Block, row, column};
  }

  // The element at which a block's sample starts. It moves from block to block.
  MOE_HOST_DEVICE int64_t SampleAt(uint32_t index) const {
    const Block block = BlockAt(index);
    const uint32_t place = index * 0x9e3779b1u;
    return (block.backward_row + (place >> 25)) * out + block.backward_column +
           (place >> 21) % 16 * 8;
  }
};

// A task of gemm.h, whose input and weights are read from their FP8 copies. It has no low-rank
// term.
template <typename Task>
struct InFp8 {
  Task task;
  Fp8Matrix input;    // Read through the task's index. Without one, its pitch is its width.
  Fp8Matrix weights;  // [groups * the product's width, the input's], with that pitch
  // For the next product: `activated`, in place of the task's, or `pre_activation_grads`, as well.
  Fp8Matrix output = {};
};

// A weight gradient sums over rows, so both operands are cast anew, with a scale for each column of
// each 128 rows of a group. Its output is aligned. The sums of its rows are not rounded.
struct Fp8WeightGradient : WeightGradient {};

void Run(const CastRows&, Cpu);
void Run(const ExpandRows&, Cpu);
void Run(const CastWeights&, Cpu);
void Run(const InFp8<Project>&, Cpu);
void Run(const InFp8<ProjectAndActivate>&, Cpu);
void Run(const InFp8<BackpropActivation>&, Cpu);
void Run(const Fp8WeightGradient&, Cpu);

// These take bfloat16, and need the Hopper kernels.
void Run(const CastRows&, const Gpu&);
void Run(const ExpandRows&, const Gpu&);
void Run(const CastWeights&, const Gpu&);
void Run(const InFp8<Project>&, const Gpu&);
void Run(const InFp8<ProjectAndActivate>&, const Gpu&);
void Run(const InFp8<BackpropActivation>&, const Gpu&);
void Run(const Fp8WeightGradient&, const Gpu&);

}  // namespace paddle_moe

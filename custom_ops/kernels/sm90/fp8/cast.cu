// The casts that no epilogue makes: of the tokens, of their gradients, and of the weights.
#include <algorithm>

#include "kernels/random.h"
#include "kernels/sm90/fp8/cast.cuh"

namespace paddle_moe {
namespace {

using namespace sm90;

constexpr int kCastThreads = kLanesPerBlock * kLanesPerBlock;  // Each has 8 x 8 of a block.
constexpr int kCastsPerMultiprocessor = 4;
constexpr int kSamplers = 128;

// A thread takes the same columns of two rows.
__global__ void CastRowPairs(Matrix<const Bfloat16> input, Fp8Writer output, int64_t rows,
                             uint32_t packs_per_row) {
  PdlTriggerThenWait();
  const int64_t first = ThreadIndex() / packs_per_row * 2;
  const int32_t column = ThreadIndex() % packs_per_row * kPackSize;
  Site<true> sites[2];
  Pack<Bfloat16> packs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sites[i] = {{first + i < rows}, 0, static_cast<int32_t>(first + i), column};
    packs[i] = sites[i].Load(input.At(sites[i].row, column));
  }
  output.Store(sites, packs);
}

__global__ void ExpandPacks(Fp8Matrix input, Matrix<Bfloat16> output, uint32_t packs_per_row) {
  PdlTriggerThenWait();
  const int64_t row = ThreadIndex() / packs_per_row;
  const int32_t column = ThreadIndex() % packs_per_row * kPackSize;
  if (row >= input.rows) return;
  const uint2 words = *reinterpret_cast<const uint2*>(input.values + row * input.pitch + column);
  const float scale = PowerOfTwo(input.scales[row * input.scale_pitch + column / kFp8Block]);
  const float4 low = WidenFp8(words.x), high = WidenFp8(words.y);
  Floats floats{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
#pragma unroll
  for (float& value : floats.at) value *= scale;
  Extent<true>{1}.Store(output.At(row, column), Round<Bfloat16>(floats));
}

__global__ void RenewSamples(CastWeights task, int32_t* changed) {
  static_assert(CastWeights::kSampleBytes == sizeof(uint4));
  PdlTriggerThenWait();
  bool differs = false;
  for (int index = ThreadIndex(); index < task.NumBlocks(); index += kSamplers * kCastThreads) {
    const uint4 now = *reinterpret_cast<const uint4*>(static_cast<const Bfloat16*>(task.weights) +
                                                      task.SampleAt(index));
    uint4& was = static_cast<uint4*>(task.samples)[index];
    if (changed) differs |= now.x != was.x || now.y != was.y || now.z != was.z || now.w != was.w;
    was = now;
  }
  differs = __syncthreads_or(differs);
  if (changed && threadIdx.x == 0) changed[blockIdx.x] = differs;
}

// Of the warp's band, in every lane. `first` is the position of this thread's first element.
MOE_INLINE uint64_t FingerprintOf(const Pack<Bfloat16> (&rows)[kPackSize], uint32_t first) {
  static_assert(CastWeights::kBands * kWarpSize == kCastThreads, "a warp holds one band");
  uint64_t sum = 0;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const uint4& words = rows[i].vectors[0];
    const uint64_t position = uint64_t{first} + i * kFp8Block;
    sum += BitsAt(uint64_t{words.y} << 32 | words.x, position);
    sum += BitsAt(uint64_t{words.w} << 32 | words.z, position + kPackSize / 2);
  }
  return LaneSum(sum);
}

// In every thread of the block.
MOE_INLINE uint32_t ScaleOfBlock(const Pack<Bfloat16> (&rows)[kPackSize]) {
  __shared__ uint32_t of_warps[kCastThreads / kWarpSize];
  __nv_bfloat162 largest = LargestPair(rows[0]);
#pragma unroll
  for (int i = 1; i < kPackSize; ++i) largest = __hmax2_nan(largest, LargestPair(rows[i]));
  uint32_t scale = ScalesFor<kWarpSize>(largest, largest).x;
  if (Lane() == 0) of_warps[threadIdx.x / kWarpSize] = scale;
  __syncthreads();
#pragma unroll
  for (const uint32_t other : of_warps) scale = max(scale, other);
  return scale;
}

MOE_INLINE void StoreValues(const Fp8Matrix& copy, int64_t row, int32_t column, uint2 values) {
  *reinterpret_cast<uint2*>(copy.values + row * copy.pitch + column) = values;
}

MOE_INLINE void StoreScale(const Fp8Matrix& copy, int64_t row, int32_t column, uint32_t scale) {
  copy.scales[row / kFp8Block * copy.scale_pitch + column / kFp8Block] = scale;
}

__global__ void __launch_bounds__(kCastThreads, kCastsPerMultiprocessor)
    CastBlocks(CastWeights task, const int32_t* changed) {
  __shared__ uint2 transposed[kFp8Block][kLanesPerBlock];
  PdlTriggerThenWait();
  if (changed && !__syncthreads_or(changed[threadIdx.x % kSamplers])) return;
  const int across = threadIdx.x % kLanesPerBlock, down = threadIdx.x / kLanesPerBlock;
  const int row = down * kPackSize, column = across * kPackSize;
  for (int index = blockIdx.x; index < task.NumBlocks(); index += gridDim.x) {
    const CastWeights::Block block = task.BlockAt(index);
    const Bfloat16* from = static_cast<const Bfloat16*>(task.weights) +
                           (block.backward_row + row) * task.out + block.backward_column + column;
    Pack<Bfloat16> rows[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) rows[i] = Extent<true>{1}.Load(from + i * task.out);
    uint64_t& stored = task.fingerprints[int64_t{index} * task.kBands + threadIdx.x / kWarpSize];
    const uint64_t was = Lane() == 0 && task.choice != task.kAll ? stored : 0;
    const uint64_t now = FingerprintOf(rows, row * kFp8Block + column);
    if (Lane() == 0) stored = now;
    if (task.choice != task.kAll && !__syncthreads_or(Lane() == 0 && now != was)) continue;
    const uint32_t scale = ScaleOfBlock(rows);

    uint2 rounded[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      rounded[i] = RoundToFp8(Divide(rows[i], scale));
      if (!task.backward.values) continue;
      StoreValues(task.backward, block.backward_row + row + i, block.backward_column + column,
                  rounded[i]);
    }
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) {
      const auto byte_of_four = [&](int first) {
        const auto word = [&](int i) {
          return j < 4 ? rounded[first + i].x : rounded[first + i].y;
        };
        const int pick = 0x40 + 0x11 * (j % 4);
        return __byte_perm(__byte_perm(word(0), word(1), pick), __byte_perm(word(2), word(3), pick),
                           0x5410);
      };
      transposed[column + j][down ^ across] = {byte_of_four(0), byte_of_four(4)};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      StoreValues(task.forward, block.forward_row + row + i, block.forward_column + column,
                  transposed[row + i][across ^ down]);
    }
    if (threadIdx.x > 0) continue;
    StoreScale(task.forward, block.forward_row, block.forward_column, scale);
    if (task.backward.values) {
      StoreScale(task.backward, block.backward_row, block.backward_column, scale);
    }
  }
}

}  // namespace

void Run(const CastRows& task, const Gpu& gpu) {
  const Fp8Matrix& output = task.output;
  const int packs_per_row = output.width / kPackSize;
  Launch(CastRowPairs, Cover(CeilDiv(output.rows, 2), packs_per_row), gpu,
         Matrix<const Bfloat16>(task.input, output.width), Fp8Writer(output), output.rows,
         packs_per_row);
}

void Run(const ExpandRows& task, const Gpu& gpu) {
  const int packs_per_row = task.input.width / kPackSize;
  Launch(ExpandPacks, Cover(task.input.rows, packs_per_row), gpu, task.input,
         Matrix<Bfloat16>(task.output, task.input.width), packs_per_row);
}

void Run(const CastWeights& task, const Gpu& gpu) {
  const bool compares_samples = task.choice == task.kChangedIfASampleShows;
  int32_t* changed = compares_samples ? gpu.Scratch<int32_t>(kSamplers) : nullptr;
  if (task.samples) Launch(RenewSamples, {kSamplers, kCastThreads}, gpu, task, changed);
  const int blocks = std::min(task.NumBlocks(), kCastsPerMultiprocessor * NumMultiprocessors());
  Launch(CastBlocks, {dim3(blocks), kCastThreads}, gpu, task, changed);
}

}  // namespace paddle_moe

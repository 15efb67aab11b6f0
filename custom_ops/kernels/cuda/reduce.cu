#include "kernels/cuda/pack.cuh"
#include "kernels/reduce.h"

namespace paddle_moe::cuda {
namespace {

// Loads in flight for each thread; these kernels only wait for memory.
constexpr int kBatch = 4;

template <typename T>
__device__ void AddScored(const Pack<T>& pack, float score, Floats& sum) {
  const Floats values = Widen(pack);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) sum.at[i] += score * values.at[i];
}

__device__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread makes one pack of one token. A short kernel has one wave of blocks, and takes as long
// as its trips to memory.
template <typename T, bool kAligned, bool kIsShort>
__global__ void SumSlots(Combine task) {
  constexpr int kSlots = kIsShort ? 2 * kBatch : kBatch;
  const int packs = CeilDiv(task.width, kPackSize);
  const int64_t place = ThreadIndex() / packs;
  const int column = ThreadIndex() % packs * kPackSize;
  // The weights may have pushed these out of L2. A prefetch yields no value, so it can be early.
  if (kIsShort && place < task.num_tokens && !task.tokens) {
    PrefetchToL2(task.slot_rows + place * task.top_k);
    if (task.scores) PrefetchToL2(static_cast<const float*>(task.scores) + place * task.top_k);
  }
  PdlTriggerThenWait();
  if (place >= task.num_tokens) return;
  const int64_t token = task.tokens ? task.tokens[place] : place;
  const T* rows = static_cast<const T*>(task.rows) + column;
  const float* all_scores = static_cast<const float*>(task.scores);
  const int64_t at = place * task.width + column;
  const Extent<kAligned> extent{task.width - column};
  const Pack<T> addend = extent.If(task.addend).Load(static_cast<const T*>(task.addend) + at);

  Floats sum = {};
  for (int first = 0; first < task.top_k; first += kSlots) {
    Pack<T> values[kSlots];
    float scores[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int64_t slot = token * task.top_k + first + i;
      const int64_t row = first + i < task.top_k ? task.slot_rows[slot] : -1;
      values[i] = extent.If(row >= 0).Load(rows + row * task.width);
      scores[i] = all_scores && row >= 0 ? all_scores[slot] : 1;
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) AddScored(values[i], scores[i], sum);
  }
  AddScored(addend, 1, sum);
  extent.Store(static_cast<T*>(task.output) + at, Round<T>(sum));
}

// One block sums one stripe of one group: its threads share out the rows, then add up.
constexpr int kStripePacks = 32, kRowLanes = 8;
constexpr int kStripeThreads = kStripePacks * kRowLanes;
constexpr int kStripeWidth = kStripePacks * kPackSize;
static_assert(kStripeWidth <= kStripeThreads, "one thread finishes each column");

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kStripeThreads) SumGroups(BiasGradient task) {
  __shared__ Floats sums[kRowLanes][kStripePacks];
  PdlTriggerThenWait();
  // The last groups first: their rows were written last, and may still be in L2.
  const int width = task.rows.width, stripes = CeilDiv(width, kStripeWidth);
  const int group = task.groups.count - 1 - blockIdx.x / stripes;
  const int first_column = blockIdx.x % stripes * kStripeWidth;
  const int pack = threadIdx.x % kStripePacks, row_lane = threadIdx.x / kStripePacks;
  const int column = first_column + pack * kPackSize;
  const T* rows = static_cast<const T*>(task.rows.data) + column;
  const float* row_scores = static_cast<const float*>(task.row_scores);

  Floats sum = {};
  const int64_t end = task.groups.End(group);
  for (int64_t first = int64_t{task.groups.Begin(group)} + row_lane; first < end;
       first += kBatch * kRowLanes) {
    Pack<T> values[kBatch];
    float scores[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = first + i * kRowLanes, source = row < end ? task.rows.Source(row) : 0;
      values[i] = Extent<kAligned>{row < end ? width - column : 0}.Load(rows + source * width);
      scores[i] = row_scores && row < end ? row_scores[row] : 1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) AddScored(values[i], scores[i], sum);
  }
  sums[row_lane][pack] = sum;
  __syncthreads();

  const int offset = threadIdx.x, output_column = first_column + offset;
  if (offset >= kStripeWidth || output_column >= width) return;
  float total = 0;
  for (const auto& stripe : sums) total += stripe[offset / kPackSize].at[offset % kPackSize];
  static_cast<T*>(task.output)[int64_t{group} * width + output_column] = T(total);
}

// `kLanes` threads make one slot's gradient.
template <typename T, int kLanes, bool kAligned>
__global__ void SumScoreParts(ScoreGradient task) {
  PdlTriggerThenWait();
  const int64_t slot = ThreadIndex() / kLanes;
  if (slot >= task.slots.size) return;
  const int lane = threadIdx.x % kLanes, width = task.output_grads.width;
  const int64_t row = task.slot_rows[slot];
  float sum = 0;
  if (row >= 0) {
    const float* parts = static_cast<const float*>(task.parts) + row * task.num_parts;
    for (int i = lane; i < task.num_parts; i += kLanes) sum += parts[i];
  }
  if (row >= 0 && task.bias) {
    const T* bias = static_cast<const T*>(task.bias) + int64_t{task.slots.Expert(slot)} * width;
    const T* grads = static_cast<const T*>(task.output_grads.data) + slot / task.top_k * width;
#pragma unroll kBatch
    for (int column = lane * kPackSize; column < width; column += kLanes * kPackSize) {
      const Extent<kAligned> extent{width - column};
      const Floats a = Widen(extent.Load(bias + column)), b = Widen(extent.Load(grads + column));
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum += a.at[i] * b.at[i];
    }
  }
  sum = LaneSum<kLanes>(sum);
  if (lane == 0) static_cast<float*>(task.score_grads)[slot] = sum;
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

using namespace cuda;

void Run(const Combine& task, const Gpu& gpu) {
  const Grid grid = Cover(task.num_tokens, CeilDiv(task.width, kPackSize));
  const bool is_short = task.top_k > kBatch && grid.blocks.x <= unsigned(NumMultiprocessors());
  WithElement(task.dtype, [&](auto element) {
    WithAlignment(task.width, [&](auto aligned) {
      using T = decltype(element);
      constexpr bool kAligned = decltype(aligned)::value;
      Launch(is_short ? SumSlots<T, kAligned, true> : SumSlots<T, kAligned, false>, grid, gpu,
             task);
    });
  });
}

void Run(const BiasGradient& task, const Gpu& gpu) {
  const Grid grid{dim3(task.groups.count * CeilDiv(task.rows.width, kStripeWidth)), kStripeThreads};
  WithElement(task.dtype, [&](auto element) {
    WithAlignment(task.rows.width, [&](auto aligned) {
      Launch(SumGroups<decltype(element), decltype(aligned)::value>, grid, gpu, task);
    });
  });
}

void Run(const ScoreGradient& task, const Gpu& gpu) {
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
    if (task.bias || task.num_parts >= kWarpSize) {
      WithAlignment(task.output_grads.width, [&](auto aligned) {
        Launch(SumScoreParts<T, kWarpSize, decltype(aligned)::value>,
               Cover(task.slots.size, kWarpSize), gpu, task);
      });
    } else {
      Launch(SumScoreParts<T, 1, false>, Cover(task.slots.size), gpu, task);
    }
  });
}

}  // namespace paddle_moe

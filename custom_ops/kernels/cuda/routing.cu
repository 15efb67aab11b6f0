// A stable counting sort in three steps: count the ids of each chunk, sum the counts over the
// chunks, then rank each id within its chunk. Only integers are added, so every run agrees.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.cuh"
#include "kernels/routing.h"

namespace paddle_moe::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// A block keeps counters for this many experts; further ones are another block's (blockIdx.y).
constexpr int kWindowBits = 10, kWindowSize = 1 << kWindowBits;
constexpr int kFewBits = 8;  // Each bit costs a vote, and few layers need more than these.
constexpr int kShortChunk = 2, kLongChunk = 16;  // Slots for each thread.
// A run is kWarps short chunks. There are few, so each block sums their counts itself, which spares
// a launch.
constexpr int kRunsAtOnce = 16;
static_assert(kLongChunk * kWarpSize == kShortChunk * kThreads, "a warp counts one chunk of a run");
static_assert(kFewBits <= kWindowBits);
static_assert(kWindowSize % kThreads == 0, "a pass over the experts stays within one window");

// What a block cannot know from its own chunk. Null where one block sees everything.
struct Counts {
  // The slots before each chunk: [E, chunks] with `totals`. Otherwise [chunks, E], and only those
  // of the chunk's own run.
  int32_t* table = nullptr;
  int32_t* totals = nullptr;   // [E]
  int32_t* of_runs = nullptr;  // [runs, E]
  int32_t num_experts = 0;

  struct OfExpert {
    int32_t before_chunk, total;
  };

  __device__ OfExpert Of(int expert) const {
    if (totals) return {table[int64_t{expert} * gridDim.x + blockIdx.x], totals[expert]};
    OfExpert sums = {table[blockIdx.x * num_experts + expert], 0};
    const int runs = CeilDiv<int>(gridDim.x, kWarps), own_run = blockIdx.x / kWarps;
    for (int first = 0; first < runs; first += kRunsAtOnce) {
#pragma unroll
      for (int run = first; run < first + kRunsAtOnce; ++run) {
        const int32_t count = run < runs ? of_runs[run * num_experts + expert] : 0;
        sums.total += count;
        if (run < own_run) sums.before_chunk += count;
      }
    }
    return sums;
  }
};

// A thread's slots. Each warp has a consecutive run of the chunk.
template <int kItems>
__device__ uint32_t SlotOf(int item) {
  return (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * kItems * kWarpSize + Lane() +
         item * kWarpSize;
}

// An expert's key is its place in the block's window.
struct Window {
  int first, size;

  __device__ explicit Window(const Slots& slots)
      : first(blockIdx.y * kWindowSize), size(min(kWindowSize, slots.num_experts - first)) {}
  __device__ bool Holds(int32_t key) const { return unsigned(key) < unsigned(size); }
};

template <int kItems>
__device__ void LoadKeys(const Slots& slots, Window window, int32_t (&keys)[kItems]) {
  const int32_t remaining = slots.size - SlotOf<kItems>(0);
  const auto load = [&](const auto* ids) {
    ids += SlotOf<kItems>(0);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      keys[i] = slots.ExpertOf(i * kWarpSize < remaining ? ids[i * kWarpSize] : -1) - window.first;
    }
  };
  slots.ids.is_wide ? load(static_cast<const int64_t*>(slots.ids.data))
                    : load(static_cast<const int32_t*>(slots.ids.data));
}

template <int kItems>
__global__ void __launch_bounds__(kThreads) CountChunks(Slots slots, int32_t* table) {
  __shared__ int32_t counts[kWindowSize];
  const Window window(slots);
  for (int e = threadIdx.x; e < window.size; e += kThreads) counts[e] = 0;
  PdlTriggerThenWait();
  int32_t keys[kItems];
  LoadKeys(slots, window, keys);
  __syncthreads();
#pragma unroll
  for (const int32_t key : keys) {
    if (window.Holds(key)) atomicAdd(&counts[key], 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < window.size; e += kThreads) {
    table[int64_t{window.first + e} * gridDim.x + blockIdx.x] = counts[e];
  }
}

// One block counts one run, whose experts all lie in one window.
__global__ void __launch_bounds__(kThreads) CountRuns(Slots slots, Counts counts) {
  __shared__ int32_t counters[kWarps][kWindowSize];
  int32_t* warp_counters = counters[threadIdx.x / kWarpSize];
  const Window window(slots);
  for (int e = Lane(); e < window.size; e += kWarpSize) warp_counters[e] = 0;
  PdlTriggerThenWait();
  int32_t keys[kLongChunk];
  LoadKeys(slots, window, keys);
  __syncwarp();
#pragma unroll
  for (const int32_t key : keys) {
    if (window.Holds(key)) atomicAdd(&warp_counters[key], 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < window.size; e += kThreads) {
    int32_t so_far = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      counts.table[(blockIdx.x * kWarps + w) * window.size + e] = so_far;
      so_far += counters[w][e];
    }
    counts.of_runs[blockIdx.x * window.size + e] = so_far;
  }
}

using BlockScan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// One block turns one expert's row of the table into its exclusive prefix sum.
__global__ void __launch_bounds__(kThreads) SumChunks(int32_t* table, int chunks, Integers totals) {
  __shared__ BlockScan::TempStorage storage;
  PdlWaitThenTrigger();
  int32_t* row = table + int64_t{blockIdx.x} * chunks;
  int32_t total = 0;
  for (int first = 0; first < chunks; first += kThreads) {
    const int chunk = first + threadIdx.x;
    int32_t before, sum;
    BlockScan(storage).ExclusiveSum(chunk < chunks ? row[chunk] : 0, before, sum);
    if (chunk < chunks) row[chunk] = total + before;
    total += sum;
    __syncthreads();
  }
  if (threadIdx.x == 0) totals.Set(blockIdx.x, total);
}

// The lanes whose keys agree with this one's in their lowest bits.
template <int kBits>
__device__ unsigned LanesWith(int32_t key) {
  unsigned others = 0;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    unsigned differing;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.ballot.b32 %0, p, 0xffffffff;\n"
        "@p not.b32 %0, %0; }"
        : "=r"(differing)
        : "r"(key & 1 << bit));
    others |= differing;
  }
  return ~others;
}

// Each slot's rank among its expert's slots in this warp. Leaves the warp's counts in `counters`.
template <int kBits, int kItems>
__device__ void RankInWarp(const int32_t (&keys)[kItems], Window window, int32_t* counters,
                           int32_t (&ranks)[kItems]) {
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool held = window.Holds(keys[i]);
    const unsigned peers = LanesWith<kBits>(keys[i]) & __ballot_sync(kAllLanes, held);
    int32_t& counter = counters[held ? keys[i] : 0];
    ranks[i] = counter + __popc(peers & ((1u << Lane()) - 1));
    __syncwarp();
    if (held && peers >> Lane() == 1) counter = ranks[i] + 1;  // The last of them.
    __syncwarp();
  }
}

// Turns the warps' counts into the rank of each warp's first slot of each expert. When sorting,
// ranks run on from one expert to the next, which makes them rows. `totals` gets the block's
// counts.
__device__ void StartWarps(int32_t (*counters)[kWindowSize], Window window, Counts counts,
                           int32_t* offsets, int32_t* totals) {
  __shared__ BlockScan::TempStorage storage;
  int32_t rows_so_far = 0;
  for (int first = offsets ? 0 : window.first; first < window.first + window.size;
       first += kThreads) {
    const int expert = first + threadIdx.x, key = expert - window.first;
    const bool held = window.Holds(key);
    auto [before_chunk, total] =
        counts.table && (held || key < 0) ? counts.Of(expert) : Counts::OfExpert{};
    int32_t start = 0, sum;
    if (offsets) {
      for (int w = 0; !counts.table && held && w < kWarps; ++w) total += counters[w][key];
      BlockScan(storage).ExclusiveSum(total, start, sum);
      __syncthreads();
      start += rows_so_far;
      rows_so_far += sum;
      if (held && blockIdx.x == 0) offsets[expert + 1] = start + total;
      if (held && blockIdx.x == 0 && expert == 0) offsets[0] = 0;
    }
    if (!held) continue;
    start += before_chunk;
    for (int w = 0; w < kWarps; ++w) {
      const int32_t count = counters[w][key];
      counters[w][key] = start;
      start += count;
    }
    totals[key] = start - counters[0][key];
  }
}

// In slot order, nearly every write would go to a line of its own. So a long chunk is first sorted
// in shared memory, in the place of its counters.
template <int kItems>
__device__ void RecordInRowOrder(const SortSlots& task, const int32_t (&keys)[kItems],
                                 const int32_t (&rows)[kItems], Window window,
                                 int32_t (*counters)[kWindowSize], int32_t* totals) {
  static_assert(kItems * kThreads * sizeof(int2) <= kWarps * sizeof(*counters));
  __shared__ BlockScan::TempStorage storage;
  int32_t* shifts = totals;  // From an expert's rows to their places in the sorted chunk.
  int32_t size = 0;
  for (int key = threadIdx.x; key - threadIdx.x < window.size; key += kThreads) {
    int32_t start, sum;
    BlockScan(storage).ExclusiveSum(key < window.size ? totals[key] : 0, start, sum);
    if (key < window.size) shifts[key] = size + start - counters[0][key];
    size += sum;
    __syncthreads();
  }
  int2* sorted = reinterpret_cast<int2*>(counters);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!window.Holds(keys[i])) continue;
    const int32_t slot = SlotOf<kItems>(i);
    sorted[rows[i] + shifts[keys[i]]] = {slot, rows[i]};
    if (task.slot_rows) task.slot_rows[slot] = rows[i];
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kThreads) task.RecordRow(sorted[i].x, sorted[i].y);
}

__device__ int32_t* OffsetsOf(const SortSlots& task) { return task.offsets; }
__device__ int32_t* OffsetsOf(const PruneSlots&) { return nullptr; }

template <int kItems, typename Task>
__global__ void __launch_bounds__(kThreads, 4) RankChunks(Task task, Counts counts) {
  __shared__ __align__(8) int32_t counters[kWarps][kWindowSize];
  __shared__ int32_t totals[kWindowSize];
  constexpr bool kSortsFirst = std::is_same_v<Task, SortSlots> && kItems == kLongChunk;
  int32_t* warp_counters = counters[threadIdx.x / kWarpSize];
  const Window window(task.slots);
  for (int e = Lane(); e < window.size; e += kWarpSize) warp_counters[e] = 0;
  __syncwarp();
  if (!counts.totals) PdlTriggerThenWait();  // Otherwise SumChunks has waited for the ids.

  int32_t keys[kItems], ranks[kItems];
  LoadKeys(task.slots, window, keys);
  window.size <= 1 << kFewBits ? RankInWarp<kFewBits>(keys, window, warp_counters, ranks)
                               : RankInWarp<kWindowBits>(keys, window, warp_counters, ranks);
  PdlTriggerThenWait();
  __syncthreads();
  StartWarps(counters, window, counts, OffsetsOf(task), totals);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (window.Holds(keys[i])) {
      ranks[i] += warp_counters[keys[i]];
      if (!kSortsFirst) task.Record(SlotOf<kItems>(i), window.first + keys[i], ranks[i]);
    } else if (keys[i] < 0 && blockIdx.y == 0 && SlotOf<kItems>(i) < task.slots.size) {
      task.Record(SlotOf<kItems>(i), -1, -1);
    }
  }
  if constexpr (kSortsFirst) RecordInRowOrder(task, keys, ranks, window, counters, totals);
}

// Calls `body` with the slots of one thread, and the grid. Short chunks finish sooner; long ones
// keep the table of counts small.
template <typename Body>
void WithChunks(const Slots& slots, Body body) {
  const auto call = [&](auto items) {
    const int chunks = std::max(1, CeilDiv(slots.size, items * kThreads));
    body(items, Grid{dim3(chunks, CeilDiv(slots.num_experts, kWindowSize)), kThreads});
  };
  const bool few = int64_t{slots.size} * std::max(slots.num_experts, kThreads) <= 1 << 26;
  few ? call(std::integral_constant<int, kShortChunk>{})
      : call(std::integral_constant<int, kLongChunk>{});
}

// Each expert's slots in all go to `totals`, if it is given.
Counts Count(const Slots& slots, const Gpu& gpu, Integers totals = {}) {
  Counts counts;
  WithChunks(slots, [&](auto items, Grid grid) {
    const int chunks = grid.blocks.x;
    const int64_t table_size = int64_t{slots.num_experts} * chunks;
    int32_t* table = gpu.Scratch<int32_t>(table_size + slots.num_experts);
    Launch(CountChunks<decltype(items)::value>, grid, gpu, slots, table);
    counts = {table, table + table_size};
    if (!totals.data) totals = {counts.totals};
    Launch(SumChunks, {dim3(slots.num_experts), kThreads}, gpu, table, chunks, totals);
  });
  return counts;
}

Counts CountInRuns(const Slots& slots, const Gpu& gpu) {
  const int runs = CeilDiv(slots.size, kLongChunk * kThreads);
  const int32_t per_chunk = runs * kWarps * slots.num_experts, per_run = runs * slots.num_experts;
  int32_t* table = gpu.Scratch<int32_t>(per_chunk + per_run);
  const Counts counts{table, nullptr, table + per_chunk, slots.num_experts};
  Launch(CountRuns, {dim3(runs), kThreads}, gpu, slots, counts);
  return counts;
}

template <typename Task>
void Rank(const Task& task, const Gpu& gpu) {
  WithChunks(task.slots, [&](auto items, Grid grid) {
    Counts counts;
    if (grid.blocks.y > 1 || items != kShortChunk) {
      counts = Count(task.slots, gpu);
    } else if (grid.blocks.x > 1) {
      counts = CountInRuns(task.slots, gpu);
    }
    Launch(RankChunks<decltype(items)::value, Task>, grid, gpu, task, counts);
  });
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

void Run(const CountSlots& task, const Gpu& gpu) { cuda::Count(task.slots, gpu, task.counts); }
void Run(const SortSlots& task, const Gpu& gpu) { cuda::Rank(task, gpu); }
void Run(const PruneSlots& task, const Gpu& gpu) { cuda::Rank(task, gpu); }
void Run(const GrantCapacity& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }
void Run(const DropSecondChoices& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }

}  // namespace paddle_moe

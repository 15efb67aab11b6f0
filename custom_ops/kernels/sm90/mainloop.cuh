// The one Hopper kernel. A producer warpgroup fills a ring of stages; two consumer warpgroups each
// multiply 64 of a tile's rows. docs/kernels.md explains the barriers.
#pragma once

#include "kernels/sm90/bulk_drain.cuh"
#include "kernels/sm90/column_sums.cuh"
#include "kernels/sm90/direct_drain.cuh"
#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/staged_drain.cuh"

namespace paddle_moe::sm90 {

constexpr int kConsumerWarps = 2 * kWarpsPerConsumer;
constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;
constexpr int kRegistersAtLaunch = 168;
constexpr int kRingBytes = 192 * 1024;

template <typename Element, typename ScheduleType, typename Left, typename Right, typename Epilogue,
          bool kTransposesOutput>
struct Gemm {
  using T = Element;
  using Schedule = ScheduleType;
  using Drain = std::conditional_t<
      std::is_same_v<typename Epilogue::Value, float>, DirectDrain<Epilogue, kTransposesOutput>,
      std::conditional_t<Left::kDeep, StagedDrain<Epilogue>, BulkDrain<T, kTransposesOutput>>>;
  static constexpr bool kGathers = Left::kGathers;
  static constexpr int kLoadingWarps = kGathers ? kProducerWarps : 1;
  static constexpr int kRunSteps = Left::kRunSteps;
  static constexpr bool kLeftDeep = Left::kDeep, kRightDeep = Right::kDeep;
  // A ragged reduction has the busier producer, and only ever a light epilogue.
  static constexpr int kProducerRegisters = kLeftDeep ? 56 : 72;
  static constexpr int kConsumerRegisters = (3 * kRegistersAtLaunch - kProducerRegisters) / 2;
  static constexpr int kLeftBytes = kTileRows / kBox * kBoxBytes;
  static constexpr int kRightBoxes = Drain::kTileColumns / kBox;
  static constexpr int kStageBytes = kLeftBytes + kRightBoxes * kBoxBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr bool kMaySumColumns = !kLeftDeep && !kTransposesOutput && kRightBoxes == 4;

  struct Shared {
    char ring[kRingBytes];
    char staging[kConsumerWarps * kWarpStagingBytes];
    uint64_t full[kStages];
    uint64_t empty[kStages];
    Tile tiles[kStages];  // Of the stages that begin one.
    typename Schedule::Table table;
  };

  Left left;
  Right right;
  Epilogue epilogue;
  Extents extents;
  Destination destination;
  void* column_sums = nullptr;  // [groups, columns], of the right operand
};

// A place in the ring.
template <typename G>
struct Cursor {
  using Shared = typename G::Shared;
  uint32_t base;  // The address of Shared.
  int stage = 0;
  int lap = 0;

  MOE_INLINE uint32_t Left() const { return base + stage * G::kStageBytes; }
  MOE_INLINE uint32_t Right() const { return Left() + G::kLeftBytes; }
  MOE_INLINE uint32_t Full() const {
    return base + offsetof(Shared, full) + stage * sizeof(uint64_t);
  }
  MOE_INLINE uint32_t Empty() const { return Full() + sizeof(Shared::full); }
  MOE_INLINE void AwaitFull() const { AwaitPhase(Full(), lap); }
  MOE_INLINE void AwaitEmpty() const { AwaitPhase(Empty(), lap ^ 1); }  // Passes on the first lap.
  // Through lane 0, which is also the lane that hands the stage back.
  MOE_INLINE Tile ReadTile() const {
    const uint32_t at = base + offsetof(Shared, tiles) + stage * sizeof(Tile);
    const uint4 a = LoadSharedIf(Lane() == 0, at);
    const uint4 b = LoadSharedIf(Lane() == 0, at + sizeof(uint4));
    Tile tile{Uniform(a.x), Uniform(a.y), Uniform(a.z), Uniform(a.w), Uniform(b.x)};
    if (G::kGathers && G::kLeftDeep) tile.warp_rows = Uniform(b.y);
    if (G::kMaySumColumns) tile.sums_columns = Uniform(b.z);
    return tile;
  }
  MOE_INLINE void Advance() {
    if (++stage == G::kStages) stage = 0, lap ^= 1;
  }
};

// By one thread of each loading warp. The blocks of a pair each fetch half of the right operand,
// for both.
template <typename G>
MOE_INLINE void StartBoxes(const G& gemm, const Work& work, int step, const Cursor<G>& cursor,
                           Tile* tiles, int warp) {
  if (warp == 0) {
    if (step == 0) tiles[cursor.stage] = work.tile;
    ArriveAndExpect(cursor.Full(), G::kStageBytes - (G::kGathers ? G::kLeftBytes : 0));
  }
  if constexpr (!G::kGathers) gemm.left.Start(work, step, cursor.Left(), cursor.Full());
#pragma unroll
  for (int first = 0; first < G::kRightBoxes; first += G::kLoadingWarps) {
    const int box = first + warp;
    if (box >= G::kRightBoxes) break;
    const uint32_t to = cursor.Right() + box * kBoxBytes;
    const int3 at = gemm.right.Box(work, step, box);
    if (!work.paired) {
      CopyBox(to, gemm.right.map, at, cursor.Full());
    } else if (box / (G::kRightBoxes / 2) == ClusterRank()) {
      CopyBoxToPair(to, gemm.right.map, at, cursor.Full());
    }
  }
}

template <typename G>
MOE_INLINE void Produce(const G& gemm, typename G::Shared& shared, uint32_t base, int warp) {
  typename G::Schedule schedule(gemm.extents, shared.table);
  Cursor<G> cursor{base};
  const auto& left = gemm.left;
  Work work = schedule.Next();
  int2 upcoming = left.LookUp(work, 0, warp);
  while (work.tile.steps > 0) {
    const Work next = schedule.Next();
    for (int step = 0; step < work.tile.steps;) {
      const int2 looked_up = upcoming;
      auto sources = left.HandOut(looked_up, 0);
      const int end = step + min(G::kRunSteps, work.tile.steps - step);
      upcoming = end < work.tile.steps ? left.LookUp(work, end, warp) : left.LookUp(next, 0, warp);
#pragma unroll 1
      for (; step < end; ++step, cursor.Advance()) {
        cursor.AwaitEmpty();
        if (ElectOneLane()) StartBoxes(gemm, work, step, cursor, shared.tiles, warp);
        if constexpr (G::kGathers) {
          left.Gather(work, step, warp, sources, cursor.Left());
          ArriveAfterCopies(cursor.Full());
          if (!G::kLeftDeep) sources = left.HandOut(looked_up, step + 1);
        }
      }
    }
    work = next;
  }
  cursor.AwaitEmpty();
  if (warp == 0 && ElectOneLane()) {
    shared.tiles[cursor.stage] = {};
    ArriveAndExpect(cursor.Full(), 0);
  }
  if constexpr (G::kGathers) ArriveAfterCopies(cursor.Full());
}

template <typename G, int kCount>
MOE_INLINE void StartMmas(float (&sums)[kCount], const Cursor<G>& cursor, int consumer, bool adds) {
  BeginMmas();
#pragma unroll
  for (int slice = 0; slice < kStepDepth / kMmaDepth; ++slice) {
    Mma<typename G::T, G::kLeftDeep, G::kRightDeep>(
        sums, Descriptor<G::kLeftDeep>(cursor.Left() + consumer * kBoxBytes, slice),
        Descriptor<G::kRightDeep>(cursor.Right(), slice), adds || slice > 0);
  }
  CommitMmas();
}

template <typename G>
MOE_INLINE void Consume(const G& gemm, uint32_t base, int warp) {
  constexpr unsigned kRounds = G::Drain::kRounds;
  const int consumer = warp / kWarpsPerConsumer;
  typename G::Drain drain(gemm.epilogue, gemm.destination, base + kRingBytes, warp);
  Cursor<G> cursor{base};
  const auto release = [&](bool wanted, uint32_t empty) {
    ArriveInBothIf(wanted && Lane() == 0, empty, ClusterRank() ^ 1);
  };

  float sums[G::Drain::kTileColumns / 2] = {};
  while (true) {
    cursor.AwaitFull();
    const Tile tile = cursor.ReadTile();
    if (tile.steps == 0) break;
    const bool has_rows = tile.rows > consumer * kWarpsPerConsumer * tile.warp_rows;
    drain.Expect(tile);
    ColumnSums<typename G::T> column_sums(G::kMaySumColumns && gemm.column_sums, tile, warp);
    uint32_t in_use = 0;
    const auto multiply = [&](int step) {
      cursor.AwaitFull();
      if (has_rows) StartMmas(sums, cursor, consumer, step > 0);
      AwaitMmas<1>();
      release(step > 0, in_use);
      column_sums.Add(cursor.Right());
      in_use = cursor.Empty();
      cursor.Advance();
    };

    // The last tile's rounds are spread evenly over this one's steps, and its traffic with them.
    // Idle warps go through them too: a warpgroup must reach each MMA along one path.
#pragma unroll 1
    for (int round = 1, step = 0; round <= kRounds; ++round) {
      const int end = (round * tile.steps + kRounds - 1) / kRounds;
      const auto inputs = drain.FetchNext();
      if (step < end) multiply(step++);
      if (drain.IsBusy()) drain.Advance();
#pragma unroll 1
      while (step < end) multiply(step++);
      drain.Keep(inputs);
    }
    AwaitMmas<0>();
    Settle(sums);
    release(true, in_use);
    drain.Accept(sums, tile);
    column_sums.Store(gemm.column_sums, gemm.destination.columns, tile);
  }
#pragma unroll 1
  while (drain.IsBusy()) {
    const auto inputs = drain.FetchNext();
    drain.Advance();
    drain.Keep(inputs);
  }
}

template <typename G>
__global__ void __launch_bounds__(kThreads, 1) GroupedGemm(const __grid_constant__ G gemm) {
  extern __shared__ __align__(1024) char memory[];  // As the swizzle needs.
  auto& shared = *reinterpret_cast<typename G::Shared*>(memory);
  if (threadIdx.x == 0) {
    PrefetchMap(gemm.right.map);
    if constexpr (!G::kGathers) PrefetchMap(gemm.left.map);
    for (Cursor<G> cursor{SharedAddress(memory)}; cursor.lap == 0; cursor.Advance()) {
      InitBarrier(cursor.Full(), 1 + (G::kGathers ? kProducerWarps * kWarpSize : 0));
      InitBarrier(cursor.Empty(), kConsumerWarps * kClusterSize);
    }
    PublishBarriers();
  }
  SyncCluster();
  AwaitEarlierKernels();
  G::Schedule::Prepare(gemm.extents, shared.table);

  const int warp = Uniform(threadIdx.x / kWarpSize);
  // Left to itself, the compiler would work this address out anew, slowly, at each use.
  const uint32_t base = Uniform(SharedAddress(memory));
  if (warp < kProducerWarps) {
    ShrinkRegisters<G::kProducerRegisters>();
    if (warp < G::kLoadingWarps) Produce(gemm, shared, base, G::kGathers ? warp : 0);
  } else {
    GrowRegisters<G::kConsumerRegisters>();
    Consume(gemm, base, warp - kProducerWarps);
  }
  SyncCluster();  // The partner may still signal this block's barriers.
}

}  // namespace paddle_moe::sm90

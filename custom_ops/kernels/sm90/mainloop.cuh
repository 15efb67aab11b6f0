// The one Hopper kernel. A producer warpgroup fills a ring of stages; two consumer warpgroups each
// multiply 64 of a tile's rows. docs/kernels.md explains the barriers.
#pragma once

#include "kernels/sm90/drain.cuh"
#include "kernels/sm90/loaders.cuh"

namespace paddle_moe::sm90 {

constexpr int kConsumerWarps = 2 * kWarpsPerConsumer;
constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
constexpr int kRingBytes = 192 * 1024;

template <typename Element, typename ScheduleType, typename Left, typename Right, typename Epilogue,
          bool kTransposesOutput>
struct Gemm {
  using T = Element;
  using Schedule = ScheduleType;
  using Drain = std::conditional_t<std::is_same_v<typename Epilogue::Value, float>, DirectDrain,
                                   StagedDrain<Epilogue, kTransposesOutput>>;
  static constexpr bool kGathers = Left::kGathers;
  static constexpr bool kLeftDeep = Left::kDeep, kRightDeep = Right::kDeep;
  static constexpr int kLeftBytes = kTileRows / kBox * kBoxBytes;
  static constexpr int kRightBoxes = Drain::kTileColumns / kBox;
  static constexpr int kStageBytes = kLeftBytes + kRightBoxes * kBoxBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;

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
};

// A place in the ring.
template <typename G>
struct Cursor {
  typename G::Shared& shared;
  int stage = 0;
  int lap = 0;

  MOE_INLINE uint32_t Left() const { return SharedAddress(shared.ring) + stage * G::kStageBytes; }
  MOE_INLINE uint32_t Right() const { return Left() + G::kLeftBytes; }
  MOE_INLINE uint32_t Full() const { return SharedAddress(shared.full) + stage * sizeof(uint64_t); }
  MOE_INLINE uint32_t Empty() const { return Full() + sizeof(shared.full); }
  MOE_INLINE void AwaitFull() const { AwaitPhase(Full(), lap); }
  MOE_INLINE void AwaitEmpty() const { AwaitPhase(Empty(), lap ^ 1); }  // Passes on the first lap.
  MOE_INLINE void Advance() {
    if (++stage == G::kStages) stage = 0, lap ^= 1;
  }
};

// By one thread. The blocks of a pair each fetch half of the right operand, for both.
template <typename G>
MOE_INLINE void StartBoxes(const G& gemm, const Work& work, int step, const Cursor<G>& cursor) {
  ArriveAndExpect(cursor.Full(), G::kStageBytes - (G::kGathers ? G::kLeftBytes : 0));
  if constexpr (!G::kGathers) gemm.left.Start(work, step, cursor.Left(), cursor.Full());
#pragma unroll
  for (int box = 0; box < G::kRightBoxes; ++box) {
    const uint32_t to = cursor.Right() + box * kBoxBytes;
    const int3 at = gemm.right.Box(work, step, box);
    if (!work.paired) {
      CopyBox(to, gemm.right.map, at, cursor.Full());
    } else if (box / (G::kRightBoxes / 2) == gemm.extents.ClusterRank()) {
      CopyBoxToPair(to, gemm.right.map, at, cursor.Full());
    }
  }
}

template <typename G>
MOE_INLINE void Produce(const G& gemm, typename G::Shared& shared, int warp) {
  typename G::Schedule schedule(gemm.extents, shared.table);
  Cursor<G> cursor{shared};
  // Indices are looked up ahead, so that a free stage never waits for them.
  const auto look_up = [&](const Work& work, int step) {
    if constexpr (G::kGathers) return gemm.left.LookUp(work, step, warp);
    return 0;
  };
  Work work = schedule.Next();
  int32_t source = look_up(work, 0);
  while (work.tile.steps > 0) {
    const Work next = schedule.Next();
    const int32_t next_tiles_source = look_up(next, 0);
    for (int step = 0; step < work.tile.steps; ++step, cursor.Advance()) {
      const int32_t next_steps_source = G::kLeftDeep ? source : look_up(work, step + 1);
      cursor.AwaitEmpty();
      if (warp == 0 && ElectOneLane()) {
        if (step == 0) shared.tiles[cursor.stage] = work.tile;
        StartBoxes(gemm, work, step, cursor);
      }
      if constexpr (G::kGathers) {
        gemm.left.Gather(work, step, warp, source, cursor.Left());
        ArriveAfterCopies(cursor.Full());
      }
      source = next_steps_source;
    }
    work = next;
    source = next_tiles_source;
  }
  cursor.AwaitEmpty();
  if (warp == 0 && ElectOneLane()) {
    shared.tiles[cursor.stage] = {};
    ArriveAndExpect(cursor.Full(), 0);
  }
  if constexpr (G::kGathers) ArriveAfterCopies(cursor.Full());
}

template <typename G>
MOE_INLINE void Consume(const G& gemm, typename G::Shared& shared, int warp) {
  const int consumer = warp / kWarpsPerConsumer;
  typename G::Drain drain(gemm.epilogue, gemm.destination, SharedAddress(shared.staging), warp);
  Cursor<G> cursor{shared};
  const auto release = [&](uint32_t empty) {
    if (Lane() < gemm.extents.cluster_size) ArriveInBlock(empty, Lane());
  };
  const auto finish_draining = [&] {
#pragma unroll 1
    while (drain.IsBusy()) drain.Advance(drain.Fetch());
  };

  float sums[G::Drain::kTileColumns / 2] = {};
  while (true) {
    cursor.AwaitFull();
    const Tile tile = shared.tiles[cursor.stage];
    const int steps = Uniform(tile.steps);
    if (steps == 0) break;
    const bool has_rows = Uniform(tile.rows) > consumer * kBox;
    uint32_t in_use = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.Advance()) {
      typename G::Drain::Inputs inputs;
      if (drain.IsBusy()) inputs = drain.Fetch();
      cursor.AwaitFull();
      if (has_rows) {
        BeginMmas();
#pragma unroll
        for (int slice = 0; slice < kStepDepth / kMmaDepth; ++slice) {
          Mma<typename G::T, G::kLeftDeep, G::kRightDeep>(
              sums, Descriptor<G::kLeftDeep>(cursor.Left() + consumer * kBoxBytes, slice),
              Descriptor<G::kRightDeep>(cursor.Right(), slice), step > 0 || slice > 0);
        }
        CommitMmas();
      }
      AwaitMmas<1>();
      if (step > 0) release(in_use);
      in_use = cursor.Empty();
      if (drain.IsBusy()) drain.Advance(inputs);
    }
    AwaitMmas<0>();
    Settle(sums);
    release(in_use);
    finish_draining();
    drain.Accept(sums, tile);
  }
  finish_draining();
}

template <typename G>
__global__ void __launch_bounds__(kThreads, 1) GroupedGemm(const __grid_constant__ G gemm) {
  extern __shared__ __align__(1024) char memory[];  // As the swizzle needs.
  auto& shared = *reinterpret_cast<typename G::Shared*>(memory);
  if (threadIdx.x == 0) {
    PrefetchMap(gemm.right.map);
    if constexpr (!G::kGathers) PrefetchMap(gemm.left.map);
    for (Cursor<G> cursor{shared}; cursor.lap == 0; cursor.Advance()) {
      InitBarrier(cursor.Full(), 1 + (G::kGathers ? kProducerWarps * kWarpSize : 0));
      InitBarrier(cursor.Empty(), kConsumerWarps * gemm.extents.cluster_size);
    }
    PublishBarriers();
  }
  SyncCluster();
  AwaitEarlierKernels();
  G::Schedule::Prepare(gemm.extents, shared.table, reinterpret_cast<int32_t*>(shared.staging));

  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < kProducerWarps) {
    ShrinkRegisters<kProducerRegisters>();
    if (G::kGathers || warp == 0) Produce(gemm, shared, warp);
  } else {
    GrowRegisters<kConsumerRegisters>();
    Consume(gemm, shared, warp - kProducerWarps);
  }
  SyncCluster();  // The partner may still signal this block's barriers.
}

}  // namespace paddle_moe::sm90

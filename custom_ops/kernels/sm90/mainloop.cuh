// The one Hopper kernel. A producer warpgroup fills a ring of stages; two consumer warpgroups each
// multiply 64 of a tile's rows. docs/kernels.md explains the barriers.
#pragma once

#include "kernels/sm90/column_sums.cuh"
#include "kernels/sm90/direct_drain.cuh"
#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/scheduler.cuh"
#include "kernels/sm90/staged_drain.cuh"
#include "kernels/sm90/tickets.cuh"
#include "kernels/sm90/tma_add_drain.cuh"
#include "kernels/sm90/tma_store_drain.cuh"

namespace paddle_moe::sm90 {

template <typename Epilogue, bool kTransposed>
struct DrainFor {
  static_assert(!kTransposed, "only the TMA drains transpose");
  using Type = std::conditional_t<std::is_same_v<Epilogue, StoreEpilogue<float>>, DirectDrain,
                                  StagedDrain<Epilogue>>;
};

template <typename T, bool kTransposed>
struct DrainFor<TmaOutput<T>, kTransposed> {
  using Type = std::conditional_t<std::is_same_v<T, float>, TmaAddDrain<kTransposed>,
                                  TmaStoreDrain<TmaOutput<T>, kTransposed>>;
};

template <typename T>
struct DrainFor<TmaRowOutput<T>, false> {
  using Type = TmaStoreDrain<TmaRowOutput<T>, false>;
};

// The kernel's parts, the sizes that follow from them, and its argument.
template <typename Element, typename SchedulerType, typename Left, typename Right,
          typename Epilogue, bool kTransposesOutput>
struct Gemm {
  using T = Element;
  using Scheduler = SchedulerType;
  using Drain = typename DrainFor<Epilogue, kTransposesOutput>::Type;
  static constexpr bool kGathers = Left::kGathers;
  static constexpr int kLoadingWarps = kGathers ? kProducerWarps : 1;
  static constexpr bool kLeftKMajor = Left::kKMajor, kRightKMajor = Right::kKMajor;
  static constexpr int kProducerRegisters =
      kLeftKMajor ? kVarlenMProducerRegisters : kVarlenKProducerRegisters;
  static constexpr int kConsumerRegisters =
      kRegistersAtLaunch + (kRegistersAtLaunch - kProducerRegisters) / kConsumers;
  static constexpr int kLeftBytes = kTileM / kBox * kBoxBytes;
  static constexpr int kRightBoxes = Drain::kTileN / kBox;
  static constexpr int kStageBytes = kLeftBytes + kRightBoxes * kBoxBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr bool kMaySumColumns =
      !kLeftKMajor && !kTransposesOutput && Drain::kTileN == kWideTileN;
  static_assert(kRightBoxes % kClusterSize == 0, "the blocks of a pair share the loads evenly");
  static_assert(kStages >= 2, "a consumer releases a stage only once it has the next");
  static_assert(kMailboxSlots > kStages + 1, "no ticket is overwritten before it is read");

  struct Shared {
    char ring[kRingBytes];
    char staging[kConsumerWarps * kWarpStagingBytes];
    uint64_t full[kStages];
    uint64_t empty[kStages];
    Tile tiles[kStages];  // Of the stages that begin one.
    Mailbox mailbox;
    typename Scheduler::Table table;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  Left left;
  Right right;
  Epilogue epilogue;
  Problem problem;
  Destination destination;
  void* column_sums = nullptr;  // [groups, columns], of the right operand
  int32_t ticket_counter = kNoCounter;
};

// A place in the ring.
template <typename G>
struct PipelineState {
  using Shared = typename G::Shared;
  uint32_t base;  // The address of Shared.
  int stage = 0;
  int phase = 0;

  MOE_INLINE uint32_t Left() const { return base + stage * G::kStageBytes; }
  MOE_INLINE uint32_t Right() const { return Left() + G::kLeftBytes; }
  MOE_INLINE uint32_t Full() const {
    return base + offsetof(Shared, full) + stage * sizeof(uint64_t);
  }
  MOE_INLINE uint32_t Empty() const { return Full() + sizeof(Shared::full); }
  MOE_INLINE void WaitFull() const { WaitBarrier(Full(), phase); }
  MOE_INLINE void WaitEmpty() const {
    WaitBarrier(Empty(), phase ^ 1);
  }  // Passes on the first lap.
  // Through lane 0, which is also the lane that hands the stage back.
  MOE_INLINE Tile ReadTile() const {
    const uint32_t at = base + offsetof(Shared, tiles) + stage * sizeof(Tile);
    const uint4 a = LoadSharedIf(Lane() == 0, at);
    const uint4 b = LoadSharedIf(Lane() == 0, at + sizeof(uint4));
    Tile tile{Uniform(a.x), Uniform(a.y), Uniform(a.z), Uniform(a.w), Uniform(b.x)};
    if (G::kGathers && G::kLeftKMajor) tile.warp_rows = Uniform(b.y);
    if (G::kMaySumColumns) tile.sums_columns = Uniform(b.z);
    return tile;
  }
  MOE_INLINE void Advance() {
    if (++stage == G::kStages) stage = 0, phase ^= 1;
  }
};

// By one thread of each loading warp. The blocks of a pair each fetch half of the right operand,
// for both.
template <typename G>
MOE_INLINE void StartTmaLoads(const G& gemm, const Work& work, int step,
                              const PipelineState<G>& state, Tile* tiles, int warp) {
  if (warp == 0) {
    if (step == 0) tiles[state.stage] = work.tile;
    ArriveAndExpect(state.Full(), G::kStageBytes - (G::kGathers ? G::kLeftBytes : 0));
  }
  if constexpr (!G::kGathers) gemm.left.Start(work, step, state.Left(), state.Full());
#pragma unroll
  for (int first = 0; first < G::kRightBoxes; first += G::kLoadingWarps) {
    const int box = first + warp;
    if (box >= G::kRightBoxes) break;
    const uint32_t to = state.Right() + box * kBoxBytes;
    const int3 at = gemm.right.Box(work, step, box);
    if (!work.paired) {
      TmaLoad(to, gemm.right.map, at, state.Full());
    } else if (box / (G::kRightBoxes / 2) == ClusterRank()) {
      TmaLoadMulticast(to, gemm.right.map, at, state.Full());
    }
  }
}

// Consecutive steps of one tile. A K-major left operand has the same rows in every step, so only
// its last two runs need to be short.
template <bool kLeftKMajor>
struct StepRun {
  Work work;
  int begin = 0;

  MOE_INLINE int End() const {
    const int steps = work.tile.steps, last_two = steps - 2 * kRunSteps;
    return kLeftKMajor && begin < last_two ? last_two : min(begin + kRunSteps, steps);
  }
  MOE_INLINE bool Exists() const { return work.tile.steps > 0; }
  MOE_INLINE bool EndsTile() const { return Exists() && End() == work.tile.steps; }
};

// While it loads one run, the producer looks up the next run's indices, and draws the ticket for
// the run after that. Drawing any earlier would keep tiles from pairs that could start them sooner.
template <typename G>
MOE_INLINE void Produce(const G& gemm, typename G::Shared& shared, uint32_t base, int warp) {
  using Run = StepRun<G::kLeftKMajor>;
  const auto& left = gemm.left;
  PipelineState<G> state{base};
  Tickets tickets(gemm.ticket_counter, base + offsetof(typename G::Shared, mailbox));
  tickets.Draw();
  typename G::Scheduler scheduler(gemm.problem, shared.table);
  tickets.Post();
  Run run{scheduler.WorkOf(tickets.Receive())};
  int2 upcoming = left.LookUp(run.work, 0, warp);
  if (run.EndsTile()) {
    tickets.Draw();
    tickets.Post();
  }

  while (run.Exists()) {
    const Run next =
        run.EndsTile() ? Run{scheduler.WorkOf(tickets.Receive())} : Run{run.work, run.End()};
    const int2 looked_up = upcoming;
    auto sources = left.Distribute(looked_up, 0);
    if (!G::kLeftKMajor || next.begin == 0) upcoming = left.LookUp(next.work, next.begin, warp);
    if (next.EndsTile()) tickets.Draw();
#pragma unroll 1
    for (int step = run.begin; step < run.End(); ++step, state.Advance()) {
      state.WaitEmpty();
      if (ElectOneLane()) StartTmaLoads(gemm, run.work, step, state, shared.tiles, warp);
      if constexpr (G::kGathers) {
        left.Gather(run.work, step, warp, sources, state.Left());
        CpAsyncArrive(state.Full());
        if (!G::kLeftKMajor) sources = left.Distribute(looked_up, step + 1);
      }
    }
    if (next.EndsTile()) tickets.Post();
    run = next;
  }
  tickets.Finish(scheduler.TicketsWithWork());

  state.WaitEmpty();
  if (warp == 0 && ElectOneLane()) {
    shared.tiles[state.stage] = {};
    ArriveAndExpect(state.Full(), 0);
  }
  if constexpr (G::kGathers) CpAsyncArrive(state.Full());
}

template <typename G, int kCount>
MOE_INLINE void StartWgmmas(float (&sums)[kCount], const PipelineState<G>& state, int consumer,
                            bool adds) {
  WgmmaFence();
#pragma unroll
  for (int slice = 0; slice < kTileK / kMmaK; ++slice) {
    Wgmma<typename G::T, G::kLeftKMajor, G::kRightKMajor>(
        sums, Descriptor<G::kLeftKMajor>(state.Left() + consumer * kBoxBytes, slice),
        Descriptor<G::kRightKMajor>(state.Right(), slice), adds || slice > 0);
  }
  WgmmaCommit();
}

template <typename G>
MOE_INLINE void Consume(const G& gemm, uint32_t base, int warp) {
  constexpr unsigned kRounds = G::Drain::kRounds;
  const int consumer = warp / kWarpgroupWarps;
  typename G::Drain drain(gemm.epilogue, gemm.destination, base + kRingBytes, warp);
  PipelineState<G> state{base};
  const auto release = [&](bool wanted, uint32_t empty) {
    ArriveInBothIf(wanted && Lane() == 0, empty, ClusterRank() ^ 1);
  };

  float sums[G::Drain::kTileN / 2] = {};
  while (true) {
    state.WaitFull();
    const Tile tile = state.ReadTile();
    if (tile.steps == 0) break;
    const bool has_rows = tile.rows > consumer * kWarpgroupWarps * tile.warp_rows;
    drain.Expect(tile);
    ColumnSums<typename G::T> column_sums(G::kMaySumColumns && gemm.column_sums, tile, warp);
    uint32_t in_use = 0;
    const auto multiply = [&](int step) {
      state.WaitFull();
      if (has_rows) StartWgmmas(sums, state, consumer, step > 0);
      WgmmaWait<1>();
      release(step > 0, in_use);
      column_sums.Add(state.Right());
      in_use = state.Empty();
      state.Advance();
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
    WgmmaWait<0>();
    FenceAccumulators(sums);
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
  extern __shared__ __align__(kSwizzleAlignment) char memory[];
  auto& shared = *reinterpret_cast<typename G::Shared*>(memory);
  if (threadIdx.x == 0) {
    PrefetchTensorMap(gemm.right.map);
    if constexpr (!G::kGathers) PrefetchTensorMap(gemm.left.map);
    for (PipelineState<G> state{SharedAddress(memory)}; state.phase == 0; state.Advance()) {
      InitBarrier(state.Full(), 1 + (G::kGathers ? kProducerWarps * kWarpSize : 0));
      InitBarrier(state.Empty(), kConsumerWarps * kClusterSize);
    }
    shared.mailbox.InitBarriers();
    FenceBarrierInit();
  }
  SyncCluster();
  PdlTriggerThenWait();
  G::Scheduler::Prepare(gemm.problem, shared.table);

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

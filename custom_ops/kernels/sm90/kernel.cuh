// The one Hopper kernel. A producer warpgroup fills a ring of stages; two consumer warpgroups each
// multiply 64 of a tile's rows. docs/kernels.md explains the barriers.
#pragma once

#include "kernels/sm90/consumer.cuh"
#include "kernels/sm90/direct_drain.cuh"
#include "kernels/sm90/producer.cuh"
#include "kernels/sm90/scheduler.cuh"
#include "kernels/sm90/staged_drain.cuh"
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
  static constexpr bool kGathers = Left::kGathers, kHasLowRank = false, kHasScales = false;
  static constexpr int kReleasingLanes = 1;  // Of each consumer warp; one more of the partner's.
  static constexpr int kLoadingWarps = kGathers ? kProducerWarps : 1;
  static constexpr bool kLeftKMajor = Left::kKMajor, kRightKMajor = Right::kKMajor;
  static constexpr int kProducerRegisters =
      kLeftKMajor ? kVarlenMProducerRegisters : kVarlenKProducerRegisters;
  static constexpr int kConsumerRegisters = ConsumerRegisters(kProducerRegisters);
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
  static constexpr int kSharedBytes = sizeof(Shared);
  static_assert(kSharedBytes <= kMaxSharedBytes);

  Left left;
  Right right;
  Epilogue epilogue;
  Problem problem;
  Destination destination;
  void* column_sums = nullptr;  // [groups, columns], of the right operand
  int32_t ticket_counter = kNoCounter;
};

// The same, with further steps at the end of each tile. It is a kernel of its own, so that a
// product without them pays nothing.
template <typename G>
struct WithLowRank : G {
  static constexpr bool kHasLowRank = true;
  static_assert(G::kLeftKMajor, "only ragged rows have such a term");

  struct {
    decltype(G::left) left;
    decltype(G::right) right;
    int32_t steps;
  } low_rank;
};

template <typename G>
__global__ void __launch_bounds__(kThreads, 1) GroupedGemm(const __grid_constant__ G gemm) {
  extern __shared__ __align__(kSwizzleAlignment) char memory[];
  auto& shared = *reinterpret_cast<typename G::Shared*>(memory);
  if (threadIdx.x == 0) {
    PrefetchTensorMap(gemm.right.map);
    if constexpr (!G::kGathers) PrefetchTensorMap(gemm.left.map);
    for (PipelineState<G> state{SharedAddress(memory)}; state.phase == 0; state.Advance()) {
      InitBarrier(state.Full(), 1 + (kCopiesByThread<G> ? G::kLoadingWarps * kWarpSize : 0));
      InitBarrier(state.Empty(), kConsumerWarps * (G::kReleasingLanes + 1));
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

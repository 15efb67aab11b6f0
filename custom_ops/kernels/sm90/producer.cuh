// The producer warpgroup, which takes tiles and loads their operands into the ring.
#pragma once

#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tickets.cuh"

namespace paddle_moe::sm90 {

// Whether each loading thread starts copies of its own, and so arrives at a stage's barrier.
template <typename G>
constexpr bool kCopiesByThread = G::kGathers || G::kHasScales;

// By one thread of each loading warp. The blocks of a pair each fetch half of the right operand,
// for both.
template <typename Operands, typename G>
MOE_INLINE void StartTmaLoads(const Operands& operands, const Work& work, int step,
                              const PipelineState<G>& state, Tile* tiles, int warp) {
  if (warp == 0) {
    if (step == 0) tiles[state.stage] = work.tile;
    ArriveAndExpect(state.Full(), G::kStageBytes - (G::kGathers ? G::kLeftBytes : 0));
  }
  if constexpr (!G::kGathers) operands.left.Start(work, step, state.Left(), state.Full());
#pragma unroll
  for (int first = 0; first < G::kRightBoxes; first += G::kLoadingWarps) {
    const int box = first + warp;
    if (box >= G::kRightBoxes) break;
    const uint32_t to = state.Right() + box * kBoxBytes;
    const int3 at = operands.right.Box(work, step, box);
    if (!work.paired) {
      TmaLoad(to, operands.right.map, at, state.Full());
    } else if (box / (G::kRightBoxes / 2) == ClusterRank()) {
      TmaLoadMulticast(to, operands.right.map, at, state.Full());
    }
  }
}

// The steps that end a tile. Their rows lie in order, so no index has to be read ahead.
template <typename G>
MOE_INLINE void LoadLowRank(const G& gemm, const Work& work, PipelineState<G>& state, Tile* tiles,
                            int warp) {
  const auto& left = gemm.low_rank.left;
  [[maybe_unused]] const auto sources = left.Distribute(left.LookUp(work, 0, warp), 0);
#pragma unroll 1
  for (int step = 0; step < gemm.low_rank.steps; ++step, state.Advance()) {
    state.WaitEmpty();
    if (ElectOneLane()) StartTmaLoads(gemm.low_rank, work, step, state, tiles, warp);
    if constexpr (G::kGathers) {
      left.Gather(work, step, warp, sources, state.Left());
      CpAsyncArrive(state.Full());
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
      if constexpr (G::kHasScales) gemm.LoadBeside(run.work, step, warp, looked_up.x, state);
      if constexpr (G::kGathers) left.Gather(run.work, step, warp, sources, state.Left());
      if constexpr (kCopiesByThread<G>) CpAsyncArrive(state.Full());
      if (!G::kLeftKMajor) sources = left.Distribute(looked_up, step + 1);
    }
    if constexpr (G::kHasLowRank) {
      if (run.EndsTile()) LoadLowRank(gemm, run.work, state, shared.tiles, warp);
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
  if constexpr (kCopiesByThread<G>) CpAsyncArrive(state.Full());
}

}  // namespace paddle_moe::sm90

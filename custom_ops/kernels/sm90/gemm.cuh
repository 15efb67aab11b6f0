// Puts the Hopper kernel together for each kind of product, and chooses its grid.
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm_tasks.cuh"
#include "kernels/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template <typename G>
Problem ProblemOf(Groups groups, int32_t left_width, int32_t right_width) {
  constexpr int kParts = decltype(G::epilogue)::kParts;
  constexpr int kPartColumns = G::Drain::kTileN / kParts;
  const int32_t columns = right_width / kParts;
  return {groups, left_width, columns, kPartColumns, CeilDiv(columns, kPartColumns), G::kGathers};
}

inline int64_t MaxRowTiles(Groups groups) {
  return groups.max_rows / kTileM + std::min(groups.count, groups.max_rows);
}

template <typename G>
void LaunchGemm(G gemm, int64_t max_tiles, const Gpu& gpu) {
  const int64_t pairs =
      std::min<int64_t>(NumMultiprocessors() / kClusterSize, CeilDiv(max_tiles, kClusterSize));
  // With a block for every tile, there is nothing to hand out.
  if (max_tiles > pairs * kClusterSize) gemm.ticket_counter = TicketCounterOf(gpu);
  const Grid grid{dim3(pairs * kClusterSize), kThreads, G::kSharedBytes, kClusterSize};
  Launch(GroupedGemm<G>, grid, gpu, gemm);
}

template <typename Value>
TmaOutput<Value> TmaOutputOf(const WeightGradient& task) {
  const int32_t left = task.tokens.width, right = task.rows.width;
  return {MapMatrices<Value>(task.output, task.groups.count, task.transposed ? right : left,
                             task.transposed ? left : right, kWarpRows)};
}

template <typename T>
TmaRowOutput<T> TmaRowOutputOf(Matrix<T> output, int32_t rows, int32_t width) {
  return {{MapMatrices(output.data, 1, rows, width, kWarpRows)}, output};
}

// Where an epilogue only stores or adds, an overload hands that work to TMA.
struct Backend {
  template <typename T, bool kGathers, bool kTransposed>
  static void VarlenM(const Product& product, StoreEpilogue<T> store, const Gpu& gpu) {
    static_assert(!kGathers, "TMA stores all 16 of a warp's rows");
    const auto output =
        TmaRowOutputOf(store.output, product.groups.max_rows, product.weights.width);
    VarlenM<T, kGathers, kTransposed>(product, output, gpu);
  }

  template <typename T, bool kGathers, bool kTransposed, typename Epilogue>
  static void VarlenM(const Product& product, Epilogue epilogue, const Gpu& gpu) {
    const auto& [groups, input, weights, low_rank] = product;
    using Left = std::conditional_t<kGathers, RowGatherer<true>, RowLoader>;
    using Right = WeightLoader<kTransposed, Epilogue::kParts>;
    using G = Gemm<T, VarlenMScheduler, Left, Right, Epilogue, false>;
    const Problem problem = ProblemOf<G>(groups, input.width, weights.width);
    const G gemm{Left(input, groups.max_rows), Right(weights, groups.count, input.width), epilogue,
                 problem, Destination{problem.columns, 0}};
    const int64_t row_tiles = MaxRowTiles(groups);
    if constexpr (kMayHaveLowRank<T, Epilogue>) {
      if (const int32_t rank = low_rank.rank(); rank > 0) {
        const WithLowRank<G> extended{
            gemm,
            {Left(low_rank.rows, groups.max_rows), Right(low_rank.weights, groups.count, rank),
             CeilDiv(rank, kTileK)}};
        return LaunchGemm(extended, row_tiles * problem.column_tiles, gpu);
      }
    }
    LaunchGemm(gemm, row_tiles * problem.column_tiles, gpu);
  }

  template <typename T, bool kTransposed>
  static void VarlenK(const WeightGradient& task, const StoreEpilogue<T>&, const Gpu& gpu) {
    VarlenK<T, kTransposed>(task, TmaOutputOf<T>(task), gpu);
  }

  template <typename T, bool kTransposed>
  static void VarlenK(const WeightGradient& task, const AddEpilogue&, const Gpu& gpu) {
    VarlenK<T, kTransposed>(task, TmaOutputOf<float>(task), gpu);
  }

  template <typename T, bool kTransposed, typename Epilogue>
  static void VarlenK(const WeightGradient& task, const Epilogue& epilogue, const Gpu& gpu) {
    const Groups groups = task.groups;
    const Rows tokens = task.tokens, rows = task.rows;
    using Scheduler = VarlenKScheduler<kTileK, kOrderedGroups>;
    using G = Gemm<T, Scheduler, RowGatherer<false>, GroupLoader, Epilogue, kTransposed>;
    const G gemm{{tokens, groups.max_rows},
                 {rows, groups.max_rows},
                 epilogue,
                 ProblemOf<G>(groups, tokens.width, rows.width),
                 Destination{rows.width, kTransposed ? rows.width : tokens.width},
                 task.row_sums};
    LaunchGemm(gemm, int64_t{groups.count} * Scheduler::TilesPerGroup(gemm.problem), gpu);
  }
};

}  // namespace paddle_moe::sm90

template <typename T>
template <typename Task>
void paddle_moe::cuda::HopperGemm<T>::Run(const Task& task, const Gpu& gpu) {
  GemmTasks<sm90::Backend, T>::Run(task, gpu);
}

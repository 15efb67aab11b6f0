// The grouped GEMM for every GPU from sm_75 on, every element type and every width.
// One block makes one 128 x 128 tile.
#pragma once

#include "kernels/cuda/gemm_tasks.cuh"
#include "kernels/portable/accumulator.cuh"

namespace paddle_moe::portable {

template <typename Left, typename Right>
union Shared {
  struct {
    Left left;
    Right right;
  } stages[kStages];
  float strips[2 * kStripRows][kStripStride];
};

template <typename Left, typename Right>
int SharedBytes() {
  const Pipeline pipeline = Pipeline::For(Attribute<cudaDevAttrComputeCapabilityMajor>());
  return pipeline.stages * (Left::BytesIn(pipeline) + Right::BytesIn(pipeline));
}

// Where a tile goes, and how much of it counts.
struct OutputTile {
  int32_t group;
  int32_t row;
  int32_t rows;
  int32_t column;
  int32_t columns;
};

template <typename Sums, typename Epilogue>
__device__ __forceinline__ void Drain(const Sums& sums, float (*strips)[kStripStride],
                                      OutputTile tile, const Epilogue& epilogue) {
  constexpr int kPartWidth = kTileSize / Epilogue::kParts;
  constexpr int kLanesPerRow = kPartWidth / kPackSize;
  constexpr int kPasses = 2 * kStripRows * kLanesPerRow / kThreads;
  const int column = threadIdx.x % kLanesPerRow * kPackSize;
  const auto strip_row = [](int pass) { return (pass * kThreads + threadIdx.x) / kLanesPerRow; };

#pragma unroll 1
  for (int strip = 0; strip < kNumStrips && strip * kStripRows < tile.rows; ++strip) {
    const auto site = [&](int pass) {
      const int row = strip_row(pass) / kStripRows * kWarpTile + strip * kStripRows +
                      strip_row(pass) % kStripRows;
      const int count = row < tile.rows ? tile.columns - column : 0;
      return Site<false>{{count}, tile.group, tile.row + row, tile.column + column};
    };
    decltype(epilogue.Fetch(site(0))) inputs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) inputs[pass] = epilogue.Fetch(site(pass));

    __syncthreads();
    float* mine = &strips[WarpTileRow() / kWarpTile * kStripRows][WarpTileColumn()];
#pragma unroll
    for (int s = 0; s < kNumStrips; ++s) {  // Registers can only be named by constants.
      if (s == strip) sums.StoreStrip(s, mine);
    }
    __syncthreads();

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Pack<typename Epilogue::Value> products[Epilogue::kParts];
#pragma unroll
      for (int part = 0; part < Epilogue::kParts; ++part) {
        const float* from = &strips[strip_row(pass)][part * kPartWidth + column];
        const Pack<float> sums = *reinterpret_cast<const Pack<float>*>(from);
        products[part] = Round<typename Epilogue::Value>(Widen(sums));
      }
      epilogue.Finish(site(pass), inputs[pass], products);
    }
  }
}

// `load(left, right, depth)` starts to fill the tiles of one step; it is called in order.
template <typename T, typename Left, typename Right, typename Load, typename Epilogue>
__device__ __forceinline__ void MultiplyTile(int32_t depth, Load load, OutputTile tile,
                                             const Epilogue& epilogue) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<Left, Right>*>(memory);
  const int steps = CeilDiv(depth, kTileK<T>);
  Accumulator<T, Left, Right> sums;
  int filling = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    CpAsyncWait<kStages - 2>();
    __syncthreads();
    const int oldest = filling + 1 == kStages ? 0 : filling + 1;
    const auto& [left, right] = shared.stages[oldest];
    if (const int rows = step < 0 ? 0 : tile.rows - WarpTileRow(); rows > kStripRows) {
      sums.template Add<kNumStrips>(left, right);
    } else if (rows > 0) {
      sums.template Add<1>(left, right);
    }
    if (const int ahead = step + kStages - 1; ahead < steps) {
      load(shared.stages[filling].left, shared.stages[filling].right, ahead * kTileK<T>);
    }
    CpAsyncCommit();
    filling = oldest;
  }
  Drain(sums, shared.strips, tile, epilogue);
}

// The sources of this thread's rows of a tile that starts at row `first`; -1 from `end` on.
template <typename Operand>
__device__ __forceinline__ void FindRows(const int32_t* index, uint32_t first, uint32_t end,
                                         int32_t (&rows)[Operand::kPasses]) {
#pragma unroll
  for (int pass = 0; pass < Operand::kPasses; ++pass) {
    const uint32_t row = first + Operand::Row(pass);
    rows[pass] = row >= end ? -1 : index ? index[row] : static_cast<int32_t>(row);
  }
}

// Row tiles are numbered so that no table is needed: each group gets room for one partial tile.
__device__ __forceinline__ int FirstRowTile(const Groups& groups, int group) {
  return groups.Begin(group) / kTileSize + group;
}

// `kHasLowRank` is a constant, since the choice of operands in each step would spill registers.
template <typename T, bool kTransposed, bool kHasLowRank, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    VarlenMGemm(Groups groups, Rows input, Weights weights, Epilogue epilogue,
                LowRankTerm low_rank) {
  using Left = OperandTile<T, true>;
  using Right = OperandTile<T, kTransposed>;
  constexpr int kPartWidth = kTileSize / Epilogue::kParts;
  const int width = weights.width / Epilogue::kParts;
  const int column_tiles = CeilDiv(width, kPartWidth);
  const int row_tile = blockIdx.x / (kBand * column_tiles) * kBand + blockIdx.x % kBand;
  const int column = blockIdx.x / kBand % column_tiles * kPartWidth;
  PdlTriggerThenWait();

  int group = 0;
  for (int end = groups.count; end - group > 1;) {
    const int middle = (group + end) / 2;
    (FirstRowTile(groups, middle) <= row_tile ? group : end) = middle;
  }
  const int64_t row =
      groups.Begin(group) + int64_t{row_tile - FirstRowTile(groups, group)} * kTileSize;
  const int32_t end = groups.End(group);
  if (row >= end || row < groups.Begin(0)) return;

  int32_t left_rows[Left::kPasses], right_rows[Right::kPasses];
  FindRows<Left>(input.index, row, end, left_rows);
  if constexpr (kTransposed) FindRows<Right>(nullptr, column, width, right_rows);
  // A low-rank term's steps follow the product's own, and the loads then turn to its operands.
  const int own_depth = CeilDiv(input.width, kTileK<T>) * kTileK<T>;
  const auto load = [&](Left& left, Right& right, int first) {
    const bool is_own = !kHasLowRank || first < own_depth;
    if (kHasLowRank && first == own_depth) FindRows<Left>(nullptr, row, end, left_rows);
    if (!is_own) first -= own_depth;
    const int depth = is_own ? input.width : low_rank.rank(), at = first + Left::Column();
    const T* rows = static_cast<const T*>(is_own ? input.data : low_rank.rows.data);
    const T* matrix = static_cast<const T*>(is_own ? weights.data : low_rank.weights.data) +
                      int64_t{group} * depth * weights.width;
    const bool aligned = depth % Left::kVector == 0;
    left.Fill(rows + at, depth, left_rows, depth - at, aligned);
    if constexpr (kTransposed) {
      right.Fill(matrix + at, depth, right_rows, depth - at, aligned);
    } else {
      const int part = Right::Column() / kPartWidth, mine = column + Right::Column() % kPartWidth;
      FindRows<Right>(nullptr, first, depth, right_rows);
      right.Fill(matrix + part * width + mine, weights.width, right_rows, width - mine,
                 width % Right::kVector == 0);
    }
  };
  const OutputTile tile{group, static_cast<int32_t>(row), static_cast<int32_t>(end - row), column,
                        width - column};
  MultiplyTile<T, Left, Right>(kHasLowRank ? own_depth + low_rank.rank() : input.width, load, tile,
                               epilogue);
}

template <typename T, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    VarlenKGemm(Groups groups, Rows left_rows, Rows right_rows, Epilogue epilogue) {
  using Operand = OperandTile<T, false>;
  const int row_tiles = CeilDiv(left_rows.width, kTileSize);
  const int column_tiles = CeilDiv(right_rows.width, kTileSize);
  const int tiles = row_tiles * column_tiles;
  const int group = blockIdx.x / tiles, in_group = blockIdx.x % tiles;
  const int band_top = in_group / (kBand * column_tiles) * kBand;
  const int height = min(kBand, row_tiles - band_top), in_band = in_group - band_top * column_tiles;
  const int row = (band_top + in_band % height) * kTileSize, column = in_band / height * kTileSize;
  PdlTriggerThenWait();
  const int32_t begin = groups.Begin(group), end = groups.End(group);

  // Each step looks up the next one's rows, so that it never waits for an index.
  int32_t left_sources[Operand::kPasses], right_sources[Operand::kPasses];
  FindRows<Operand>(left_rows.index, begin, end, left_sources);
  FindRows<Operand>(right_rows.index, begin, end, right_sources);
  const auto load = [&](Operand& left, Operand& right, int first) {
    const auto fill = [&](Operand& operand, const Rows& rows, int origin, auto& sources) {
      const int at = origin + Operand::Column();
      operand.Fill(static_cast<const T*>(rows.data) + at, rows.width, sources, rows.width - at,
                   rows.width % Operand::kVector == 0);
      FindRows<Operand>(rows.index, static_cast<uint32_t>(begin) + first + kTileK<T>, end, sources);
    };
    fill(left, left_rows, row, left_sources);
    fill(right, right_rows, column, right_sources);
  };
  const OutputTile tile{group, group * left_rows.width + row, left_rows.width - row, column,
                        right_rows.width - column};
  MultiplyTile<T, Operand, Operand>(end - begin, load, tile, epilogue);
}

struct Backend {
  template <typename T, bool kGathers, bool kTransposed, typename Epilogue>
  static void VarlenM(const Product& product, Epilogue epilogue, const Gpu& gpu) {
    const auto& [groups, input, weights, low_rank] = product;
    const int64_t bands = CeilDiv(groups.max_rows / kTileSize + groups.count, kBand);
    const int column_tiles = CeilDiv(weights.width, kTileSize);
    const Grid grid{dim3(bands * kBand * column_tiles), kThreads,
                    SharedBytes<OperandTile<T, true>, OperandTile<T, kTransposed>>()};
    auto* kernel = VarlenMGemm<T, kTransposed, false, Epilogue>;
    if constexpr (kMayHaveLowRank<T, Epilogue>) {
      if (low_rank.rank() > 0) kernel = VarlenMGemm<T, kTransposed, true, Epilogue>;
    }
    Launch(kernel, grid, gpu, groups, input, weights, epilogue, low_rank);
  }

  template <typename T, bool kTransposed, typename Epilogue>
  static void VarlenK(const WeightGradient& task, Epilogue epilogue, const Gpu& gpu) {
    const Groups groups = task.groups;
    const Rows left = kTransposed ? task.rows : task.tokens,
               right = kTransposed ? task.tokens : task.rows;
    if (task.row_sums) Run(task.RowSumsAlone(), gpu);
    const int64_t tiles = CeilDiv(left.width, kTileSize) * CeilDiv(right.width, kTileSize);
    const Grid grid{dim3(groups.count * tiles), kThreads,
                    SharedBytes<OperandTile<T, false>, OperandTile<T, false>>()};
    Launch(VarlenKGemm<T, Epilogue>, grid, gpu, groups, left, right, epilogue);
  }
};

}  // namespace paddle_moe::portable

template <typename T>
template <typename Task>
void paddle_moe::cuda::PortableGemm<T>::Run(const Task& task, const Gpu& gpu) {
  GemmTasks<portable::Backend, T>::Run(task, gpu);
}

// The warpgroup that fills the ring with rows and codes.
#pragma once

#include "kernels/sm90/quantized/ring.cuh"

namespace paddle_moe::sm90::quantized {

// A low-rank term takes a step for each 16 of its rank. A producer warp's part of the factor lies
// where its codes would, as [16, 64], or transposed.
template <typename T, bool kTransposed, WeightFormat kFormat>
MOE_INLINE void ProduceLowRank(const LowRankTerm& term, const RowTile& tile, int first_column,
                               Stage<kFormat>& stage, int warp) {
  constexpr int kRankChunks = kMmaK / kPackSize, kChunks = kCodeTile * kRankChunks;
  constexpr int kChunksPerLine = kTransposed ? kRankChunks : kCodeTile / kPackSize;
  static_assert(kChunks * kChunkBytes <= TileBytes(kFormat));
  const int rank = term.rank(), width = term.weights.width;
  const T* factor = static_cast<const T*>(term.weights.data) + int64_t{tile.group} * rank * width;
#pragma unroll 1
  for (int first = 0; first < rank; first += kMmaK, stage.Advance()) {
    WaitBarrier(stage.Empty(), stage.phase ^ 1);
#pragma unroll 1
    for (int chunk = Lane(); chunk < kChunks; chunk += kWarpSize) {
      const int line = chunk / kChunksPerLine, along = chunk % kChunksPerLine * kPackSize;
      const int64_t depth = first + (kTransposed ? along : line);
      const int64_t column = first_column + (kTransposed ? line : along);
      const T* from = factor + (kTransposed ? column * rank + depth : depth * width + column);
      CpAsync(stage.Codes(warp) + chunk * kChunkBytes, depth < rank ? from : factor, depth < rank);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < tile.rows * kRankChunks; i += kProducerWarps * kWarpSize) {
      const int row = i / kRankChunks, chunk = i % kRankChunks, depth = first + chunk * kPackSize;
      const T* from = static_cast<const T*>(term.rows.data) + int64_t{tile.row + row} * rank;
      CpAsync(stage.Rows() + row * kBoxRowBytes + Swizzle(row, chunk),
              depth < rank ? from + depth : from, depth < rank);
    }
    ArriveIf(Lane() == 0, stage.Full());
    CpAsyncArrive(stage.Full());
  }
}

// Blocks take the tiles in fixed turns. One without rows tells the consumers to stop.
// Rows past a tile's last keep what the stage held before. Their sums are not stored.
template <typename T, bool kTransposed, WeightFormat kFormat>
MOE_INLINE void Produce(const SwappedProduct<T>& product, RowTile* tiles, Stage<kFormat> stage,
                        int warp) {
  constexpr int kLanesPerRow = kBoxRowBytes / kChunkBytes;
  constexpr int kRowsPerPass = kProducerWarps * kWarpSize / kLanesPerRow;
  constexpr int kPasses = kMostRightRows / kRowsPerPass;
  const Rows& input = product.input;
  const auto* packs = static_cast<const uint4*>(input.data);
  const uint32_t row_packs = input.width / kPackSize;
  const QuantizedMatrices matrices = product.weights.Matrices(input.width);
  const int first_row = threadIdx.x / kLanesPerRow, chunk = threadIdx.x % kLanesPerRow;
  const uint32_t place = first_row * kBoxRowBytes + Swizzle(first_row, chunk);
  const int gated = product.epilogue.Parts() - 1;
  const int part_tiles = product.PartWidth() / kCodeTile;
  const int step_bytes = (kTransposed ? matrices.InputTiles() : 1) * TileBytes(kFormat);
  const int column_tiles = CeilDiv(product.PartWidth(), TileColumns(product));

#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const RowTile tile =
        FindRowTile<kMostRightRows, kRowGranule>(product.groups, column_tiles, index);
    uint32_t starts[kPasses];  // In packs, since there are too few registers for addresses.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsPerPass + first_row;
      starts[pass] = row < tile.rows ? input.Source(tile.row + row) * row_packs : 0;
    }
    WaitBarrier(stage.Empty(), stage.phase ^ 1);
    if (threadIdx.x == 0) tiles[stage.index] = tile;
    __syncwarp();
    if (tile.rows == 0) break;

    // Columns past the width repeat the last ones.
    const int in_part = min((tile.column_tile * kCodeTiles + warp) >> gated, part_tiles - 1);
    const int code_tile = (warp & gated) * part_tiles + in_part;
    const uint8_t* codes = kTransposed
                               ? matrices.Tiles(tile.group, 0) + code_tile * TileBytes(kFormat)
                               : matrices.Tiles(tile.group, code_tile);
#pragma unroll 1
    for (int first = 0; first < input.width; first += kTileK, stage.Advance()) {
      WaitBarrier(stage.Empty(), stage.phase ^ 1);
      if (ElectOneLane()) {
        ArriveAndExpect(stage.Full(), TileBytes(kFormat));
        BulkLoad(stage.Codes(warp), codes, TileBytes(kFormat), stage.Full());
      }
      codes += step_bytes;
      const uint32_t pack = first / kPackSize + chunk;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kRowsPerPass + first_row >= tile.rows) continue;
        CpAsync(stage.Rows() + place + pass * kRowsPerPass * kBoxRowBytes,
                packs + (starts[pass] + pack), true);
      }
      CpAsyncArrive(stage.Full());
    }
    ProduceLowRank<T, kTransposed>(product.low_rank, tile, code_tile * kCodeTile, stage, warp);
  }
  ArriveIf(Lane() == 0, stage.Full());
  CpAsyncArrive(stage.Full());
}

}  // namespace paddle_moe::sm90::quantized

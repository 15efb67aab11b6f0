// Hopper's grouped GEMM for quantised weights. Only wgmma's left operand may come from registers,
// so the weights go there as they are expanded, and the rows go on the right.
//
// A tile is four tiles of codes wide, and has up to 144 rows. The producer warpgroup fills a ring
// with both. Each consumer warp multiplies two strips: a gate's and its up's, or two neighbours.
#pragma once

#include <algorithm>

#include "kernels/cuda/code_strip.cuh"
#include "kernels/cuda/forward_product.cuh"
#include "kernels/sm90/register_wgmma.cuh"

namespace paddle_moe::sm90::quantized {

constexpr int kWarpStrips = 2;
constexpr int kCodeTiles = kConsumers * kWarpStrips;
constexpr int kRowGranule = 16;
constexpr int kRowsBytes = kMostRightRows * kBoxRowBytes;
constexpr int kBatchRows = 32;  // So many pass through a warp's staging at a time.
constexpr int kStagedRowBytes = kWarpStrips * kStripOutputs * kElementBytes;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
static_assert(kCodeTile == kTileK && kTileStrips == kWarpgroupWarps);
static_assert(kCodeTiles == kProducerWarps, "each producer warp loads one tile of codes");

using Sums = float[kWarpStrips][kMostRightRows / 2];

template <WeightFormat kFormat>
struct Shared {
  static constexpr int kStagingBytes = kBatchRows * kStagedRowBytes;
  static constexpr int kStageBytes =
      CeilDiv(kRowsBytes + kCodeTiles * TileBytes(kFormat), kSwizzleAlignment) * kSwizzleAlignment;
  static constexpr int kStages =
      (kMaxSharedBytes - kConsumerWarps * kStagingBytes - kSwizzleAlignment) / kStageBytes;

  char ring[kStages][kStageBytes];
  char staging[kConsumerWarps][kStagingBytes];
  RowTile tiles[kStages];  // Of the stages that begin one.
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

// A place in the ring.
template <WeightFormat kFormat>
struct Stage {
  using Memory = Shared<kFormat>;
  uint32_t base;
  int index = 0;
  int phase = 0;

  MOE_INLINE uint32_t Rows() const { return base + index * Memory::kStageBytes; }
  MOE_INLINE uint32_t Codes(int tile) const {
    return Rows() + kRowsBytes + tile * TileBytes(kFormat);
  }
  MOE_INLINE uint32_t Tile() const {
    return base + offsetof(Memory, tiles) + index * sizeof(RowTile);
  }
  MOE_INLINE uint32_t Full() const {
    return base + offsetof(Memory, full) + index * sizeof(uint64_t);
  }
  MOE_INLINE uint32_t Empty() const { return Full() + sizeof(Memory::full); }
  MOE_INLINE void Advance() {
    if (++index == Memory::kStages) index = 0, phase ^= 1;
  }
};

template <typename T>
MOE_HOST_DEVICE int TileColumns(const ForwardProduct<T>& product) {  // Of one part.
  return kCodeTiles * kCodeTile >> (product.epilogue.Parts() - 1);
}

MOE_INLINE void BulkLoad(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

MOE_INLINE void ArriveIf(bool wanted, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{wanted})
      : "memory");
}

// Blocks take the tiles in fixed turns. One without rows tells the consumers to stop.
// Rows past a tile's last keep what the stage held before. Their sums are not stored.
template <typename T, WeightFormat kFormat>
MOE_INLINE void Produce(const ForwardProduct<T>& product, RowTile* tiles, Stage<kFormat> stage,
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
  const int part_tiles = matrices.OutputTiles() >> gated;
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
    const int output_tile = (tile.column_tile * kCodeTiles + warp) >> gated;
    const uint8_t* codes =
        matrices.Tiles(tile.group, (warp & gated) * part_tiles + min(output_tile, part_tiles - 1));
#pragma unroll 1
    for (int first = 0; first < input.width; first += kTileK, stage.Advance()) {
      WaitBarrier(stage.Empty(), stage.phase ^ 1);
      if (ElectOneLane()) {
        ArriveAndExpect(stage.Full(), TileBytes(kFormat));
        BulkLoad(stage.Codes(warp), codes, TileBytes(kFormat), stage.Full());
      }
      codes += TileBytes(kFormat);
      const uint32_t pack = first / kPackSize + chunk;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kRowsPerPass + first_row >= tile.rows) continue;
        CpAsync(stage.Rows() + place + pass * kRowsPerPass * kBoxRowBytes,
                packs + (starts[pass] + pack), true);
      }
      CpAsyncArrive(stage.Full());
    }
  }
  ArriveIf(Lane() == 0, stage.Full());
  CpAsyncArrive(stage.Full());
}

// Where a consumer warp's strips lie in a stage.
struct StripPlace {
  int tile;
  int strip;

  MOE_INLINE StripPlace(int warp, int which, bool gated)
      : tile(gated ? warp / kTileStrips * kWarpStrips + which : warp / 2),
        strip(gated ? warp % kTileStrips : warp % 2 * kWarpStrips + which) {}
};

// The consumers take turns at the tensor cores, so that one expands a step while the other
// multiplies. Left alone, they would fall into step and do both at the same time.
struct Turns {
  int consumer;

  MOE_INLINE void Await() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
  }
  MOE_INLINE void Pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory");
  }
};

template <typename T, int kRows, WeightFormat kFormat>
MOE_INLINE void Multiply(Sums& sums, Stage<kFormat>& stage, int steps, int warp, bool gated,
                         Turns turns) {
  using Strip = CodeStrip<T, kFormat>;
  Strip strips[kWarpStrips];
  const auto read_codes = [&] {
    WaitBarrier(stage.Full(), stage.phase);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const StripPlace place(warp, i, gated);
      const uint32_t tile = stage.Codes(place.tile);
      strips[i].scales = LoadSharedWord(tile + Strip::ScalesOffset(place.strip));
#pragma unroll
      for (int j = 0; j < Strip::kVectors; ++j) {
        strips[i].codes[j] = LoadShared(tile + Strip::VectorOffset(place.strip, j));
      }
    }
  };
  read_codes();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint4 left[kTileSlices * kWarpStrips];
#pragma unroll
    for (int i = 0; i < kTileSlices * kWarpStrips; ++i) {
      uint4& v = left[i] = strips[i % kWarpStrips].Fragment(i / kWarpStrips);
      asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
    }
    turns.Await();
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kTileSlices * kWarpStrips; ++i) {
      const int slice = i / kWarpStrips;
      RegisterWgmma<T, kRows>(sums[i % kWarpStrips], left[i], Descriptor<true>(stage.Rows(), slice),
                              step > 0 || slice > 0);
    }
    WgmmaCommit();
    turns.Pass();
    const uint32_t in_use = stage.Empty();
    stage.Advance();
    if (step + 1 < steps) read_codes();
    WgmmaWait<0>();
    ArriveIf(Lane() == 0, in_use);
  }
  FenceAccumulators(sums[0]);
  FenceAccumulators(sums[1]);
}

// What follows from this is worked out where it is used, and holds no registers meanwhile.
MOE_INLINE unsigned LaneHere() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Where one of the four packs of a row lies in the staging, free of bank conflicts.
MOE_INLINE uint32_t Staged(uint32_t row, uint32_t pack) {
  return row * kStagedRowBytes + (pack ^ row / 2 % 4) * kChunkBytes;
}

// The sums have a row of the output in each column, so they are transposed on their way.
template <typename T>
MOE_INLINE void StageBatch(const Sums& sums, int batch, uint32_t staging) {
  const unsigned lane = LaneHere();
  __syncwarp();
#pragma unroll
  for (int run = 0; run < kMostRightRows / 8; ++run) {  // Registers can only be named by constants.
    if (run / (kBatchRows / 8) != batch) continue;
    uint32_t pairs[4];
#pragma unroll
    for (int pack = 0; pack < 4; ++pack) {
      const float* two = &sums[pack / 2][4 * run + pack % 2 * 2];
      pairs[pack] = RoundPair<T>(two[0], two[1]);
    }
    Stmatrix<true>(staging + Staged(run * 8 % kBatchRows + lane % 8, lane / 8), pairs);
  }
  __syncwarp();
}

template <typename T, typename Epilogue>
MOE_INLINE void FinishBatch(const ForwardProduct<T>& product, const RowTile& tile, int batch,
                            uint32_t staging, int warp, const Epilogue& epilogue) {
  constexpr int kParts = Epilogue::kParts, kLanesPerRow = 4 / kParts;
  constexpr int kRowsPerPass = kWarpSize / kLanesPerRow;
  // The activations are long, and there are several.
  constexpr int kUnrolled = std::is_same_v<Epilogue, ActivateEpilogue<T, false>> ? 1 : 4;
  const unsigned lane = LaneHere();
  const int pack = lane % kLanesPerRow;
  const int column =
      tile.column_tile * TileColumns(product) + (warp * kLanesPerRow + pack) * kPackSize;
#pragma unroll kUnrolled
  for (int pass = 0; pass < kBatchRows / kRowsPerPass; ++pass) {
    const int staged = pass * kRowsPerPass + lane / kLanesPerRow;
    const int row = batch * kBatchRows + staged;
    const bool inside = row < tile.rows && column < product.PartWidth();
    const Site<true> site{{inside}, tile.group, tile.row + row, column};
    const auto inputs = epilogue.Fetch(site);
    Pack<T> products[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      products[part] = {LoadShared(staging + Staged(staged, part * kLanesPerRow + pack))};
    }
    epilogue.Finish(site, inputs, products);
  }
}

template <typename T, WeightFormat kFormat>
MOE_INLINE void Consume(const ForwardProduct<T>& product, Stage<kFormat> stage, int warp) {
  using Memory = Shared<kFormat>;
  const uint32_t staging = stage.base + offsetof(Memory, staging) + warp * Memory::kStagingBytes;
  const int steps = CeilDiv(product.input.width, kTileK);
  Sums sums = {};
  const Turns turns{warp / kWarpgroupWarps};
  if (turns.consumer == 1) turns.Pass();
  while (true) {
    WaitBarrier(stage.Full(), stage.phase);
    const uint4 posted = LoadSharedIf(Lane() == 0, stage.Tile());  // The lane that hands it back.
    const RowTile tile{Uniform(posted.x), Uniform(posted.y), Uniform(posted.z), Uniform(posted.w)};
    if (tile.rows == 0) break;
    WithRightRows(tile.rows, [&](auto covered) {
      Multiply<T, decltype(covered)::value>(sums, stage, steps, warp, product.epilogue.Parts() > 1,
                                            turns);
    });
#pragma unroll
    for (int i = 0; i < kWarpStrips * kMostRightRows / 2; ++i) {
      sums[i % kWarpStrips][i / kWarpStrips] *= CodeStrip<T, kFormat>::kSumFactor;
    }
#pragma unroll 1
    for (int batch = 0; batch * kBatchRows < tile.rows; ++batch) {
      StageBatch<T>(sums, batch, staging);
      product.epilogue.template Visit<false>([&](const auto& epilogue) {
        FinishBatch(product, tile, batch, staging, warp, epilogue);
      });
    }
  }
  if (turns.consumer == 0) turns.Await();
}

template <typename T, WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads, 1)
    QuantizedGemm(const __grid_constant__ ForwardProduct<T> product) {
  extern __shared__ __align__(kSwizzleAlignment) char memory[];
  const Stage<kFormat> first{static_cast<uint32_t>(Uniform(SharedAddress(memory)))};
  if (threadIdx.x == 0) {
    for (Stage<kFormat> stage = first; stage.phase == 0; stage.Advance()) {
      InitBarrier(stage.Full(), kProducerWarps * (1 + kWarpSize));
      InitBarrier(stage.Empty(), kConsumerWarps);
    }
    FenceBarrierInit();
  }
  __syncthreads();
  PdlTriggerThenWait();

  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < kProducerWarps) {
    ShrinkRegisters<kProducerRegisters>();
    Produce(product, reinterpret_cast<Shared<kFormat>*>(memory)->tiles, first, warp);
  } else {
    GrowRegisters<kConsumerRegisters>();
    Consume(product, first, warp - kProducerWarps);
  }
}

}  // namespace paddle_moe::sm90::quantized

template <typename T>
void paddle_moe::cuda::RunHopperQuantizedGemm(const ForwardProduct<T>& product, const Gpu& gpu) {
  using namespace sm90::quantized;
  const int64_t tiles = MostRowTiles(product.groups, sm90::kMostRightRows) *
                        CeilDiv(product.PartWidth(), TileColumns(product));
  const dim3 blocks(
      std::min<int64_t>(tiles, std::max(1, NumMultiprocessors() - gpu.spare_multiprocessors)));
  WithFormat(product.weights.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    Launch(QuantizedGemm<T, kFormat>, {blocks, sm90::kThreads, sizeof(Shared<kFormat>)}, gpu,
           product);
  });
}

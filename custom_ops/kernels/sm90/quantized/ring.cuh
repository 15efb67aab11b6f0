// The quantised GEMM's sizes, and its shared memory.
#pragma once

#include "kernels/cuda/code_strip.cuh"
#include "kernels/cuda/swapped_product.cuh"
#include "kernels/sm90/quantized/register_wgmma.cuh"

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
MOE_HOST_DEVICE int TileColumns(const SwappedProduct<T>& product) {  // Of one part.
  return kCodeTiles * kCodeTile >> (product.epilogue.Parts() - 1);
}

}  // namespace paddle_moe::sm90::quantized

// Hopper's grouped GEMM for quantised weights. Only wgmma's left operand may come from registers,
// so the weights go there as they are expanded, and the rows go on the right.
//
// A tile is four tiles of codes wide, and has up to 144 rows. The producer warpgroup fills a ring
// with both. Each consumer warp multiplies two strips: a gate's and its up's, or two neighbours.
// For the backward pass it transposes them, once they are expanded.
#pragma once

#include <algorithm>

#include "kernels/sm90/quantized/drain.cuh"
#include "kernels/sm90/quantized/multiply.cuh"
#include "kernels/sm90/quantized/producer.cuh"

namespace paddle_moe::sm90::quantized {

template <typename T, bool kTransposed, WeightFormat kFormat>
MOE_INLINE void Consume(const SwappedProduct<T>& product, Stage<kFormat> stage, int warp) {
  using Memory = Shared<kFormat>;
  const uint32_t staging = stage.base + offsetof(Memory, staging) + warp * Memory::kStagingBytes;
  const int steps = CeilDiv(product.input.width, kTileK);
  const bool gated = !kTransposed && product.epilogue.Parts() > 1;
  Sums sums = {};
  while (true) {
    WaitBarrier(stage.Full(), stage.phase);
    const uint4 posted = LoadSharedIf(Lane() == 0, stage.Tile());
    const RowTile tile{Uniform(posted.x), Uniform(posted.y), Uniform(posted.z), Uniform(posted.w)};
    if (tile.rows == 0) break;
    WithRightRows(tile.rows, [&](auto covered) {
      Multiply<T, kTransposed, decltype(covered)::value>(sums, stage, steps, warp, gated);
    });
#pragma unroll
    for (int i = 0; i < kWarpStrips * kMostRightRows / 2; ++i) {
      sums[i % kWarpStrips][i / kWarpStrips] *= CodeStrip<T, kFormat>::kSumFactor;
    }
    AddLowRank<T, kTransposed>(sums, stage, product.low_rank.rank(), warp, gated);
#pragma unroll 1
    for (int batch = 0; batch * kBatchRows < tile.rows; ++batch) {
      StageBatch<T>(sums, batch, staging);
      const auto finish = [&](const auto& epilogue) {
        FinishBatch(product, tile, batch, staging, warp, epilogue);
      };
      if constexpr (kTransposed) {
        finish(product.epilogue.store());
      } else {
        product.epilogue.template Visit<false>(finish);
      }
    }
  }
}

template <typename T, WeightFormat kFormat, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    QuantizedGemm(const __grid_constant__ SwappedProduct<T> product) {
  extern __shared__ __align__(kSwizzleAlignment) char memory[];
  const Stage<kFormat> first{static_cast<uint32_t>(Uniform(SharedAddress(memory)))};
  if (threadIdx.x == 0) {
    for (Stage<kFormat> stage = first; stage.phase == 0; stage.Advance()) {
      InitBarrier(stage.Full(), kProducerWarps * (1 + kWarpSize));
      InitBarrier(stage.Empty(), kConsumerWarps * kWarpSize);  // Every lane reads codes.
    }
    FenceBarrierInit();
  }
  __syncthreads();
  PdlTriggerThenWait();

  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp < kProducerWarps) {
    ShrinkRegisters<kProducerRegisters>();
    Produce<T, kTransposed>(product, reinterpret_cast<Shared<kFormat>*>(memory)->tiles, first,
                            warp);
  } else {
    GrowRegisters<kConsumerRegisters>();
    Consume<T, kTransposed>(product, first, warp - kProducerWarps);
  }
}

}  // namespace paddle_moe::sm90::quantized

template <typename T>
void paddle_moe::cuda::RunHopperQuantizedGemm(const SwappedProduct<T>& product, const Gpu& gpu) {
  using namespace sm90::quantized;
  const int64_t tiles = MostRowTiles(product.groups, sm90::kMostRightRows) *
                        CeilDiv(product.PartWidth(), TileColumns(product));
  const dim3 blocks(std::min<int64_t>(tiles, NumMultiprocessors()));
  WithFormat(product.weights.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    Launch(product.weights.transposed ? QuantizedGemm<T, kFormat, true>
                                      : QuantizedGemm<T, kFormat, false>,
           {blocks, sm90::kThreads, sizeof(Shared<kFormat>)}, gpu, product);
  });
}

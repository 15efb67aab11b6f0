// One block expands one tile of quantised weights.
#include "kernels/cuda/pack.cuh"
#include "kernels/quantized.h"

namespace paddle_moe::cuda {
namespace {

constexpr int kThreads = kTileStrips * kWarpSize;

template <typename T, WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads) ExpandTiles(ExpandWeights task) {
  constexpr int kPacks = kCodeTile / kPackSize;
  __shared__ __align__(32) T values[kCodeTile][kCodeTile + kPackSize];
  const QuantizedMatrices& matrices = task.matrices;
  const int output_tile = blockIdx.x % matrices.OutputTiles();
  const int input_tile = blockIdx.x / matrices.OutputTiles(), group = blockIdx.y;
  PdlTriggerThenWait();
  if (task.groups.Begin(group) == task.groups.End(group)) return;

  // A lane takes the weights that the layout gives it, whose codes share a few words.
  const uint8_t* tile = matrices.Tiles(group, output_tile) + input_tile * TileBytes(kFormat);
  const uint32_t strip = threadIdx.x / kWarpSize % kTileStrips, g = Lane() / 4 % 8, t = Lane() % 4;
#pragma unroll
  for (uint32_t i = 0; i < kCodeTile * kCodeTile / kThreads; ++i) {
    const uint32_t output = strip << 4 | i % 2 << 3 | g, input = i / 4 << 3 | t << 1 | i / 2 % 2;
    values[input][output] = T(WeightOf<kFormat>(tile, output, input));
  }
  __syncthreads();

  const int column = threadIdx.x % kPacks * kPackSize;
  const int64_t first_row = int64_t{group} * matrices.inputs + input_tile * kCodeTile;
  T* to = static_cast<T*>(task.output) + output_tile * kCodeTile + column;
#pragma unroll
  for (int pass = 0; pass < kCodeTile * kPacks / kThreads; ++pass) {
    const int row = (pass * kThreads + threadIdx.x) / kPacks;
    *reinterpret_cast<Pack<T>*>(to + (first_row + row) * matrices.outputs) =
        *reinterpret_cast<const Pack<T>*>(&values[row][column]);
  }
}

}  // namespace
}  // namespace paddle_moe::cuda

void paddle_moe::Run(const ExpandWeights& task, const Gpu& gpu) {
  using namespace cuda;
  const QuantizedMatrices& matrices = task.matrices;
  const dim3 blocks(matrices.OutputTiles() * matrices.InputTiles(), task.groups.count);
  WithElement(task.dtype, [&](auto element) {
    WithFormat(matrices.format, [&](auto format) {
      Launch(ExpandTiles<decltype(element), decltype(format)::value>, {blocks, kThreads}, gpu,
             task);
    });
  });
}

// The grouped GEMM for a few rows in each group, whose time goes into reading the weights.
//
// A block makes a few strips of each part, for a few rows. Its warps share out the parts and the
// steps of the reduction. Each has a ring of its own, and they meet only at the end, to add up
// their sums in a fixed order.
#pragma once

#include <algorithm>

#include "kernels/portable/weight_streams.cuh"

namespace paddle_moe::portable {

constexpr int kMmaRows = 8;  // Rows are the tensor cores' right operand, this many at a time.

// The kernel's parts, and the sizes that follow from them.
template <typename Element, typename WeightStream, int kNumRows, int kNumStages>
struct Streaming {
  using T = Element;
  using Weights = WeightStream;
  static constexpr int kRows = kNumRows, kRuns = kRows / kMmaRows;
  static constexpr int kColumns = Weights::kStrips * kStripOutputs;
  static constexpr int kStages = kNumStages;
  static constexpr int kMostWarps = Weights::kIsPlain ? 16 : kRuns == 1 ? 12 : 4;
  static constexpr int kFewestBlocks = Weights::kIsPlain ? 1 : 2;  // On a multiprocessor.

  // The padding avoids bank conflicts.
  using Inputs = T[kRows][kCodeTile + kPackSize];
  union alignas(16) WarpRoom {
    struct {
      typename Weights::Stage weights;
      Inputs inputs;
    } stages[kStages];
    float sums[kRows][kColumns + 4];
  };
};

// How a warp gets a tile's rows. Those past its last keep what the stage held; their sums are
// unused.
template <typename S>
class InputStream {
  static constexpr int kLanesPerRow = kCodeTile / kPackSize;
  static constexpr int kRowsPerPass = kWarpSize / kLanesPerRow, kPasses = S::kRows / kRowsPerPass;

 public:
  __device__ InputStream(const Rows& input, const RowTile& tile)
      : matrix_(input.data, input.width), width_(input.width) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = Row(pass) < tile.rows ? input.Source(tile.row + Row(pass)) : -1;
    }
  }

  __device__ __forceinline__ void Start(int step, typename S::Inputs& stage) const {
    const int column = step * kCodeTile + Column();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (sources_[pass] < 0) continue;
      CopyVector(&stage[Row(pass)][Column()], matrix_.At(sources_[pass], column),
                 !S::Weights::kIsPlain || column < width_);
    }
  }

  // The right operands of two slices, for one run of rows.
  __device__ __forceinline__ static uint4 Read(const typename S::Inputs& stage, int run,
                                               int slice) {
    return Ldmatrix<false>(
        &stage[run * kMmaRows + Lane() % 8][slice * kSliceDepth + Lane() / 8 * 8]);
  }

 private:
  __device__ static int Row(int pass) { return pass * kRowsPerPass + Lane() / kLanesPerRow; }
  __device__ static int Column() { return Lane() % kLanesPerRow * kPackSize; }

  Matrix<const typename S::T> matrix_;
  int32_t width_;
  int32_t sources_[kPasses];
};

template <typename S, typename Stage>
__device__ __forceinline__ void MultiplyStep(const Stage& stage,
                                             float4 (&sums)[S::Weights::kStrips][S::kRuns]) {
  uint4 right[S::kRuns][kTileSlices / 2];
#pragma unroll
  for (int i = 0; i < S::kRuns * kTileSlices / 2; ++i) {
    right[i / 2][i % 2] = InputStream<S>::Read(stage.inputs, i / 2, i % 2 * 2);
  }
#pragma unroll
  for (int strip = 0; strip < S::Weights::kStrips; ++strip) {
    const auto weights = S::Weights::Read(stage.weights, strip);
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
      const uint4 left = weights.Fragment(slice);
#pragma unroll
      for (int run = 0; run < S::kRuns; ++run) {
        const uint4 two = right[run][slice / 2];
        Mma<typename S::T>(sums[strip][run], left,
                           slice % 2 ? uint2{two.z, two.w} : uint2{two.x, two.y});
      }
    }
  }
}

// Leaves in `room` the sums over every `stride`th step from `first` on.
template <typename S>
__device__ __forceinline__ void MultiplySteps(const typename S::Weights& weights,
                                              const InputStream<S>& inputs, int first, int stride,
                                              int steps, typename S::WarpRoom& room) {
  const auto start = [&](int step, int stage) {
    if (step < steps) {
      weights.Start(step, room.stages[stage].weights);
      inputs.Start(step, room.stages[stage].inputs);
    }
    CpAsyncCommit();
  };
#pragma unroll 1
  for (int stage = 0; stage < S::kStages; ++stage) start(first + stage * stride, stage);

  float4 sums[S::Weights::kStrips][S::kRuns] = {};
#pragma unroll 1
  for (int step = first, stage = 0; step < steps; step += stride) {
    CpAsyncWait<S::kStages - 1>();
    __syncwarp();
    MultiplyStep<S>(room.stages[stage], sums);
    __syncwarp();
    start(step + S::kStages * stride, stage);
    if (++stage == S::kStages) stage = 0;
  }

#pragma unroll
  for (int strip = 0; strip < S::Weights::kStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < 4 * S::kRuns; ++i) {
      const int row = i / 4 * kMmaRows + Lane() % 4 * 2 + i % 2;
      const int column = strip * kStripOutputs + i / 2 % 2 * 8 + Lane() / 4;
      room.sums[row][column] = (&sums[strip][i / 4].x)[i % 4] * S::Weights::kSumFactor;
    }
  }
}

// So few rows need no tensor cores for this.
template <typename T>
__device__ __forceinline__ void AddLowRank(const LowRankTerm& term, const Site<true>& site,
                                           int column, Floats& sum) {
  const Matrix<const T> rows(term.rows.data, term.rank());
  const Matrix<const T> weights(term.weights.data, term.weights.width);
#pragma unroll 2
  for (int i = 0; i < term.rank(); ++i) {
    const float factor = *rows.At(site.row, i);
    const Floats values = Widen(site.Load(weights.At(site.group * term.rank() + i, column)));
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) sum.at[j] += factor * values.at[j];
  }
}

template <typename S, typename Epilogue>
__device__ __forceinline__ void FinishTile(const ForwardProduct<typename S::T>& product,
                                           const RowTile& tile, const typename S::WarpRoom* rooms,
                                           const Epilogue& epilogue) {
  constexpr int kParts = Epilogue::kParts, kLanesPerRow = S::kColumns / kPackSize;
  const int width = product.PartWidth(), within = threadIdx.x % kLanesPerRow * kPackSize;
  const int column = tile.column_tile * S::kColumns + within;
  if (column >= width) return;
#pragma unroll 1
  for (int row = threadIdx.x / kLanesPerRow; row < tile.rows; row += blockDim.x / kLanesPerRow) {
    const Site<true> site{{kPackSize}, tile.group, tile.row + row, column};
    const auto inputs = epilogue.Fetch(site);
    Pack<typename Epilogue::Value> products[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Pack<float> sum = {};
#pragma unroll 2
      for (int warp = part; warp < blockDim.x / kWarpSize; warp += kParts) {
        sum = Add(sum, *reinterpret_cast<const Pack<float>*>(&rooms[warp].sums[row][within]));
      }
      Floats total = Widen(sum);
      AddLowRank<typename S::T>(product.low_rank, site, part * width + column, total);
      products[part] = Round<typename Epilogue::Value>(total);
    }
    epilogue.Finish(site, inputs, products);
  }
}

// The start of each group's next matrix. Fetching it keeps the memory busy between two kernels.
struct Lookahead {
  const char* matrices;
  int64_t matrix_bytes;
  int32_t warp_bytes;  // What each warp of a group's blocks fetches. 0 for none.

  __device__ __forceinline__ void Fetch(const RowTile& tile) const {
#if __CUDA_ARCH__ >= 900
    const int warp = (tile.column_tile * blockDim.x + threadIdx.x) / kWarpSize;
    if (warp_bytes == 0 || Lane() != 0) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     matrices + tile.group * matrix_bytes + warp * warp_bytes),
                 "r"(warp_bytes));
#endif
  }
};

template <typename S>
__global__ void __launch_bounds__(S::kMostWarps* kWarpSize, S::kFewestBlocks)
    StreamingGemm(const __grid_constant__ ForwardProduct<typename S::T> product,
                  const Lookahead lookahead) {
  if constexpr (kUsesTensorCores<typename S::T>) {
    extern __shared__ __align__(128) char memory[];
    auto* rooms = reinterpret_cast<typename S::WarpRoom*>(memory);
    const int column_tiles = CeilDiv<unsigned>(product.PartWidth(), S::kColumns);
    const int steps = CeilDiv<unsigned>(product.input.width, kCodeTile);
    const int warp = threadIdx.x / kWarpSize, gated = product.epilogue.Parts() - 1;
    const int stride = blockDim.x / kWarpSize >> gated, part = (warp & gated) * product.PartWidth();
    PdlTriggerThenWait();
    const RowTile tile = FindRowTile<S::kRows, kMmaRows>(product.groups, column_tiles, blockIdx.x);
    if (tile.rows == 0) return;

    MultiplySteps<S>({product, tile.group, part + tile.column_tile * S::kColumns},
                     {product.input, tile}, warp >> gated, stride, steps, rooms[warp]);
    lookahead.Fetch(tile);
    __syncthreads();
    product.epilogue.template Visit<S::Weights::kIsPlain>(
        [&](const auto& epilogue) { FinishTile<S>(product, tile, rooms, epilogue); });
  } else {
    __trap();
  }
}

// `warps` must be even, and is cut to what fits. `ahead_bytes` is for all groups together.
template <typename S>
void LaunchStreaming(const ForwardProduct<typename S::T>& product, int warps, const Weights& next,
                     int64_t ahead_bytes, const Gpu& gpu) {
  constexpr int kRoomBytes = sizeof(typename S::WarpRoom), kLineBytes = 128;
  const int fitting = Attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>() / kRoomBytes / 2 * 2;
  const int most = std::min(S::kMostWarps, fitting);
  warps = std::min(warps, most);
  const int column_tiles = CeilDiv(product.PartWidth(), S::kColumns);
  const int64_t row_tiles = MostRowTiles(product.groups, S::kRows);

  const int64_t size = int64_t{product.PartWidth()} * next.width;
  const int64_t matrix_bytes = next.IsQuantized()
                                   ? size / (kCodeTile * kCodeTile) * TileBytes(next.format)
                                   : size * int64_t{sizeof(typename S::T)};
  const int32_t lines =
      std::min(matrix_bytes, ahead_bytes / row_tiles) / (column_tiles * warps * kLineBytes);
  const Lookahead lookahead{static_cast<const char*>(next.data), matrix_bytes, lines * kLineBytes};

  AllowSharedBytes(reinterpret_cast<const void*>(StreamingGemm<S>), most * kRoomBytes);
  Launch(StreamingGemm<S>, {dim3(row_tiles * column_tiles), warps * kWarpSize, warps * kRoomBytes},
         gpu, product, lookahead);
}

// With few blocks, each gets more warps, up to about `resident_warps` on each multiprocessor.
template <typename S>
void RunStreaming(const ForwardProduct<typename S::T>& product, int resident_warps,
                  const Weights& next, const Gpu& gpu) {
  constexpr int64_t kAheadBytes = 8 << 20;
  const int64_t blocks =
      MostRowTiles(product.groups, S::kRows) * CeilDiv(product.PartWidth(), S::kColumns);
  const int64_t wanted = resident_warps * NumMultiprocessors() / blocks;
  const int steps = CeilDiv(product.input.width, kCodeTile) * product.epilogue.Parts();
  int warps = 2;
  while (2 * warps <= wanted && warps < steps) warps *= 2;
  // What an earlier wave of blocks fetched would be gone again.
  LaunchStreaming<S>(product, warps, next, wanted >= 8 ? kAheadBytes : 0, gpu);
}

}  // namespace paddle_moe::portable

template <typename T>
void paddle_moe::cuda::RunStreamingGemm(const ForwardProduct<T>& product, const Weights& next,
                                        const Gpu& gpu) {
  using namespace portable;
  const Groups& groups = product.groups;
  if (!product.weights.IsQuantized()) {
    using Narrow = Streaming<T, PlainStream<T, 1>, kMmaRows, 2>;
    using Wide = Streaming<T, PlainStream<T, 2>, kMmaRows, 2>;
    const bool fills = MostRowTiles(groups, kMmaRows) * product.PartWidth() >=
                       Wide::kColumns * NumMultiprocessors();
    return fills ? RunStreaming<Wide>(product, 16, next, gpu)
                 : RunStreaming<Narrow>(product, 24, next, gpu);
  }
  WithFormat(product.weights.format, [&](auto format) {
    using Codes = CodeStream<T, decltype(format)::value>;
    groups.max_rows <= int64_t{kMmaRows} * groups.count
        ? RunStreaming<Streaming<T, Codes, kMmaRows, 2>>(product, 64, next, gpu)
        : RunStreaming<Streaming<T, Codes, 4 * kMmaRows, 2>>(product, 32, next, gpu);
  });
}
